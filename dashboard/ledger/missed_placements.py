"""Dates the changes to waits that happened while whywait was not following a source, from the placements' own times.

A new connection reports only how things stand now, so a wait would otherwise seem to have lasted until then.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import replace

from dashboard import facts
from dashboard.facts import Fact, Reason, Verdict, WorkKey
from dashboard.ledger.bulk import batches
from dashboard.ledger.models import AllocationRecord, WaitRecord

MAX_STEPS = 20  # A work's queue shrinks in at most this many steps, because each step restates all of its waits.


def missed_queues(source_id: int, incoming: Sequence[Fact], census: facts.Census) -> list[facts.Queue]:
    """Returns the queues to store before `incoming`, which is a source's present state up to its census."""
    placements: dict[WorkKey, dict[str, facts.Allocation]] = defaultdict(dict)
    queues: dict[WorkKey, list[facts.Queue]] = defaultdict(list)
    for fact in incoming:
        if isinstance(fact, facts.Allocation):
            placements[fact.work][fact.key] = fact
        elif isinstance(fact, facts.Queue):
            queues[fact.work].append(fact)
    # A work with several queues is being followed live, and one that is only in the census has not changed.
    works = {work for work in placements if len(queues[work]) == (1 if work in census.queues else 0)}
    waits = open_waits(source_id, works)
    known: set[str] = set()
    for keys in batches([key for work in waits for key in placements[work]]):
        known.update(AllocationRecord.objects.filter(source=source_id, key__in=keys).values_list("key", flat=True))
    missed: list[facts.Queue] = []
    for work, rows in waits.items():
        present = queues[work][0] if queues[work] else facts.Queue(work, census.time)
        since = max(row.counted_at for row in rows)
        new = [new for key, new in placements[work].items() if key not in known and since <= new.placed_at]
        missed += shrinking_queues(rows, sorted(new, key=lambda placement: placement.placed_at), present)
    return missed


def open_waits(source_id: int, works: set[WorkKey]) -> dict[WorkKey, list[WaitRecord]]:
    waits: dict[WorkKey, list[WaitRecord]] = defaultdict(list)
    queued = WaitRecord.objects.filter(source=source_id, ended_at=None, derived=False)
    listed = queued.values_list("id", "work__namespace", "work__job", "work__name") if works else ()
    for ids in batches([pk for pk, *key in listed if WorkKey(*key) in works]):
        for row in WaitRecord.objects.filter(pk__in=ids).select_related("work", "node").order_by("id"):
            waits[row.work.key].append(row)
    return waits


def shrinking_queues(
    rows: list[WaitRecord], placements: list[facts.Allocation], present: facts.Queue
) -> Iterator[facts.Queue]:
    """Takes a copy from a wait for each placement, but never leaves fewer copies than wait at present."""
    # A rollout holds its copies behind those that wait for another reason.
    waits = sorted(map(wait_of, rows), key=lambda wait: wait.explanation.reason is Reason.ROLLOUT)
    floors = {(wait.node, wait.explanation.reason): wait.count for wait in present.waits}
    spare: dict[str, list[int]] = defaultdict(list)  # Each node maps to the positions of its waits that may shrink.
    for position, wait in enumerate(waits):
        if wait.count > floors.get((wait.node, wait.explanation.reason), 0):
            spare[wait.node].append(position)
    placed = [placement for placement in placements if placement.placed_at <= present.time]
    surplus, counts = sum(wait.count for wait in waits) - sum(floors.values()), [wait.count for wait in waits]
    taken: list[tuple[float, int]] = []
    for placement in placed:
        if len(taken) < surplus and (positions := spare[placement.node] or spare[""]):
            wait = waits[position := positions[0]]
            taken.append((placement.placed_at, position))
            counts[position] -= 1
            if counts[position] == floors.get((wait.node, wait.explanation.reason), 0):
                del positions[0]
    for step in batches(taken, len(taken) // MAX_STEPS + 1):
        for _, position in step:
            waits[position] = replace(waits[position], count=waits[position].count - 1)
        yield facts.Queue(present.work, step[-1][0], tuple(wait for wait in waits if wait.count))


def wait_of(row: WaitRecord) -> facts.Wait:
    evidence = msgspec.json.decode(row.evidence_json, type=tuple[facts.Evidence, ...])
    verdict = Verdict(row.own_verdict or row.verdict)
    return facts.Wait(
        facts.Explanation(Reason(row.reason), verdict, row.summary, row.advice, evidence, row.others, row.due_at),
        row.count,
        row.pool,
        row.node.key if row.node else "",
        row.diagnosis_key,
        last_attempt_at=row.last_attempt_at,
        holders=msgspec.json.decode(row.holders_json, type=tuple[WorkKey, ...]),
    )
