"""What whywait stands on goes away, and comes back."""

import os
import shutil
import subprocess
from contextlib import contextmanager, suppress

import httpx
import pytest
from playwright.sync_api import expect

from tests.faults.truth import assert_whole, has_delays, matches_nomad, push, pushing
from tests.support import databases
from tests.support.browser import signed_in
from tests.support.nomad import job
from tests.support.programs import eventually, missing

pytestmark = pytest.mark.slow


def assert_asks_for_patience(reply):
    assert (reply.status_code, "Retry-After" in reply.headers) == (503, True)


def test_without_redis_ingest_and_the_gate_go_on_and_the_rest_catches_up(fleet, redis, browser):
    client = fleet.client(fleet.token("ingest", "gate", source="ci"))
    for role in ("worker", "beat"):
        fleet.spawn(role)
    fleet.start(role="web")
    rule = {"name": "deep", "kind": "queue_depth", "threshold": 30, "hold_for": 0}
    fleet.api.post("alert-rules/", json=rule).raise_for_status()
    fleet.api.post("limits/", json={"source": "ci", "kind": "active", "per": "source", "max": 1, "mode": "enforce"})
    page = signed_in(browser, fleet, "/nodes/")
    push(client, 0)
    eventually(lambda: has_delays(fleet, 20), 90)

    redis.stop()
    push(client, 1).raise_for_status()
    asks = [{"job": "gated", "name": name, "allocation": name} for name in "ab"]
    assert [client.post("gate/acquire/?wait=0", json=ask).status_code for ask in asks] == [200, 202]
    client.post("gate/release/", json={"allocation": "a"}).raise_for_status()
    assert client.post("gate/acquire/?wait=10", json=asks[1]).status_code == 200
    expect(page.locator("td.number").nth(2)).to_contain_text("40")

    redis.start()
    eventually(lambda: has_delays(fleet, 40), 120)
    eventually(lambda: "deep" in fleet.api.get("alerts/").text, 90)
    redis.empty()
    push(client, 2).raise_for_status()
    eventually(lambda: has_delays(fleet, assert_whole(fleet, [0, 1, 2])), 120)


def test_while_postgresql_restarts_requests_get_503_and_nothing_is_lost(fleet, postgres, lab):
    nomad = lab(clients=())
    client, api = fleet.client(fleet.token("ingest", "gate", source="ci")), fleet.api
    roles = [
        fleet.spawn("follow", NOMAD_ADDR=nomad.url),
        fleet.spawn("worker"),
        fleet.spawn("beat"),
        fleet.start(role="web"),
    ]
    eventually(lambda: fleet.state("nomad") == "live")
    with pushing(client) as acknowledged:
        eventually(lambda: len(acknowledged) > 3)
        postgres.stop()
        nomad.run(job("meanwhile"))
        assert_asks_for_patience(api.get("waits/"))
        assert_asks_for_patience(push(client, 1000))
        assert_asks_for_patience(client.post("gate/acquire/", json={"job": "j", "name": "1", "allocation": "a"}))
        assert_asks_for_patience(httpx.get(f"{fleet.url}/readyz", timeout=60))
        assert httpx.get(f"{fleet.url}/healthz").status_code == 200
        postgres.start()
        before = len(acknowledged)
        eventually(lambda: len(acknowledged) > before + 2, 90)
    builds = assert_whole(fleet, acknowledged)
    eventually(lambda: matches_nomad(fleet, nomad) and has_delays(fleet, builds), 120)
    assert [process.poll() for process in roles] == [None] * 4


@contextmanager
def small_disk(folder):
    folder.mkdir(exist_ok=True)
    mount = ["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", folder]
    if os.geteuid() != 0 or subprocess.run(mount).returncode:
        missing("Mounting a small disk needs root. Run the tests as root.")
    try:
        yield
    finally:
        subprocess.run(["umount", "-l", folder], check=True)


@pytest.mark.one_database
def test_a_full_disk_gives_503_and_freeing_it_is_enough(product):
    if product.postgres:
        product.env["DATABASE_URL"] = ""  # The disk in question is SQLite's.
    ballast = product.folder / "data/ballast"
    with small_disk(ballast.parent):
        shutil.copy(databases.template(), ballast.parent)
        client, api = product.client(product.token("ingest", source="ci")), product.api
        product.start()
        with suppress(OSError):
            ballast.write_bytes(bytes(32 << 20))
        acknowledged = []
        for number in range(200):
            if (reply := push(client, number)).status_code != 200:
                break
            acknowledged.append(number)
        assert_asks_for_patience(reply)
        assert api.get("waits/").status_code == 200
        ballast.unlink()
        push(client, number).raise_for_status()
        builds = assert_whole(product, [*acknowledged, number])
        eventually(lambda: has_delays(product, builds), 90)
