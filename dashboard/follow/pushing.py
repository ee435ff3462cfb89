"""Stores the events of one request: all of them, or none.

A large request would hold the write lock for seconds, and the gate with it. So it is first saved as it is, in parts and
in one quick transaction. Each part is then applied and deleted in a transaction of its own.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter

import msgspec
from django.db import InterfaceError, OperationalError

from dashboard import ingest
from dashboard.common import live
from dashboard.facts import WorkKey
from dashboard.ledger import bulk, changes, sources
from dashboard.ledger.models import Source
from dashboard.ledger.transactions import bulk_batch
from dashboard.sources.pushed.events import Ended, Push, WorkEvent
from dashboard.transitions import nodes, works
from dashboard.transitions.models import PendingPush

log = logging.getLogger(__name__)
PART = 200  # A transaction applies about this many events.
ABANDONED_AFTER = 5


def take(source: Source, push: Push) -> None:
    """Returns once every event can be read back."""
    if len(push) <= PART:
        with sources.locked(source.pk) as locked:
            apply(locked, push)
            note_heard(locked)
        return
    with bulk_batch(awaited=True):
        parts = [PendingPush(source=source, push_json=bulk.encoded(part)) for part in parts_of(source, push)]
        with sources.locked(source.pk) as locked:
            PendingPush.objects.bulk_create(parts)
            note_heard(locked)
    for part in parts:
        apply_part(source.pk, part.pk, awaited=True)


def finish_abandoned(seconds: float) -> None:
    """Applies the parts that a stopped process left behind. If that process is only slow, this does no harm."""
    deadline = time.monotonic() + seconds
    old = PendingPush.objects.filter(saved_at__lt=time.time() - ABANDONED_AFTER, source__deleting=False)
    for source_id, part_id in old.order_by("id").values_list("source", "id"):
        if time.monotonic() < deadline:
            try:
                apply_part(source_id, part_id, awaited=False)
            except Source.DoesNotExist:
                continue
            except (OperationalError, InterfaceError):
                raise
            except Exception:
                log.exception("A part of a push could not be applied. It is kept, and the others still are applied.")


def apply_part(source_id: int, part_id: int, *, awaited: bool) -> None:
    with bulk_batch(awaited=awaited), sources.locked(source_id) as source:
        if part := PendingPush.objects.filter(pk=part_id).first():
            apply(source, msgspec.json.decode(part.push_json, type=Push))
            part.delete()


def apply(source: Source, push: Push) -> None:
    """Records the events and stores the facts that follow from them. The caller holds the source's lock."""
    affected: set[WorkKey] = set()
    if push.nodes:
        ingest.store(source, nodes.record_sightings(source, push.nodes))
        affected = nodes.record_outages(source, push.nodes)
    by_work, logs = events_by_work(push), push.logs if source.keep_logs else {}
    for batch in bulk.batches([*by_work, *sorted(affected - by_work.keys())]):
        if stated := works.record_events(source, {work: by_work[work] for work in batch}, logs, affected):
            ingest.store(source, stated)


def note_heard(source: Source) -> None:
    if source.stale or source.last_heard_at is None:
        live.publish("ledger")
    changes.end_silence(source)
    Source.objects.filter(pk=source.pk).update(last_heard_at=time.time())


def events_by_work(push: Push) -> dict[WorkKey, list[WorkEvent]]:
    by_work: dict[WorkKey, list[WorkEvent]] = defaultdict(list)
    for event in push.works:
        by_work[event.work].append(event)
    return by_work


def parts_of(source: Source, push: Push) -> Iterator[Push]:
    for sightings in bulk.batches(sorted(push.nodes, key=attrgetter("time")), PART):
        yield Push(nodes=list(sightings))
    part = Push()
    for events in indivisible_groups(source, push):
        if part.works and len(part) + len(events) > PART:
            yield part
            part = Push()
        part.works += events
        if source.keep_logs:
            part.logs |= {event.log: push.logs[event.log] for event in events if isinstance(event, Ended) and event.log}
    if part.works:
        yield part


def indivisible_groups(source: Source, push: Push) -> Iterator[list[WorkEvent]]:
    """Yields the groups of events that must not be split between parts.

    A work's late events stay together, because each part that had some would replay the work's whole history.
    """
    for work, events in events_by_work(push).items():
        if len(events) <= PART:
            yield events
            continue
        late_until = works.late_until(source, work)
        events.sort(key=attrgetter("time"))
        for _, group in groupby(events, key=lambda event: max(event.time, late_until)):
            yield list(group)
