"""A long line at the gate: what it costs to hold, and how fast it moves.

python -m tests.benchmarks.gate [WAITERS]

TEST_DATABASE_URL measures PostgreSQL.
"""

import resource
import sys
import tempfile
from http.client import HTTPConnection, HTTPResponse
from itertools import pairwise
from pathlib import Path
from statistics import median
from time import perf_counter

import psutil
import psycopg

from tests.limits.support import open_request
from tests.support.product import Product
from tests.support.programs import eventually

ROUNDS = 100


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
    for holder, follower in pairwise(order[: ROUNDS + 1]):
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


def main():
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with tempfile.TemporaryDirectory() as folder:
        product = Product(Path(folder))
        try:
            measure(product, int(sys.argv[1]) if sys.argv[1:] else 1000)
        finally:
            product.close()


if __name__ == "__main__":
    main()
