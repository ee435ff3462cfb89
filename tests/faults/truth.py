"""Load to put on the product while it is hurt, and the truth to compare it with afterwards."""

import threading
from collections import Counter
from contextlib import contextmanager, suppress

import httpx

from tests.support.events import lines, placed, started, waiting

BUILDS = 20


def batch(number):
    """Each build waits 4 seconds and starts in 2. A second copy of it stays waiting."""
    names = [f"{number}.{build}" for build in range(BUILDS)]
    return lines(*(e for n in names for e in (waiting(0, n, count=2), placed(4, n, name=n), started(6, n, name=n))))


def push(client, number):
    return client.post("events/", content=batch(number), headers={"Content-Type": "application/x-ndjson"})


@contextmanager
def pushing(client):
    """Pushes batch after batch meanwhile. Yields the numbers of those that are acknowledged."""
    acknowledged, over = [], threading.Event()

    def work(first):
        for number in range(first, 600, 2):
            if over.is_set():
                return
            with suppress(httpx.HTTPError):
                if push(client, number).status_code == 200:
                    acknowledged.append(number)
                    continue
            over.wait(0.2)

    threads = [threading.Thread(target=work, args=(first,)) for first in (0, 1)]
    for thread in threads:
        thread.start()
    try:
        yield acknowledged
    finally:
        over.set()
        for thread in threads:
            thread.join()


def assert_whole(product, acknowledged):
    """Every acknowledged batch is stored, no batch is stored in part, and the sums agree. Returns the builds."""
    waits = Counter(int(wait["name"].partition(".")[0]) for wait in product.rows("waits", source="ci", open="true"))
    assert set(acknowledged) <= set(waits)
    assert set(waits.values()) == {BUILDS}
    assert len(product.rows("allocations", source="ci")) == waits.total()
    assert [node["running"] for node in product.rows("nodes", source="ci")] == [waits.total()]
    assert [row["waiting"] for row in product.rows("demand", source="ci")] == [waits.total()]
    return waits.total()


def has_delays(product, builds):
    total = product.api.get("delays/", params={"source": "ci"}).json()["total"]
    assert (total["count"], total["p50"], total["max"]) == (builds, 6, 6)
    return True


def matches_nomad(product, nomad):
    """For a cluster whose jobs all wait: one open wait for each, none doubled."""
    wanted = sorted(row["ID"] for row in nomad.get("jobs") if not row["Stop"])
    assert (
        sorted(wait["job"] for wait in product.rows("waits", source="nomad", open="true", reason="no_nodes")) == wanted
    )
    assert sorted(wait["job"] for wait in product.rows("waits", source="nomad", reason="no_nodes")) == wanted
    return product.state("nomad") == "live"
