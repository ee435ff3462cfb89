"""Allocations whose client has died."""

import time

import pytest

from dashboard.facts import WorkKey
from dashboard.follow.tasks import end_orphans
from dashboard.ledger.models import AllocationRecord, NodeRecord, Source
from dashboard.limits import gate, reconcile
from dashboard.limits.models import Limit, Ticket
from dashboard.retention.models import FailureRecord
from tests.support.events import START, ended, placed, push, started, work_ended


@pytest.fixture
def pusher(client_with, source):
    return client_with("ingest", source=source)


@pytest.fixture
def after(monkeypatch):
    def after(seconds):
        later = time.time() + seconds
        monkeypatch.setattr(time, "time", lambda: later)
        reconcile.lapse_overdue()
        end_orphans()
        return dict(AllocationRecord.objects.values_list("key", "outcome"))

    return after


def ask(source, allocation, ttl):
    gate.acquire(source.pk, gate.Ask(WorkKey("default", "build", "1"), allocation, "n1", ttl=ttl))


def test_one_that_stops_renewing_is_gone_until_its_own_end_comes(pusher, source, after):
    push(pusher, *(started(0, key) for key in ("killed", "back", "no promise")))
    for key, ttl in (("killed", 100), ("back", 100), ("no promise", None)):
        ask(source, key, ttl)
    heard_at = Source.objects.get().last_heard_at

    assert set(after(400).values()) == set(after(90).values()) == {""}
    ask(source, "back", 100)
    assert after(90) == {"killed": "gone", "back": "", "no promise": ""}
    assert (NodeRecord.objects.get().running, Source.objects.get().last_heard_at) == (2, heard_at)
    assert not FailureRecord.objects.exists()

    push(pusher, ended(time.time() - START, "killed"))
    assert after(0)["killed"] == "succeeded"


def test_one_that_runs_without_a_slot_is_gone_once_it_stops_asking(pusher, source, after):
    Limit.objects.create(source=source, kind="active", per="node", max=1, mode="enforce")
    slotless = ("killed", "alive", "never asks again")
    push(pusher, *(placed(0, key) for key in ("holder", *slotless)))
    for key in ("holder", *slotless):
        ask(source, key, 3600 if key == "holder" else 100)
    push(pusher, *(started(1, key) for key in ("holder", *slotless)))
    ask(source, "killed", 100)

    for _ in range(2):
        ask(source, "alive", 100)
        assert set(after(90).values()) == {""}
    assert [key for key, outcome in after(90).items() if outcome] == ["killed"]
    assert Ticket.objects.filter(ending="bypassed").count() == 3


def test_one_that_outlasts_its_work_is_gone_unless_it_holds_a_slot(pusher, source, after):
    now = time.time() - START
    push(pusher, started(0, name="other"), started(0), started(0, "holder"), work_ended(now))
    ask(source, "holder", 3600)

    assert set(after(500).values()) == {""}
    after(200)
    assert list(AllocationRecord.objects.filter(outcome="gone").values_list("work__name", "ended_at")) == [
        ("1", pytest.approx(START + now, abs=0.01))
    ]
    assert AllocationRecord.objects.count() == 3
