"""A push that is applied in parts gives what one transaction would."""

import random

import pytest
from django.db import OperationalError

from dashboard.follow import pushing
from dashboard.ledger.models import Source
from dashboard.sources.pushed import works
from dashboard.transitions.models import PendingPush
from tests.support.events import ended, lines, placed, push, seen, started, waiting
from tests.support.following import rows

FIELDS = {
    "waits": ("job", "name", "node", "reason", "count", "since", "waiting_since", "ended_at"),
    "nodes": ("name", "pool", "state", "starting", "held", "running"),
    "failures": ("job", "name", "node", "failed_at"),
}


def build(number, name):
    at, common = number * 2, (f"a{number}", f"n{number % 4}", name)
    end = ended(at + 7, *common, outcome="failed" if number % 3 else "succeeded", log=f"log {number}")
    return [waiting(at, name), placed(at + 1, *common), started(at + 4, *common), end][: 1 + number % 4]


def mixed_events():
    events = [event for number in range(40) for event in build(number, "many" if number % 3 else str(number))]
    events += [seen(at, f"n{at % 4}", pool="p", state="down" if at % 7 == 0 else "ready") for at in range(0, 90, 3)]
    random.Random(1).shuffle(events)
    return events


def shown(api, name):
    return {
        route: sorted(str([row[field] for field in fields]) for row in rows(api, route, source=name))
        for route, fields in FIELDS.items()
    }


@pytest.fixture
def whole(api, client_with, monkeypatch):
    """What the API shows after one transaction. Pushes after that are cut into small parts."""
    push(client_with("ingest", source=Source.objects.create(name="whole", kind="pushed")), *mixed_events())
    monkeypatch.setattr(pushing, "PART", 12)
    return shown(api, "whole")


def test_parts_give_the_same_waits_nodes_and_failures(whole, api, client_with, source):
    push(client_with("ingest", source=source), *mixed_events())
    assert shown(api, "ci") == whole
    assert all(whole.values())
    assert {tail.text for tail in source.failurerecord_set.first().tails.all()} <= {f"log {n}" for n in range(40)}
    assert source.failurerecord_set.filter(tails=None).count() == 0
    assert not PendingPush.objects.exists()


def test_a_push_that_is_cut_short_is_finished_later(whole, api, client_with, source, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(pushing.works, "record_events", lambda *_: (_ for _ in ()).throw(OperationalError("gone")))
        reply = client_with("ingest", source=source).post("/api/v1/events/", lines(*mixed_events()), "text/plain")
    assert reply.status_code == 503
    PendingPush.objects.update(saved_at=0)
    pushing.finish_abandoned(600)
    assert shown(api, "ci") == whole


def test_late_events_replay_their_work_once(client_with, source, monkeypatch):
    client, replays, replay = client_with("ingest", source=source), [], works.replay
    push(client, waiting(3000, "many"))
    monkeypatch.setattr(pushing, "PART", 12)
    monkeypatch.setattr(works, "replay", lambda *arguments: replays.append(1) or replay(*arguments))
    push(client, *(event for number in range(40) for event in build(number, "many")))
    assert len(replays) == 1
