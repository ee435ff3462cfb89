"""One work's waits, as its queue, allocations and holds change. Nothing here touches the database."""

from collections.abc import Iterable

from dashboard import facts
from dashboard.explain.reasons import usual
from dashboard.facts import Explanation, Reason, Verdict
from dashboard.ledger.bulk import Table, encoded, storable
from dashboard.ledger.models import AllocationRecord, HoldRecord, Phase, WaitRecord, WorkRecord

Slot = tuple[bool, int | None, str]  # derived, node, reason: a work has one open wait for each.
RANKS = {verdict: rank for rank, verdict in enumerate(Verdict)}
AT_THE_GATE = usual(Reason.LIMIT, "held at whywait's gate")


def slot_of(wait: WaitRecord) -> Slot:
    return wait.derived, wait.node_id, wait.reason


class Timeline:
    def __init__(self, work: WorkRecord, waits: Table[WaitRecord], pools: dict[int, str]) -> None:
        self.work = work
        self.waits = waits
        self.pools = pools
        self.open: dict[Slot, WaitRecord] = {}
        self.members: dict[Slot, dict[str, AllocationRecord | HoldRecord]] = {}
        self.unloaded: dict[Slot, int] = {}  # Members that the batch does not touch, and so has not read.
        self.holds: dict[str, HoldRecord] = {}
        self.spare: dict[tuple[Slot, float], list[WaitRecord]] = {}

    def forget(self, waits: Iterable[WaitRecord]) -> None:
        """Starts again from nothing. A wait that comes out the same as before keeps its id."""
        for wait in waits:
            self.spare.setdefault((slot_of(wait), wait.since), []).append(wait)
        self.open, self.members, self.unloaded, self.holds = {}, {}, {}, {}
        self.work.waiting_since = self.work.waited_until = None

    def set_queue(self, waits: dict[Slot, facts.Wait], time: float) -> None:
        for slot in [slot for slot in self.open if not slot[0] and slot not in waits]:
            self.end(slot, time)
        for slot, stated in waits.items():
            wait = self.open.get(slot) or self.begin(slot, time, stated.since, stated.at_least)
            self.describe(wait, stated.explanation, stated.count, time)
            wait.pool = stated.pool
            wait.diagnosis_key = stated.diagnosis
            wait.last_attempt_at = stated.last_attempt_at
            wait.holders_json = encoded(stated.holders)

    def slot_for(self, allocation: AllocationRecord) -> Slot | None:
        """A starting allocation that the gate holds is counted through its hold."""
        if not allocation.reason or (allocation.reason == Reason.STARTING and allocation.key in self.holds):
            return None
        return True, allocation.node_id, allocation.reason

    def phase_of(self, allocation: AllocationRecord) -> Phase:
        if allocation.ended_at is not None:
            return Phase.ENDED
        if not allocation.reason:
            return Phase.RUNNING
        return (
            Phase.STARTING if allocation.reason == Reason.STARTING and allocation.key not in self.holds else Phase.HELD
        )

    def enrol(self, slot: Slot | None, key: str, member: AllocationRecord | HoldRecord) -> None:
        if slot:
            self.members.setdefault(slot, {})[key] = member

    def count_unloaded(self) -> None:
        self.unloaded = {slot: w.count - len(self.members.get(slot, ())) for slot, w in self.open.items() if w.derived}

    def size(self, slot: Slot) -> int:
        return len(self.members[slot]) + self.unloaded.get(slot, 0)

    def move(
        self,
        key: str,
        member: AllocationRecord | HoldRecord,
        old: Slot | None,
        new: Slot | None,
        time: float,
        words: Explanation | None,
    ) -> None:
        """Takes a member from one derived wait to another. A wait speaks with the words of its first member."""
        if old and old != new:
            first = next(iter(self.members[old]))
            del self.members[old][key]
            if not self.size(old):
                self.end(old, time)
            elif first == key and self.members[old]:
                self.restate(old, time, None)
            else:
                self.recount(self.open[old], self.size(old), time)
        if new:
            self.enrol(new, key, member)
            if next(iter(self.members[new])) == key:
                self.restate(new, time, words)
            else:
                self.recount(self.open[new], self.size(new), time)

    def restate(self, slot: Slot, time: float, words: Explanation | None) -> None:
        first = next(iter(self.members[slot].values()))
        wait = self.open.get(slot) or self.begin(slot, time)
        if isinstance(first, HoldRecord):
            wait.pool = self.pools.get(slot[1] or 0) or (wait.pool if wait.count else first.pool)
        else:
            wait.pool, words = self.pools.get(slot[1] or 0, ""), words or first.waiting
        self.describe(wait, words or AT_THE_GATE, self.size(slot), time)

    def begin(self, slot: Slot, time: float, since: float | None = None, at_least: bool = False) -> WaitRecord:
        work, until = self.work, self.work.waited_until
        since = time if since is None else min(time, max(since, until or since))
        unbroken = bool(self.open) or (until is not None and since <= until)
        if work.waiting_since is None or not unbroken or since < work.waiting_since:
            work.waiting_since, work.at_least = since, at_least
        if reusable := self.spare.get((slot, since)):
            wait = reusable.pop(0)
            wait.ended_at = None
        else:
            derived, node, reason = slot
            wait = WaitRecord(source_id=work.source_id, work_id=work.pk, derived=derived, node_id=node, reason=reason)
            self.waits.add(wait)
        wait.since = wait.counted_at = since
        wait.waiting_since, wait.at_least = work.waiting_since, work.at_least
        wait.count, wait.lost = 0, 0.0
        self.open[slot] = wait
        return wait

    def end(self, slot: Slot, time: float) -> None:
        wait = self.open.pop(slot)
        self.accrue(wait, time)
        wait.ended_at = wait.counted_at
        self.work.waited_until = max(wait.ended_at, self.work.waited_until or 0)

    def describe(self, wait: WaitRecord, words: Explanation, count: int, time: float) -> None:
        wait.verdict, wait.rank = words.verdict.value, RANKS[words.verdict]
        wait.summary, wait.advice = storable(words.summary), storable(words.advice)
        wait.evidence_json = encoded(words.evidence)
        self.recount(wait, count, time)

    def recount(self, wait: WaitRecord, count: int, time: float) -> None:
        if wait.count and wait.count != count:
            self.accrue(wait, time)
        wait.count = count

    def accrue(self, wait: WaitRecord, time: float) -> None:
        if time > wait.counted_at:
            wait.lost += wait.count * (time - wait.counted_at)
            wait.counted_at = time
