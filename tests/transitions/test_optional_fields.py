"""The size, priority and link that a pushed event may give."""

import json
import time

import pytest

from dashboard.facts import Claim, Room, WorkKey
from dashboard.ledger.models import AllocationRecord, NodeRecord, WorkRecord
from dashboard.sources.pushed.parsing import parse
from dashboard.transitions.works import fingerprint
from tests.support.events import START, ended, placed, push, seen, started, waiting, work_ended


def parsed(line):
    return parse(line.encode(), time.time())


@pytest.mark.parametrize("backwards", [False, True])
def test_an_allocation_keeps_the_size_that_its_work_had_when_it_was_placed(client_with, source, backwards):
    events = [
        *(seen(0, cpu=4000, memory="8192"), waiting(1, count=2, cpu=500, memory=256.4, priority=-3), placed(2)),
        *(waiting(3, memory=512, url="https://ann:secret@ci.example/1?tab=log"), started(4), placed(5, "b")),
        *(seen(6, pool="x"), ended(7), ended(8, "b"), work_ended(9)),
    ]
    pusher = client_with("ingest", source=source)
    for event in reversed(events) if backwards else events:
        push(pusher, event)
    claims = [allocation.claim for allocation in AllocationRecord.objects.order_by("key")]
    assert claims == [Claim(Room(500, 256), priority=-3), Claim(Room(500, 512), priority=-3)]
    work = WorkRecord.objects.get()
    assert (work.cpu, work.memory, work.priority, work.ended_at) == (500, 512, -3, START + 9)
    assert work.link == "https://ci.example/1?tab=log"
    assert NodeRecord.objects.get().shape.room == Room(4000, 8192)


@pytest.mark.parametrize(
    "value", ['"2 cores"', "true", "null", "[1]", '{"a": 1}', "1e999", "9" * 400, '"nan"', "-3e20"]
)
def test_a_value_that_cannot_be_read_is_ignored(value):
    fields = "".join(f', "{name}": {value}' for name in ("cpu", "memory", "priority", "url"))
    for event in (waiting(0), seen(0)):
        assert parsed(json.dumps(event)[:-1] + fields + "}") == parsed(json.dumps(event))


@pytest.mark.parametrize(
    "url",
    ["javascript:alert(1)", "data:text/html,x", "//ci", "/a", "http://", "http://[x", "http://a\nb", "http://a\\@b"],
)
def test_only_a_web_address_becomes_a_link(url):
    assert parsed(json.dumps(waiting(0, url=url))) == parsed(json.dumps(waiting(0)))


def test_an_event_without_them_is_stored_as_the_first_release_stored_it():
    [event] = parsed('{"type": "work.waiting", "time": 1700000000, "job": "a", "name": "1"}').works
    assert event.work == WorkKey("default", "a", "1")
    assert fingerprint(event) == fingerprint(["Waiting", ["default", "a", "1"], 1700000000.0, 1, "capacity", "", ""])
