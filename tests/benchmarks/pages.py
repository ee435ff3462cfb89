"""Every page and list with 100,000 waiting, 5,000 nodes and 1,000,000 finished allocations, against a tenth of that.

Both databases are filled through ingest, and each request is timed on one and then the other, over and over.
Nodes, needs and jobs all vary, and grow with the size. The work is in 200 namespaces, and in the large database each
request is also timed for a member of the busiest team and of a middling one, against an operator.

`python -m tests.benchmarks.pages --members` times only the members, and `--keep FOLDER` saves the databases there, so
that later runs need not fill them. `--history N` sets the number of finished allocations, which take longest to fill.
"""

import argparse
import json
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from tests.benchmarks import variety as fleet
from tests.benchmarks.measuring import report, scratch_product
from tests.benchmarks.variety import EXIT_CODES, Variety, node_name

NAMESPACES = 200
TEAMS = {"busiest team": "team-0", "middling team": "team-40"}  # They have about 12% and 0.5% of the work.


def work(number, label="job"):
    return fleet.work(number, label)._replace(namespace=f"team-{int(NAMESPACES * (number * 0.7548776662 % 1) ** 2.5)}")


LISTS = "sources waits nodes work allocations failures limits retention alerts silences deliveries demand boosts"
PATHS = [
    *("/", "/?reason=capacity", "/?verdict=needs_action", "/?pool=arm", "/?source=fleet&page=3", "/?q=job-7"),
    *(
        "/?q=nothing-like-it",
        "/?q=ueued-1234",
        "/?q=queued",
        "/work/{work}/",
        "/nodes/",
        # At full scale, each search shows as many rows on both sides: a full page, one node, and none.
        "/nodes/?q=node-1",
        f"/nodes/?q={node_name(499)}",
        "/nodes/?q=nothing-like-it",
        "/nodes/{node}/",
        "/nodes/{node}/starts/",
    ),
    *("/limits/", "/failures/", "/failures/{failure}/", "/delays/", "/delays/?range=30d", "/alerts/", "/metrics"),
    *(f"/api/v1/{name}/" for name in LISTS.split()),
    *(
        f"/api/v1/waits/?{query}"
        for query in ("open=true", "open=true&source=fleet", "reason=too_large", f"node={node_name(1)}")
    ),
    *(
        f"/api/v1/waits/?job={work(7, 'queued').job}",
        "/api/v1/waits/?q=queued-7",
        "/api/v1/waits/{wait}/",
        "/api/v1/nodes/?source=fleet",
    ),
    *("/api/v1/allocations/?source=fleet", "/api/v1/allocations/?open=true", "/api/v1/work/?source=fleet"),
    *("/api/v1/failures/?source=fleet", "/api/v1/delays/"),
]
ROUNDS = 7


