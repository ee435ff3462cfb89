"""A long line at the gate: what it costs to hold and to join, and how fast it moves.

python -m tests.benchmarks.gate [WAITERS]

TEST_DATABASE_URL measures PostgreSQL.
"""

import itertools
import resource
import sys
from http.client import HTTPConnection, HTTPResponse
from statistics import median
from time import perf_counter

import psutil
import psycopg

from tests.benchmarks.measuring import report, scratch_product
from tests.limits.support import open_request
from tests.support.events import lines, seen
from tests.support.programs import eventually

ROUNDS = 100
CROWD = """
from dashboard.facts import WorkKey
from dashboard.ledger.bulk import batches
from dashboard.ledger.models import Source
from dashboard.limits import gate

works = [WorkKey(f"team-{{n % 7}}", f"job-{{n % 311}}", str(n // 3)) for n in range({number})]
nodes = [f"n{{n}}" for n in range({nodes})] or [""]
asks = [gate.Ask(work, f"a{{n}}", nodes[n % len(nodes)], "p", 900, 900) for n, work in enumerate(works)]
for some in batches(asks):
    gate.acquire_all(Source.objects.get(name="{source}").pk, some)
"""


def database_connections(product):
    if not product.postgres:
        return sum(file.path.endswith(".sqlite3") for file in psutil.Process(product.server.pid).open_files())
    with psycopg.connect(product.postgres) as connection:
        query = "SELECT count(*) FROM pg_stat_activity WHERE datname = %s"
        return connection.execute(query, [product.database]).fetchone()[0]


def footprint(product):
    server = psutil.Process(product.server.pid)
    memory = server.memory_info().rss / 2**20
    return f"{server.num_threads()} threads, {database_connections(product)} database connections, {memory:.0f} MB"


def measure(product, waiters):
    token = product.token("gate", "read", source="ci")
    product.start()
    product.api.post("limits/", json={"source": "ci", "kind": "active", "per": "node", "max": 1}).raise_for_status()
    print(f"Nobody waiting: {footprint(product)}")
    callers = {f"a{n}": open_request(product, token, f"a{n}", "g") for n in range(waiters + ROUNDS + 1)}
    eventually(lambda: len(product.rows("gate/tickets")) == len(callers), 600, every=2)
    print(f"{len(callers) - 1:,} waiting: {footprint(product)}")

    order = [row["allocation"] for row in reversed(product.rows("gate/tickets"))]
    http = HTTPConnection("127.0.0.1", product.port)
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
    plain, handover = [], []
    for holder, follower in itertools.pairwise(order[: ROUNDS + 1]):
        began = perf_counter()
        http.request("GET", "/api/v1/sources/", headers=headers)
        reply = http.getresponse()
        reply.read()
        plain.append(perf_counter() - began)

        began = perf_counter()
        http.request("POST", "/api/v1/gate/release/", f'{{"allocation": "{holder}"}}', headers)
        grant = HTTPResponse(callers[follower])
        grant.begin()
        handover.append(perf_counter() - began)
        http.getresponse().read()
        assert (reply.status, grant.status) == (200, 200)
    print(f"A plain authenticated request: median {median(plain) * 1000:.1f} ms")
    print(f"From a release to the next grant: median {median(handover) * 1000:.1f} ms")
    print(f"Ratio: {median(handover) / median(plain):.2f} (the target is 3 at most)")


def first_asks(product, size):
    """Times newcomers to a short and a long line, and to a small and a large pool, in turn."""
    cases = {"line": {"per": "source", "max": 10}, "idle pool": {"per": "node", "max": 2}}
    cases["full pool"] = {"per": "node", "max": 1}
    clients = {}
    for (case, limit), number in itertools.product(cases.items(), (50, size)):
        source = f"{case.replace(' ', '-')}-{number}"
        clients[case, number] = client = product.client(product.token("gate", "ingest", source=source))
        nodes = [seen(0, f"n{n}", pool="p", **({"max_active": 3 + n % 5} if n % 3 else {})) for n in range(number)]
        client.post("events/", content=lines(*nodes)).raise_for_status()
        product.api.post("limits/", json={"source": source, "kind": "active", **limit}).raise_for_status()
        if case != "idle pool":
            product.python(CROWD.format(source=source, number=number + 10, nodes=number if case == "line" else 0))
    for case in cases:
        seconds = {50: [], size: []}
        for round, number in itertools.product(range(40), seconds):
            ask = {"job": f"job-{round % 7}", "name": f"new-{round}", "allocation": f"new-{round}", "pool": "p"}
            ask |= {"node": "n1"} if case == "line" else {}
            began = perf_counter()
            reply = clients[case, number].post("gate/acquire/?wait=0", json=ask)
            seconds[number].append(perf_counter() - began)
            assert reply.status_code == (200 if case == "idle pool" else 202)
        small, large = map(median, seconds.values())
        detail = f"{large * 1000:.1f} ms against {small * 1000:.1f} ms"
        report(f"first ask, {case} of {size:,} / of 50", large / small, 2, detail=detail)


def main(waiters=5000):
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with scratch_product() as product:
        measure(product, waiters)
    with scratch_product() as product:
        product.start()
        first_asks(product, waiters)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
