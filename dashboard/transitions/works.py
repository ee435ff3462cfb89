"""Keeps the events of works, and derives their facts. The caller holds the source's lock."""

import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from hashlib import blake2b

import msgspec
from django.db.models import Max
from django.db.models.functions import Coalesce
from msgspec.structs import replace

from dashboard.facts import Fact, WorkKey
from dashboard.ledger import bulk
from dashboard.ledger.models import HoldRecord, Source
from dashboard.ledger.models.work import digest_of, second_key
from dashboard.ledger.nodes import ensure_nodes
from dashboard.sources.pushed import works
from dashboard.sources.pushed.events import AllocationEvent, WorkEvent
from dashboard.sources.pushed.queue import QueueState
from dashboard.transitions import nodes
from dashboard.transitions.models import Bookmark, Transition

EVENT: msgspec.json.Decoder[WorkEvent] = msgspec.json.Decoder(WorkEvent)
QUEUE = msgspec.json.Decoder(QueueState)
RECENT = 86_400  # Retention judges older news best from a whole history.
ByWork = dict[int, list[WorkEvent]]


def hear(
    source: Source, sent: Mapping[WorkKey, Sequence[WorkEvent]], logs: Mapping[str, str], upset: set[WorkKey]
) -> list[Fact]:
    """Events that follow all that is known of a work cost the same however long its history is.

    Any other event has the work told again from its beginning, as does being in `upset`.
    """
    keys = {digest_of(work): work for work in sent}
    past, fresh = keep(source, {digest: sent[work] for digest, work in keys.items()})
    table = bulk.Table(Bookmark, fixed=("source_id", "work"))
    marks = {mark.work: mark for mark in table.track(Bookmark.objects.filter(source=source, work__in=keys))}
    ensure_nodes(source, nodes_of(fresh))  # Also those of an event that another contradicts, whichever came first.
    outages = nodes.outages(source, nodes_of(past) | nodes_of(fresh))
    gated, recently = last_at_gate(source, fresh), time.time() - RECENT
    stated: list[Fact] = []
    again = {digest for digest, work in keys.items() if work in upset}
    queues = {
        digest: QUEUE.decode(marks[digest].queue_json) if digest in marks else QueueState()
        for digest in {*fresh, *again}
    }
    for digest in [digest for digest in fresh if digest not in again]:
        queue = queues[digest]
        after = max(queue.until, gated.get(digest, 0), recently)
        told = works.advance(keys[digest], queue, past[digest], fresh[digest], outages, after)
        if told is None:
            again.add(digest)
        stated += told or ()
    histories = everything(source, again)
    outages = nodes.outages(source, nodes_of(histories))
    for digest, events in histories.items():
        queues[digest], told = works.replay(keys[digest], events, outages, queues[digest].ended_at)
        stated += told
    for digest, queue in queues.items():
        mark = marks.get(digest) or table.add(Bookmark(source_id=source.pk, work=digest))
        mark.until, mark.queue_json = queue.until, bulk.encoded(queue)
    table.save()
    for digest, events in fresh.items():
        stated += [
            fact for life in works.histories_of([*past[digest], *events]).values() for fact in life.failure(logs)
        ]
    return stated


def late_until(source: Source, work: WorkKey) -> float:
    """Returns the time up to which a new event has the work's history replayed."""
    digest = digest_of(work)
    applied = Bookmark.objects.filter(source=source, work=digest).values_list("until", flat=True)
    return max([time.time() - RECENT, *applied, *last_at_gate(source, [digest]).values()])


def keep(source: Source, sent: Mapping[int, Sequence[WorkEvent]]) -> tuple[ByWork, ByWork]:
    """Stores the events that are no repeats. Returns the earlier events of their allocations, and them."""
    stored = Transition.objects.filter(source=source)
    unknown = {fingerprint(event): (work, event) for work, events in sent.items() for event in events}
    for digest in stored.filter(digest__in=list(unknown)).values_list("digest", flat=True):
        del unknown[digest]
    named = {(work, event.allocation) for work, event in unknown.values() if isinstance(event, AllocationEvent)}
    past: ByWork = defaultdict(list)
    fresh: ByWork = defaultdict(list)
    keys: dict[tuple[int, str], str] = {}
    earlier = stored.filter(allocation__in={allocation for _, allocation in named})
    for work, allocation, key, event_json in earlier.values_list("work", "allocation", "key", "event_json"):
        keys[work, allocation] = key
        if (work, allocation) in named:
            past[work].append(EVENT.decode(event_json))
    taken, rows = set(keys.values()), []
    for digest, (work, event) in unknown.items():
        allocation = key = ""
        if isinstance(event, AllocationEvent):
            allocation = event.allocation
            # The ledger's keys are unique in a source, but two works may each have sent an allocation "1".
            key = keys.setdefault(
                (work, allocation), second_key(allocation, work) if allocation in taken else allocation
            )
            taken.add(key)
            event = replace(event, allocation=key)
        fresh[work].append(event)
        row = Transition(source_id=source.pk, digest=digest, work=work, allocation=allocation, key=key, time=event.time)
        row.event_json = bulk.encoded(event)
        rows.append(row)
    bulk.insert(Transition, rows)
    return past, fresh


def fingerprint(event: WorkEvent) -> int:
    return int.from_bytes(blake2b(msgspec.json.encode(event), digest_size=8).digest(), signed=True)


def everything(source: Source, digests: set[int]) -> ByWork:
    found: ByWork = defaultdict(list)
    for work, event_json in Transition.objects.filter(source=source, work__in=digests).values_list(
        "work", "event_json"
    ):
        found[work].append(EVENT.decode(event_json))
    return found


def last_at_gate(source: Source, digests: Collection[int]) -> dict[int, float]:
    """The gate's holds are part of a work's timeline, so an event from before one is late too."""
    holds = HoldRecord.objects.filter(work__source=source, work__digest__in=list(digests))
    return dict(holds.values_list("work__digest").annotate(last=Max(Coalesce("ended_at", "since"))))


def nodes_of(by_work: ByWork) -> set[str]:
    return {event.node for events in by_work.values() for event in events if isinstance(event, AllocationEvent)}
