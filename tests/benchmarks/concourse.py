"""What it costs to follow many running Concourse builds, against following a few.

python -m tests.benchmarks.concourse [BUILDS [SECONDS]]

The builds are copies of recorded ones: half of them run and half wait for a worker, and none writes to its log.
They belong to many teams, pipelines and jobs, and the workers grow with them.
"""

import re
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.benchmarks.variety import POOLS, STEPS, SUBJECTS, TEAMS, Variety, node_name
from tests.support.concourse import Replay, crowd
from tests.support.product import Product
from tests.support.programs import eventually

FEW = 4
SECONDS = 60  # Long enough for every silent stream to be opened again once.


def vary(server):
    """Spreads a crowd's builds over pipelines and workers, each with a configuration of its own."""
    variety, builds = Variety(), server.body("/api/v1/builds")
    recorded = server.body("/api/v1/workers")[-1]
    workers = [
        recorded | {"name": node_name(n), "tags": variety.choice((None, [variety.skewed(POOLS)]))}
        for n in range(len(builds) // 2)
    ]
    jobs = {job["name"]: job for job in server.body("/api/v1/teams/main/pipelines/shop/config")["config"]["jobs"]}
    pipelines = {}
    for build in builds:
        number, name = variety.skewed(range(len(builds) // 4 + 1)), f"{variety.choice(STEPS)}-{build['id']}"
        team, pipeline = TEAMS[number % 11], f"{SUBJECTS[number % 12]}-{number}"
        tags = variety.choice(([], [variety.skewed(POOLS)]))
        plan = [step | {"tags": tags} for step in jobs[build["job_name"]]["plan"]]
        pipelines.setdefault((team, pipeline), []).append({"name": name, "plan": plan})
        build |= {"team_name": team, "pipeline_name": pipeline, "pipeline_id": number + 1, "job_name": name}
        path = f"/api/v1/builds/{build['id']}/events"
        events = server.recorded(path)
        server.answer(path, **events | {"body": re.sub(r"worker-\d", variety.choice(workers)["name"], events["body"])})
    for (team, pipeline), its_jobs in pipelines.items():
        server.answer(f"/api/v1/teams/{team}/pipelines/{pipeline}/config", {"config": {"jobs": its_jobs}})
    server.answer("/api/v1/user", server.body("/api/v1/user") | {"teams": {team: ["viewer"] for team in TEAMS}})
    server.answer("/api/v1/workers", workers)
    server.answer("/api/v1/builds", builds)


def measure(builds, seconds):
    with tempfile.TemporaryDirectory() as folder, Replay("capacity") as server:
        server.moment = 1
        crowd(server, builds)
        vary(server)
        product = Product(Path(folder))
        try:
            product.start(CONCOURSE_URL=server.url, CONCOURSE_USERNAME="whywait", CONCOURSE_PASSWORD="whywait")
            eventually(lambda: product.state("concourse") == "live", 180, every=1)
            eventually(lambda: len(product.rows("waits", open="true")) >= builds // 2, 180, every=1)
            process = psutil.Process(product.server.pid)
            used, asked = sum(process.cpu_times()[:2]), len(server.requests)
            time.sleep(seconds)
            cpu, memory = (sum(process.cpu_times()[:2]) - used) / seconds, process.memory_info().rss / 2**20
            requests = (len(server.requests) - asked) / seconds
            print(f"{builds:>6,} builds: {cpu:.1%} of a core, {memory:.0f} MB, {requests:.1f} requests a second")
            return cpu, memory
        finally:
            product.close()


def main(builds=500, seconds=SECONDS):
    (few_cpu, few_memory), (cpu, memory) = measure(FEW, seconds), measure(builds, seconds)
    print(f"{builds / FEW:.0f}x the builds: {cpu / few_cpu:.1f}x the CPU, {memory / few_memory:.2f}x the memory")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
