"""One pass over each supported version of Nomad: long lists, a wait, a failure and the gate."""

import asyncio
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from dashboard.sources.base import Settings
from dashboard.sources.nomad import wire
from dashboard.sources.nomad.api import NomadApi
from dashboard.sources.nomad.http import connect
from tests.support.browser import chromium, signed_in
from tests.support.nomad import VERSIONS, job, task
from tests.support.programs import eventually, program

# A page token in `prod-eu` restarts at `prod`, and before 1.10.2 so does one whose index has gained a digit.
JOBS = {"prod": 5, "prod-eu": 2000}
SHORT_OF_MEMORY = "Waiting for worker capacity: each copy needs 900 MB of memory; client-1 has 248 MB free"


def fill(nomad):
    """Registers jobs with no copies, each of which still makes an evaluation."""
    with ThreadPoolExecutor(8) as pool:
        for namespace, count in JOBS.items():
            nomad.put(f"namespace/{namespace}", {"Name": namespace})
            list(pool.map(nomad.run, (job(f"idle-{n}", count=0, Namespace=namespace) for n in range(count))))


def check_lists(nomad):
    async def read(path, kind):
        async with connect(Settings(nomad.url)) as client:
            api = NomadApi(client, Settings(nomad.url))
            rows, _ = await api.list_all(path, kind)
            assert api.skipped == 0
            return Counter((row.Namespace, row.ID) for row in rows if row.Namespace in JOBS)

    for path, kind in (("jobs", wire.Job), ("evaluations", wire.Evaluation)):
        rows = asyncio.run(read(path, kind))
        assert set(rows.values()) == {1}
        assert Counter(namespace for namespace, _ in rows) == JOBS


def waits_become(product, *expected):
    def check():
        waits = product.rows("waits", open="true")
        assert sorted((wait["job"], wait["reason"], wait["count"]) for wait in waits) == sorted(expected)
        return waits or True

    return eventually(check, 90, every=0.5)


def check_failure(nomad, product):
    nomad.run(job("broken", task(script="echo no such table >&2; sleep 1; exit 7")))
    [failure] = eventually(lambda: product.rows("failures"), 90, every=0.5)
    assert (failure["job"], failure["exit_code"], failure["node"]) == ("broken", 7, "client-1")
    eventually(lambda: product.rows("failures", q="no such table"), every=0.5)


def check_gate(nomad, product):
    product.api.post("limits/", json={"source": "nomad", "kind": "active", "per": "node", "max": 1}).raise_for_status()
    spec = json.dumps({"Job": job("gated", count=2)}).encode()
    nomad.run(json.loads(product.run("inject", "--gate", input=spec).stdout)["Job"])

    def running():
        tasks = {row["ID"]: (row["TaskStates"] or {}).get("main", {}) for row in nomad.allocations("gated")}
        return [key for key, main in tasks.items() if main.get("State") == "running"]

    waits_become(product, ("gated", "limit", 1))
    [first] = eventually(running, 90, every=0.5)
    nomad.put(f"client/allocation/{first}/signal", {"Task": "main", "Signal": "SIGKILL"})
    eventually(lambda: running() not in ([], [first]), 90, every=0.5)
    waits_become(product)
    assert not product.rows("gate/tickets", ending="bypassed")


@pytest.mark.slow
@pytest.mark.one_database
@pytest.mark.parametrize("version", VERSIONS)
def test_a_cluster_with_long_lists_is_followed_explained_and_gated(lab, product, version):
    program("curl")
    nomad = lab(version=version)
    fill(nomad)
    check_lists(nomad)
    nomad.run(job("hog", task(memory=1800)))
    eventually(lambda: nomad.allocations("hog", "running"), 120, every=0.5)
    # This job is the last row of the list of jobs, and its evaluation is the last of the evaluations.
    nomad.run(job("the-last", task(memory=900), count=2, Namespace="prod-eu"))

    product.start(NOMAD_ADDR=nomad.url)
    eventually(lambda: product.state("nomad") == "live", 120, every=0.5)
    [wait] = waits_become(product, ("the-last", "capacity", 2))
    assert wait["summary"].startswith(SHORT_OF_MEMORY)
    if version is None:
        with chromium() as browser:
            page = signed_in(browser, product)
            expect(page.locator("[data-reason=capacity]")).to_contain_text(SHORT_OF_MEMORY)
            assert page.errors == []

    nomad.run(job("exotic", Constraints=[{"LTarget": "${attr.kernel.name}", "Operand": "=", "RTarget": "plan9"}]))
    waits_become(product, ("the-last", "capacity", 2), ("exotic", "constraint", 1))
    nomad.stop("exotic", purge="true")
    nomad.stop("hog")
    waits_become(product)

    check_failure(nomad, product)
    check_gate(nomad, product)
    source = product.api.get("sources/nomad/").json()
    assert (source["state"], source["detail"]) == ("live", "")
    assert "Traceback" not in product.log.read_text()
