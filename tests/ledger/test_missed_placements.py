"""A wait that changed while whywait was not following its source."""

import pytest

from dashboard import facts
from dashboard.follow.importing import import_stream
from dashboard.ingest import ingest
from dashboard.ledger.missed_placements import missed_queues
from dashboard.ledger.models import Source, WaitRecord
from dashboard.sources.nomad.replay import Replay
from tests.support.facts import T, allocation, key, node, queue
from tests.support.following import add_source, following, state_of
from tests.support.programs import eventually
from tests.support.recordings import Recorded, stream_of


def reconnect(source, *present, stops=()):
    """Reports a state at second 48, and returns the end and the lost seconds of each wait for a place."""
    queued = frozenset(fact.work for fact in present if isinstance(fact, facts.Queue))
    census = facts.Census(T + 48, frozenset({"n1", "n2"}), frozenset(), queued, stops=stops)
    ingest(source.pk, [*missed_queues(source.pk, present, census), *present, census])
    waits = WaitRecord.objects.filter(derived=False).order_by("id")
    return [(wait.ended_at and wait.ended_at - T, wait.lost) for wait in waits]


def ran(name, at, **more):
    return allocation(name, at, None, started=at, **more)


def test_a_wait_ends_when_its_last_copy_was_placed(source):
    ingest(source.pk, [node(), ran("known", 1), queue(1, 2, since=T)])
    assert reconnect(source, ran("replacement", 30), ran("known", 1), ran("b", 5), ran("a", 3)) == [(5, 2 * 3 + 2)]


def test_a_wait_that_goes_on_shrinks_when_its_copies_were_placed(source):
    ingest(source.pk, [node(), queue(0, 2)])
    assert reconnect(source, ran("a", 3), ran("replacement", 9), queue(48, 1)) == [(None, 2 * 3)]


def test_a_wait_for_one_node_ends_with_the_placement_there(source):
    waits = tuple(queue(0, node=name).waits[0] for name in ("n1", "n2"))
    ingest(source.pk, [node(), node("n2"), facts.Queue(key(), T, waits)])
    assert reconnect(source, ran("a", 3, node="n2"), ran("b", 7)) == [(7, 7), (3, 3)]


@pytest.mark.parametrize(("stops", "end"), [((-5, 20, 10), 10), ((-5,), 48)])
def test_copies_that_were_never_placed_wait_until_their_job_was_stopped(source, stops, end):
    ingest(source.pk, [node(), queue(0, 2)])
    stops = tuple(("default", "build", T + at) for at in stops)
    assert reconnect(source, ran("a", 3), stops=stops) == [(end, 3 + end)]


@pytest.mark.parametrize("name", ["undrain_storm", "stopped_while_waiting"])
def test_following_nomad_again_dates_a_wait_as_if_it_had_never_stopped(transactional_db, api, name):
    lines = stream_of(name)
    blocked = next(number for number, line in enumerate(lines) if b'"Status":"blocked"' in line)
    import_stream("whole", "nomad", Replay(), lines)
    with Recorded(name) as nomad:
        source = add_source("nomad", nomad.url)
        ingest(source.pk, [fact for some in Replay().read(lines[: blocked + 2]) for fact in some])
        [wait] = WaitRecord.objects.filter(source=source, derived=False, ended_at=None)
        with following():
            eventually(lambda: state_of(api, "nomad")["state"] == "live")
    whole = WaitRecord.objects.filter(source=Source.objects.get(name="whole"), derived=False, work__job=wait.work.job)
    wait.refresh_from_db()
    assert wait.ended_at == pytest.approx(whole.latest("ended_at").ended_at, abs=1)
