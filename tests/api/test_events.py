"""What the events route takes, and what it refuses."""

import gzip
import json
import tracemalloc
import zlib
from datetime import UTC, datetime, timedelta, timezone
from itertools import count

import pytest

from dashboard import ingest
from dashboard.ledger.models import NodeRecord, Source, WaitRecord, WorkRecord
from dashboard.sources.pushed import parsing
from dashboard.transitions.models import Transition
from tests.support.events import START, ended, lines, push, seen, waiting

EVENTS = [waiting(0, count=2), waiting(0, name="2")]
CLEAN = lines(*EVENTS)
HALVES = CLEAN[:50].encode(), CLEAN[50:].encode()
EMPTY_MEMBER = gzip.compress(b"", mtime=0)
MOMENT = datetime.fromtimestamp(START, UTC)


@pytest.fixture
def pusher(client_with, source):
    return client_with("ingest", source=source)


def post(client, body, content_type="application/x-ndjson", **headers):
    return client.generic("POST", "/api/v1/events/", body, content_type, headers=headers)


@pytest.mark.parametrize(
    "body",
    [
        CLEAN.rstrip(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n  " + CLEAN.replace("\n", "  \n\n \t\n"),
        "\ufeff" + CLEAN,
        CLEAN.replace("work.waiting", "Work.Waiting"),
        CLEAN.replace('"count": 2', '"count": 2.0'),
        json.dumps(EVENTS),
        "\ufeff\r\n" + json.dumps(EVENTS, indent=2).replace("\n", "\r\n"),
        lines(*(event | {"namespace": None, "reason": None, "commit": {"id": "abc"}} for event in EVENTS)),
        lines(*(event | {"name": int(event["name"])} for event in EVENTS)),
    ],
)
def test_a_body_as_people_save_it_is_the_same_as_a_clean_one(pusher, body):
    assert post(pusher, body, "application/x-www-form-urlencoded").json() == {"accepted": 2}
    push(pusher, *EVENTS)

    assert Transition.objects.count() == 2
    assert sorted(WaitRecord.objects.values_list("work__name", "count")) == [("1", 2), ("2", 1)]


def test_one_object_may_span_lines(pusher):
    assert post(pusher, json.dumps(EVENTS[0], indent=2), "application/json").json() == {"accepted": 1}


@pytest.mark.parametrize(
    "time",
    [
        MOMENT.strftime("%Y-%m-%dT%H:%M:%S.25Z"),
        MOMENT.strftime("%Y-%m-%dt%H:%M:%S.250000000z"),
        MOMENT.strftime("%Y-%m-%d %H:%M:%S.250+0000"),
        (MOMENT + timedelta(seconds=0.25)).astimezone(timezone(-timedelta(hours=9, minutes=30))).isoformat(),
        f"{START}.25",
        START + 0.25,
    ],
    ids=range(6),  # Workers that start a second apart must still agree on the tests' names.
)
def test_every_spelling_of_a_time_is_the_same_time(pusher, time):
    push(pusher, waiting(0) | {"time": time})
    assert WaitRecord.objects.get().since == START + 0.25


@pytest.mark.parametrize(
    ("event", "field", "cause"),
    [
        (waiting(0) | {"type": "work.done"}, "type", "not one of node.seen"),
        ({"time": START}, "type", "missing"),
        ({"type": "work.ended"}, "time", "missing"),
        (waiting(0) | {"time": "yesterday"}, "time", "neither RFC 3339"),
        (waiting(0) | {"time": "NaN"}, "time", "neither RFC 3339"),
        (waiting(0) | {"time": "2026-02-30T00:00:00Z"}, "time", "neither RFC 3339"),
        (waiting(0) | {"time": MOMENT.strftime("%Y-%m-%dT%H:%M:%S")}, "time", "no time zone"),
        (waiting(0) | {"time": "0001-01-01T00:00:00+10:00"}, "time", "before the year 2000"),
        (waiting(0) | {"time": "9999-12-31T23:59:59Z"}, "time", "ahead"),
        (waiting(0) | {"time": START * 1000}, "time", "not milliseconds"),
        (waiting(0) | {"time": -1}, "time", "before the year 2000"),
        (waiting(0) | {"time": 10**400}, "time", "out of range"),
        (waiting(0) | {"time": True}, "time", "got bool"),
        (waiting(0, job=None), "job", "missing"),
        (waiting(0, job=" "), "job", "empty"),
        (waiting(0, job=["a"]), "job", "got array"),
        (waiting(0, job="a" * 256), "job", "longer than 255"),
        (waiting(0, job="a\0b"), "job", "NUL"),
        (waiting(0, name=10**300), "name", "longer than 255"),
        (waiting(0, count=-1), "count", "from 0 to 1,000,000"),
        (waiting(0, count=10**30), "count", "from 0 to 1,000,000"),
        (waiting(0, count=1.5), "count", "whole number"),
        (waiting(0, reason="tired"), "reason", "not one of capacity"),
        (waiting(0, detail="a" * 10_001), "detail", "longer than 10,000"),
        (seen(0, state="asleep"), "state", "ready, draining or down"),
        (seen(0, max_active=-1), "max_active", "from 0"),
        (ended(0, outcome=None), "outcome", "missing"),
        (ended(0, exit_code=2**40), "exit_code", "whole number from"),
        (ended(0, log="\0"), "log", "NUL"),
        (7, None, "expected object"),
    ],
)
@pytest.mark.parametrize("write", [lambda events: lines(*events), lambda events: json.dumps(events, indent=1)])
def test_a_bad_event_is_named_with_its_field_and_nothing_is_stored(pusher, write, event, field, cause):
    reply = post(pusher, write([*EVENTS, event]))

    assert (reply.status_code, reply.json()["line"], reply.json()["field"]) == (400, 3, field)
    assert cause in reply.json()["detail"]
    assert not WorkRecord.objects.exists()
    assert Source.objects.get().last_heard_at is None


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"type": ', "not JSON"),
        (b'{"time": NaN}', "not JSON"),
        (b'{"job": "\0"}', "not JSON"),
        (b'{"job": "\\ud800"}', "not JSON"),
        (b'{"job": "caf\xe9"}', "invalid utf-8"),
        (CLEAN.replace("\n", "").encode(), "--data-binary"),
        pytest.param(b'{"other": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", "nested too deeply", id="deep"),
    ],
)
def test_a_line_that_is_not_json_is_counted_as_an_editor_counts(pusher, line, cause):
    reply = post(pusher, CLEAN.encode() + b"\n" + line)

    assert (reply.status_code, reply.json()["line"]) == (400, 4)
    assert cause in reply.json()["detail"]


