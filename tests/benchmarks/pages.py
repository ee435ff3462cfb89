"""Every page and list with 100,000 waiting, 5,000 nodes and 1,000,000 finished allocations, against a tenth of that.

Both databases are filled through ingest, and each request is timed on one and then the other, over and over.
"""

import json
import subprocess
import sys
import time
from contextlib import ExitStack

from tests.benchmarks.measuring import report, scratch_product

LISTS = "sources waits nodes work allocations failures limits retention alerts silences deliveries demand boosts"
PATHS = [
    *("/", "/?reason=capacity", "/?verdict=needs_action", "/?pool=pool-1", "/?source=fleet&page=3", "/?q=job-7"),
    *(
        "/?q=nothing-like-it",
        "/?q=ueued-1234",
        "/?q=queued",
        "/work/{work}/",
        "/nodes/",
        "/nodes/?q=node-17",
        "/nodes/{node}/",
        "/nodes/{node}/starts/",
    ),
    *("/limits/", "/failures/", "/failures/{failure}/", "/delays/", "/delays/?range=30d", "/alerts/", "/metrics"),
    *(f"/api/v1/{name}/" for name in LISTS.split()),
    *(
        f"/api/v1/waits/?{query}"
        for query in ("open=true", "open=true&source=fleet", "reason=too_large", "node=node-1")
    ),
    *(
        "/api/v1/waits/?job=queued-7",
        "/api/v1/waits/?q=queued-7",
        "/api/v1/waits/{wait}/",
        "/api/v1/nodes/?source=fleet",
    ),
    *("/api/v1/allocations/?source=fleet", "/api/v1/allocations/?open=true", "/api/v1/work/?source=fleet"),
    *("/api/v1/failures/?source=fleet", "/api/v1/delays/"),
]
ROUNDS = 7


def fill(scale):
    from dashboard import facts
    from dashboard.delays.tasks import measure_batch, rank_jobs
    from dashboard.explain.diagnose import diagnose
    from dashboard.explain.fit import Machine, PlacedAllocation
    from dashboard.explain.table import NodeTable
    from dashboard.ingest import ingest
    from dashboard.ledger.bulk import batches
    from dashboard.ledger.models import Source

    source, now = Source.objects.create(name="fleet", kind="pushed"), time.time()
    shape = facts.Shape("dc1", {f"attr.a{n}": "value" for n in range(40)}, room=facts.Room(8000, 8192, 10**5))
    nodes = [facts.Node(f"node-{n}", f"node-{n}", now, f"pool-{n % 5}", shape=shape) for n in range(int(5000 * scale))]
    ingest(source.pk, nodes)

    def work(job, n):
        return facts.WorkKey("default", f"{job}-{n}", "g")

    finished = int(1_000_000 * scale)
    for numbers in batches(range(finished), 5000):
        stated = []
        for n in numbers:
            at, node = now - 29 * 86400 * (1 - n / finished) - 200, nodes[n % len(nodes)].key
            key, times = work("job", n // 10), {"wanted_at": at - n % 50, "started_at": at + 5, "ended_at": at + 99}
            stated.append(facts.Allocation(key, f"done-{n}", node, at, at, outcome=facts.Outcome.SUCCEEDED, **times))
            if n % 100 == 0:
                stated.append(facts.Failure(key, f"done-{n}", at + 99, "Exited with code 1.", node, exit_code=1))
        ingest(source.pk, stated)
    claim, machines, running = facts.Claim(facts.Room(1000, 2000)), list(map(Machine, nodes)), []
    for machine, copy in ((machine, copy) for machine in machines for copy in range(4)):
        key = f"{machine.node.key}-{copy}"
        machine.add(key, PlacedAllocation(work("service", copy), claim))
        running.append(
            facts.Allocation(work("service", copy), key, machine.node.key, now, now, None, now, now, claim=claim)
        )
    needs = [facts.Need(f"pool-{n % 5}", room=facts.Room(500, 1000 + n * 400)) for n in range(20)]
    table = NodeTable(machines)
    diagnoses = [diagnose(need, table, now) for need in needs]
    ingest(source.pk, running + diagnoses)
    waits = [(facts.Wait(d.explanation, 1, d.need.pool, diagnosis=d.key),) for d in diagnoses]
    waiting = int(100_000 * scale)
    ingest(
        source.pk,
        [facts.Queue(work("queued", n), now - 3600 * (1 - n / waiting), waits[n % 20]) for n in range(waiting)],
    )
    while measure_batch():
        pass
    rank_jobs()


def answer():
    """Times each path that comes on standard input."""
    from django.contrib.auth.models import User
    from django.db import connection
    from django.test.utils import CaptureQueriesContext

    from dashboard.ledger.models import Node, Wait
    from dashboard.retention.models import Failure
    from tests.support.people import client_of

    client = client_of(User.objects.get_or_create(username="bench", is_superuser=True)[0])
    wait = Wait.objects.filter(ended_at=None, reason="capacity").last()
    ids = {"work": wait.work_id, "wait": wait.pk, "node": Node.objects.first().pk, "failure": Failure.objects.last().pk}
    for path in sys.stdin:
        with CaptureQueriesContext(connection) as queries:
            began = time.perf_counter()
            reply = client.get(path.strip().format(**ids), SERVER_NAME="localhost")
            seconds = time.perf_counter() - began
        assert reply.status_code == 200, path
        print(json.dumps([seconds, len(queries)]), flush=True)


def compare(environments):
    code = "from dashboard.site.startup import prepare; prepare(); from tests.benchmarks.pages import answer; answer()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        sides = [
            stack.enter_context(subprocess.Popen([sys.executable, "-c", code], env=e, **pipes)) for e in environments
        ]

        def ask(side, path):
            print(path, file=side.stdin, flush=True)
            return json.loads(side.stdout.readline())

        for path in PATHS:
            rounds = [[ask(side, path) for side in sides] for _ in range(ROUNDS)]
            (small, few), (large, many) = (sorted(side)[ROUNDS // 2] for side in zip(*rounds, strict=True))
            queries = f"{many} queries against {few}{', MORE' if many > few else ''}"
            report(path, large / small, 2, detail=f"{large * 1000:.0f} ms against {small * 1000:.0f} ms; {queries}")


def main(scale=1.0):
    code = "from dashboard.site.startup import prepare; prepare(); from tests.benchmarks.pages import fill; fill({})"
    with scratch_product() as small, scratch_product() as large:
        for product, size in ((small, scale / 10), (large, scale)):
            subprocess.run([sys.executable, "-c", code.format(size)], env=product.env, check=True)
        compare([small.env, large.env])


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
