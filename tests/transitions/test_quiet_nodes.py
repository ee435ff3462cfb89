"""Runners that are seen once are swept, and the nodes that a sender relies on are not."""

import time

import pytest

from dashboard.ledger.models import NodeRecord
from dashboard.site.expiry import sweep
from dashboard.transitions import expiry
from dashboard.transitions.models import PushedNode, Sighting
from tests.support.events import ended, placed, push, seen

DAY = 86_400


@pytest.fixture
def pusher(client_with, source):
    return client_with("ingest", "gate", source=source)


@pytest.fixture
def on_day(monkeypatch):
    real = time.time
    return lambda day: monkeypatch.setattr(time, "time", lambda: real() + day * DAY)


def names(**filters):
    return set(NodeRecord.objects.filter(**filters).values_list("name", flat=True))


def runners(count, day=0, prefix="runner", **fields):
    return [seen(day * DAY + n / 1000, f"{prefix}-{n}", **fields) for n in range(count)]


def test_runners_seen_once_do_not_pile_up_and_leave_nothing_behind(pusher, on_day):
    push(pusher, *runners(700, pool="spot"), ended(5, node="runner-699"))
    on_day(29)
    assert "nodes" not in sweep()
    on_day(31)
    assert sweep(dry_run=True)["nodes"] == sweep()["nodes"] == 600
    push(pusher, *runners(300, 31, "later", pool="spot"))
    on_day(62)
    sweep()

    assert len(names()) == len(names(name__startswith="runner")) == 100
    assert set(PushedNode.objects.values_list("node", flat=True)) == names()
    assert set(Sighting.objects.values_list("node", flat=True)) == names()


def test_nodes_announced_once_are_still_dispatched_to_after_a_quiet_year_among_runners(pusher, on_day):
    push(pusher, seen(0, "first", pool="spot"), *runners(300, pool="spot"))
    push(pusher, seen(9, "capped", pool="spot", max_starting=2), seen(9, "bare"))
    push(pusher, seen(9, "mac-1", pool="mac", state="draining"), seen(9, "mac-2", pool="mac", max_active=1))
    on_day(365)
    assert sweep()["nodes"] == 202

    def ask(allocation):
        body = {"job": "ios", "name": "1", "allocation": allocation, "pool": "mac", "wait": 0}
        return pusher.post("/api/v1/gate/acquire/", body, "application/json")

    assert names() >= {"first", "capped", "bare", "mac-1", "mac-2"}
    assert (ask("a").json()["node"], ask("b").status_code) == ("mac-2", 202)


def test_a_node_that_sends_heartbeats_or_has_work_is_not_quiet(pusher, on_day, monkeypatch):
    monkeypatch.setattr(expiry, "QUIET_NODES_PER_POOL", 0)
    push(pusher, *runners(4), placed(1, "open", "runner-1"))
    on_day(20)
    push(pusher, seen(20 * DAY, "runner-0"), ended(20 * DAY, "recent", "runner-2", name="2"))
    on_day(40)
    sweep()
    assert names() == {"runner-0", "runner-1", "runner-2"}


def test_runners_with_a_pool_each_are_bounded_too_and_dead_nodes_take_no_place(pusher, on_day, monkeypatch):
    monkeypatch.setattr(expiry, "QUIET_NODES_PER_SOURCE", 3)
    push(pusher, *runners(5, prefix="dead", state="down"))
    push(pusher, *(seen(n, f"runner-{n}", pool=f"pool-{n}") for n in range(9)))
    on_day(31)
    sweep()
    assert names() == {"runner-0", "runner-1", "runner-2"}
