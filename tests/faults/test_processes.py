"""Roles run apart, and are killed."""

import subprocess
import sys
import threading
from itertools import count

import pytest
from playwright.sync_api import expect

from tests.faults.truth import assert_whole, has_delays, matches_nomad, push, pushing
from tests.support.browser import signed_in
from tests.support.nomad import job
from tests.support.programs import eventually, free_port

pytestmark = pytest.mark.slow

HOLDER = "from dashboard.ledger.models import Source; print(Source.objects.get(name='nomad').follower.split('-')[0])"
LISTENER = """
import asyncio
from dashboard.site.startup import prepare
prepare()
from dashboard.common import live

async def main():
    async with live.serving():
        with live.subscribe("ledger") as changed:
            await changed.wait()

asyncio.run(main())
"""
FROZEN = """
from dashboard.site.startup import prepare
prepare()
from django.db import OperationalError
from dashboard.ledger import bulk, sources, transactions

transactions.IDLE_TIMEOUT = 3
try:
    with sources.locked(sources.Source.objects.get(name="ci").pk) as source:
        bulk.update(sources.Source, ["name"], [("undone", source.pk)])
        print("locked", flush=True)
        input()
except OperationalError:
    print("lost")
"""


def test_two_of_each_role_share_the_work_and_a_follower_takes_over(fleet, lab, browser):
    nomad, other_port = lab(clients=()), free_port()
    other = f"http://127.0.0.1:{other_port}"
    followers = {process.pid: process for process in (fleet.spawn("follow", NOMAD_ADDR=nomad.url) for _ in range(2))}
    for role in ("worker", "worker", "beat"):
        fleet.spawn(role)
    fleet.start(role="web")
    fleet.start(role="web", port=other_port)
    page = signed_in(browser, fleet, "/?source=ci", url=other)
    push(fleet.client(fleet.token("ingest", source="ci")), 0).raise_for_status()
    expect(page.locator("[data-reason=capacity]")).to_have_count(20)

    eventually(lambda: fleet.state("nomad") == "live")
    holder = followers.pop(int(fleet.python(HOLDER)))
    for number in range(60):
        nomad.run(job(f"job-{number}"))
        if number == 40:
            fleet.stop(holder, kill=True)
    eventually(lambda: matches_nomad(fleet, nomad), 90)
    assert int(fleet.python(HOLDER)) in followers
    eventually(lambda: has_delays(fleet, assert_whole(fleet, [0])))
    assert "Traceback" not in fleet.log.read_text()


def test_a_write_wakes_another_process_also_after_redis_was_away(fleet, redis):
    """The listener has no periodic look at the database to fall back on."""
    fleet.start(role="web")
    client, numbers = fleet.client(fleet.token("ingest", source="ci")), count()
    push(client, next(numbers))
    redis.stop()
    with subprocess.Popen([sys.executable, "-c", LISTENER], env=fleet.env) as listener:
        try:
            push(client, next(numbers)).raise_for_status()
            redis.start()
            eventually(lambda: push(client, next(numbers)) and listener.poll() is not None, 90, every=0.5)
        finally:
            listener.kill()
    assert listener.returncode == 0


def test_a_process_that_freezes_in_mid_write_loses_its_lock(fleet):
    fleet.start(role="web")
    client = fleet.client(fleet.token("ingest", source="ci"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", FROZEN], env=fleet.env, **pipes) as frozen:
        try:
            assert frozen.stdout.readline() == b"locked\n"
            push(client, 0).raise_for_status()
            assert frozen.communicate(b"thaw\n", timeout=60)[0] == b"lost\n"
        finally:
            frozen.kill()
    assert assert_whole(fleet, [0]) == 20


def test_killing_web_worker_and_beat_in_mid_write_loses_nothing(fleet):
    client = fleet.client(fleet.token("ingest", source="ci"))
    running = {"worker": fleet.spawn("worker"), "beat": fleet.spawn("beat"), "web": fleet.start(role="web")}
    with pushing(client) as acknowledged:
        eventually(lambda: fleet.api.get("delays/").json()["total"]["count"], 90)
        for role in running:
            fleet.stop(running[role], kill=True)
            fleet.start(role="web") if role == "web" else fleet.spawn(role)
            before = len(acknowledged)
            eventually(lambda before=before: len(acknowledged) > before + 2)
    builds = assert_whole(fleet, acknowledged)
    eventually(lambda: has_delays(fleet, builds), 90)


def test_killing_up_in_mid_write_loses_nothing(product, lab):
    nomad = lab(clients=())
    client = product.client(product.token("ingest", source="ci"))
    product.start(NOMAD_ADDR=nomad.url)
    submitting = threading.Thread(target=lambda: [nomad.run(job(f"job-{number}")) for number in range(80)])
    with pushing(client) as acknowledged:
        eventually(lambda: product.state("nomad") == "live")
        submitting.start()
        eventually(lambda: len(acknowledged) > 3 and product.rows("waits", source="nomad"))
        product.stop(kill=True)
    submitting.join()
    product.start(NOMAD_ADDR=nomad.url)
    builds = assert_whole(product, acknowledged)
    eventually(lambda: matches_nomad(product, nomad) and has_delays(product, builds), 90)
