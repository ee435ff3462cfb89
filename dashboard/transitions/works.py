"""Stores the pushed events of works, and derives their facts. The caller holds the source's lock."""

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
RECENT = 86_400  # Events older than this cause a replay, because retention needs the whole history to judge them.
ByWork = dict[int, list[WorkEvent]]


def record_events(
    source: Source, sent: Mapping[WorkKey, Sequence[WorkEvent]], logs: Mapping[str, str], must_replay: set[WorkKey]
) -> list[Fact]:
    """Stores the events and returns the facts that follow from them.

    An event later than all that is known of its work costs the same however long the history is. Any other event makes
    the work's history be replayed from its beginning, as does naming the work in `must_replay`.
    """
    keys = {digest_of(work): work for work in sent}
    past, fresh = store_new(source, {digest: sent[work] for digest, work in keys.items()})
    table = bulk.Table(Bookmark, fixed=("source_id", "work"))
    bookmarks = {
        bookmark.work: bookmark for bookmark in table.track(Bookmark.objects.filter(source=source, work__in=keys))
    }
    # This includes the nodes of contradicted events, so that the order of arrival does not matter.
    ensure_nodes(source, nodes_of(fresh))
    outages = nodes.outages(source, nodes_of(past) | nodes_of(fresh))
    gated, recently = last_at_gate(source, fresh), time.time() - RECENT
    derived: list[Fact] = []
    to_replay = {digest for digest, work in keys.items() if work in must_replay}
    queues = {
        digest: QUEUE.decode(bookmarks[digest].queue_json) if digest in bookmarks else QueueState()
        for digest in {*fresh, *to_replay}
    }
    for digest in [digest for digest in fresh if digest not in to_replay]:
        queue = queues[digest]
        after = max(queue.until, gated.get(digest, 0), recently)
        work_facts = works.advance(keys[digest], queue, past[digest], fresh[digest], outages, after)
        if work_facts is None:
            to_replay.add(digest)
        derived += work_facts or ()
    histories = load_histories(source, to_replay)
    outages = nodes.outages(source, nodes_of(histories))
    for digest, events in histories.items():
        queues[digest], work_facts = works.replay(keys[digest], events, outages, queues[digest].ended_at)
        derived += work_facts
    for digest, queue in queues.items():
        bookmark = bookmarks.get(digest) or table.add(Bookmark(source_id=source.pk, work=digest))
        bookmark.until, bookmark.queue_json = queue.until, bulk.encoded(queue)
    table.save()
    for digest, events in fresh.items():
        derived += [
            fact for history in works.histories_of([*past[digest], *events]).values() for fact in history.failure(logs)
        ]
    return derived


def late_until(source: Source, work: WorkKey) -> float:
    """Returns the time up to which a new event has the work's history replayed."""
    digest = digest_of(work)
    applied = Bookmark.objects.filter(source=source, work=digest).values_list("until", flat=True)
    return max([time.time() - RECENT, *applied, *last_at_gate(source, [digest]).values()])


def store_new(source: Source, sent: Mapping[int, Sequence[WorkEvent]]) -> tuple[ByWork, ByWork]:
    """Stores the events that are not repeats. Returns the earlier events of their allocations, and the new events."""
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


def load_histories(source: Source, digests: set[int]) -> ByWork:
    found: ByWork = defaultdict(list)
    for work, event_json in Transition.objects.filter(source=source, work__in=digests).values_list(
        "work", "event_json"
    ):
        found[work].append(EVENT.decode(event_json))
    return found


def last_at_gate(source: Source, digests: Collection[int]) -> dict[int, float]:
    """Returns when each work's holds last changed.

    The gate's holds are part of a work's timeline, so an event from before one is late too.
    """
    holds = HoldRecord.objects.filter(work__source=source, work__digest__in=list(digests))
    return dict(holds.values_list("work__digest").annotate(last=Max(Coalesce("ended_at", "since"))))


def nodes_of(by_work: ByWork) -> set[str]:
    return {event.node for events in by_work.values() for event in events if isinstance(event, AllocationEvent)}