def fill(scale, history):
    from dashboard import facts
    from dashboard.delays.tasks import measure_batch, rank_jobs
    from dashboard.explain.diagnose import diagnose
    from dashboard.explain.fit import Machine, PlacedAllocation
    from dashboard.explain.table import NodeTable
    from dashboard.ingest import ingest
    from dashboard.ledger.bulk import batches
    from dashboard.ledger.models import Source
    from dashboard.sources.nomad.dialect import NOMAD_DIALECT

    source, now, variety = Source.objects.create(name="fleet", kind="pushed"), time.time(), Variety()
    nodes = [variety.node(n, now) for n in range(int(5000 * scale))]
    ingest(source.pk, nodes)

    finished = int(history * scale)
    for numbers in batches(range(finished), 5000):
        stated = []
        for n in numbers:
            at, node = now - 29 * 86400 * (1 - n / finished) - 1000, variety.choice(nodes).key
            key, started = work(n // 10), at + min(variety.lognormvariate(1.5, 1), 300)
            times = {"wanted_at": at - variety.lognormvariate(2, 1.5), "started_at": started}
            end, failed = started + variety.uniform(1, 600), variety.random() < 0.01
            outcome = facts.Outcome.FAILED if failed else facts.Outcome.SUCCEEDED
            stated.append(facts.Allocation(key, f"done-{n}", node, at, at, ended_at=end, outcome=outcome, **times))
            if failed:
                code = variety.skewed(EXIT_CODES)
                stated.append(facts.Failure(key, f"done-{n}", end, variety.sentence(), node, exit_code=code))
        ingest(source.pk, stated)
    machines, running = list(map(Machine, nodes)), []
    for machine in machines:
        copies = variety.randint(1, 7)
        for copy in range(copies):
            # Together the copies nearly fill their node's memory, so that most needs have to wait for room.
            memory = machine.node.shape.room.memory // copies - variety.randrange(256)
            key, claim = f"{machine.node.key}-{copy}", facts.Claim(facts.Room(variety.randrange(50, 1000), memory))
            service = work(variety.skewed(range(len(nodes))), "service")
            machine.add(key, PlacedAllocation(service, claim))
            running.append(facts.Allocation(service, key, machine.node.key, now, now, None, now, now, claim=claim))
    table = NodeTable(NOMAD_DIALECT, machines)
    # The last need fits no node as it stands but some when empty, so that each size has the same Why page to show.
    needs = [*(variety.need() for _ in range(int(2000 * scale))), facts.Need(room=facts.Room(100, 512 * 1024))]
    diagnoses = [diagnose(need, table, now) for need in needs]
    ingest(source.pk, running + diagnoses)

    def queue(n, time):
        diagnosis, count = diagnoses[-1] if n == 0 else variety.choice(diagnoses), variety.skewed(range(1, 20))
        wait = facts.Wait(diagnosis.explanation, count, diagnosis.need.pool, diagnosis=diagnosis.key)
        return facts.Queue(work(n, "queued"), time, (wait,))

    waiting = int(100_000 * scale)
    ingest(source.pk, [queue(n, now - 3600 * (1 - n / waiting)) for n in range(waiting)])
    while measure_batch():
        pass
    rank_jobs()


def answer():
    """Times each request that comes on standard input: who asks, whose rows the path names, and the path."""
    from django.contrib.auth.models import User
    from django.db import connection, reset_queries
    from django.test.utils import CaptureQueriesContext

    from dashboard.ledger.models import NodeRecord, WaitRecord
    from dashboard.retention.models import FailureRecord
    from tests.support.people import client_of
    from tests.support.teams import member_of

    clients = {"operator": client_of(User.objects.get_or_create(username="bench", is_superuser=True)[0])}
    ids = {}
    for name, namespace in TEAMS.items():
        member = User.objects.filter(username=namespace).first() or member_of(namespace, logs=True, name=namespace)
        clients[name] = client_of(member)
        wait = WaitRecord.objects.filter(ended_at=None, namespace=namespace).earliest("id")
        failure = FailureRecord.objects.filter(namespace=namespace).last()
        ids[name] = {"work": wait.work_id, "wait": wait.pk, "node": NodeRecord.objects.first().pk}
        ids[name]["failure"] = failure and failure.pk  # At a small scale, a team may have none.
    for who, whose, path in map(json.loads, sys.stdin):
        reset_queries()  # Once Django's log of queries is full, every later count would be 0.
        with CaptureQueriesContext(connection) as queries:
            began = time.perf_counter()
            reply = clients[who].get(path.format(**ids[whose]), SERVER_NAME="localhost")
            seconds = time.perf_counter() - began
        assert reply.status_code == 200 or not ids[whose]["failure"], path
        print(json.dumps([seconds, len(queries)]), flush=True)


def compare(environments):
    code = "from dashboard.site.startup import prepare; prepare(); from tests.benchmarks.pages import answer; answer()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        sides = [
            stack.enter_context(subprocess.Popen([sys.executable, "-c", code], env=e, **pipes)) for e in environments
        ]

        def ask(side, *request):
            print(json.dumps(request), file=side.stdin, flush=True)
            return json.loads(side.stdout.readline())

        def report_ratio(what, base, other):
            rounds = [[ask(*base), ask(*other)] for _ in range(ROUNDS)]
            (less, few), (more, many) = (sorted(side)[ROUNDS // 2] for side in zip(*rounds, strict=True))
            queries = f"{many} queries against {few}{', MORE' if many > few and base[1] == other[1] else ''}"
            report(what, more / less, 2, detail=f"{more * 1000:.0f} ms against {less * 1000:.0f} ms; {queries}")

        large = sides[-1]
        for path in PATHS if len(sides) > 1 else ():
            report_ratio(path, *((side, "operator", "busiest team", path) for side in sides))
        for team in TEAMS:
            for path in PATHS:
                report_ratio(f"{team}, {path}", (large, "operator", team, path), (large, team, team, path))


def filled(environment, size, history, keep):
    """Returns the environment of a database of this size, which is filled unless an earlier run has kept it."""
    code = "from dashboard.site.startup import prepare; prepare(); from tests.benchmarks.pages import fill; fill{}"
    if keep:
        environment = environment | {"WHYWAIT_DATA_DIR": str(keep / f"{size:g}-{history}")}
    done = Path(environment["WHYWAIT_DATA_DIR"], "filled")
    if not done.exists():
        subprocess.run([sys.executable, "-c", code.format((size, history))], env=environment, check=True)
        done.touch()
    return environment


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("scale", type=float, nargs="?", default=1.0)
    parser.add_argument("--members", action="store_true")
    parser.add_argument("--history", type=int, default=1_000_000)
    parser.add_argument("--keep", type=Path)
    asked = parser.parse_args()
    sizes = [asked.scale] if asked.members else [asked.scale / 10, asked.scale]
    with ExitStack() as stack:
        products = {size: stack.enter_context(scratch_product()) for size in sizes}
        compare([filled(product.env, size, asked.history, asked.keep) for size, product in products.items()])


if __name__ == "__main__":
    main()