def test_broken_syntax_in_an_array_is_named_by_its_line(pusher):
    assert post(pusher, f"[\n{CLEAN}]").json()["line"] == 3
    assert post(pusher, "[" * 100_000).status_code == 400


def test_too_much_is_refused_and_the_limit_counts_what_gzip_expands_to(pusher):
    zipped = {"Content-Encoding": "gzip"}
    full = CLEAN.encode().ljust(16 * 1024 * 1024)

    assert post(pusher, lines(*EVENTS[:1] * 10_001)).status_code == 413
    assert post(pusher, json.dumps(EVENTS[:1] * 10_001)).status_code == 413
    assert post(pusher, gzip.compress(full + b" ", 1), **zipped).status_code == 413
    assert post(pusher, gzip.compress(full, 1)[:-9], **zipped).status_code == 400
    assert post(pusher, CLEAN, **zipped).status_code == 400
    assert post(pusher, CLEAN, **{"Content-Encoding": "br"}).status_code == 415
    assert not WorkRecord.objects.exists()
    assert post(pusher, gzip.compress(full, 1), **zipped).json() == {"accepted": 2}
    assert post(pusher, lines(*EVENTS[:1] * 10_000)).json() == {"accepted": 10_000}


@pytest.mark.parametrize(
    "zipped",
    [
        pytest.param(lambda: b"".join(gzip.compress(bytes([byte])) for byte in CLEAN.encode()), id="a member a byte"),
        pytest.param(lambda: (gzip.compress(b"") + bytes(5000)).join(map(gzip.compress, HALVES)), id="padded between"),
        pytest.param(lambda: gzip.compress(CLEAN.encode()).ljust(2**20, b"\0"), id="padded to a block"),
        pytest.param(lambda: gzip.compress(CLEAN.encode().ljust(15 * 2**20), 0), id="stored"),
        pytest.param(lambda: b"".join(map(gzip.compress, [*HALVES, *[b"\n"] * 20_000])), id="a member a line"),
    ],
)
def test_gzip_as_tools_write_it_is_taken(pusher, zipped):
    assert post(pusher, zipped(), **{"Content-Encoding": "gzip"}).json() == {"accepted": 2}


@pytest.mark.parametrize("body", [b"\0" + EMPTY_MEMBER, EMPTY_MEMBER + b"junk", EMPTY_MEMBER[:-8] + b"\1" * 8, b"\x1f"])
def test_broken_gzip_is_refused(pusher, body):
    assert "not whole gzip data" in post(pusher, body, **{"Content-Encoding": "gzip"}).json()["detail"]


@pytest.mark.parametrize(
    ("start", "filler", "complaint"),
    [
        pytest.param(EMPTY_MEMBER, b"\0", "4 MB of gzip padding", id="padding"),
        pytest.param(b"", EMPTY_MEMBER, "100,000 gzip members", id="empty members"),
        pytest.param(b"", gzip.compress(b" " * 30, mtime=0), "100,000 gzip members", id="small members"),
        pytest.param(b"", EMPTY_MEMBER + b"\0", "100,000 gzip members", id="padded members"),
        pytest.param(b"\x1f\x8b\x08\x08" + bytes(6), b"n", "4 MB of gzip padding", id="a file name"),
        pytest.param(EMPTY_MEMBER[:10], b"\0\0\0\xff\xff", "4 MB of gzip padding", id="empty blocks"),
    ],
)
def test_gzip_that_holds_next_to_nothing_is_refused_part_way(pusher, monkeypatch, start, filler, complaint):
    begin, members = zlib.decompressobj, count()
    monkeypatch.setattr(zlib, "decompressobj", lambda bits: (next(members), begin(bits))[1])
    reply = post(pusher, start + filler * (16_000_000 // len(filler)), **{"Content-Encoding": "gzip"})

    assert (reply.status_code, complaint in reply.json()["detail"]) == (413, True)
    assert next(members) <= 100_001


@pytest.mark.parametrize(("start", "separator"), [(b"[", b","), (b"", b"\n")])
def test_a_flood_of_tiny_events_is_refused_before_they_are_all_in_memory(start, separator):
    body = start + separator.join([b'{"type":"","time":0}'] * 790_000) + b"]"
    tracemalloc.start()
    with pytest.raises(parsing.TooMany):
        parsing.parse(body, START)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * 2**20


def test_only_an_ingest_token_of_a_pushed_source_may_push(client, client_with, operator, source):
    followed = Source.objects.create(name="nomad", kind="nomad")

    assert post(client, CLEAN).status_code == post(operator, CLEAN).status_code == 401
    for refused in client_with("admin", source=source), client_with("ingest"), client_with("ingest", source=followed):
        assert post(refused, CLEAN).status_code == 403


def test_an_empty_request_keeps_a_source_from_going_stale(pusher):
    Source.objects.update(stale_after=60, last_heard_at=START)
    assert Source.objects.get().stale

    push(pusher)
    assert not Source.objects.get().stale


def test_a_request_that_fails_half_way_stores_nothing(pusher, monkeypatch):
    store, calls = ingest.store, iter([True, False])
    monkeypatch.setattr(ingest, "store", lambda *arguments: store(*arguments) if next(calls) else 1 / 0)

    with pytest.raises(ZeroDivisionError):
        post(pusher, lines(seen(0), *(waiting(0, name=str(number)) for number in range(100))))
    assert not NodeRecord.objects.exists()
    assert not WorkRecord.objects.exists()
    assert not Transition.objects.exists()


def test_chunked_bodies_work_and_what_was_acknowledged_survives_a_kill(product):
    product.start()
    client = product.client(product.token("ingest", source="ci"))
    zipped = gzip.compress(lines(waiting(0, name="3")).encode())

    assert client.post("events/", content=(line.encode() for line in CLEAN.splitlines(True))).json() == {"accepted": 2}
    reply = client.post("events/", content=iter([zipped[:9], zipped[9:]]), headers={"Content-Encoding": "gzip"})
    product.stop(kill=True)
    assert reply.json() == {"accepted": 1}

    product.start()
    assert sorted(wait["name"] for wait in product.rows("waits")) == ["1", "2", "3"]
