"""Keeps one work's waits up to date as its queue, allocations and holds change. Nothing here touches the database."""

from collections.abc import Iterable

from msgspec.structs import replace

from dashboard import facts
from dashboard.explain.reasons import usual
from dashboard.facts import Explanation, Reason, Verdict
from dashboard.ledger import counts
from dashboard.ledger.bulk import Table, encoded, storable
from dashboard.ledger.models import AllocationRecord, HoldRecord, Phase, WaitRecord, WorkRecord

# A work has at most one open wait for each key, which is (derived, node id, reason).
WaitKey = tuple[bool, int | None, str]
RANKS = {verdict: rank for rank, verdict in enumerate(Verdict)}
OVERDUE = "It has not moved for far longer than such waits usually take. Check the scheduler that reported it."
AT_THE_GATE = usual(Reason.LIMIT, "held at whywait's gate")


def wait_key_of(wait: WaitRecord) -> WaitKey:
    return wait.derived, wait.node_id, wait.reason


class Timeline:
    """A wait is either reported with the work's queue or derived.

    A derived wait counts its members, which are the allocations or holds that wait on one node for one reason.
    """

    def __init__(self, work: WorkRecord, waits: Table[WaitRecord], pools: dict[int, str]) -> None:
        self.work = work
        self.waits = waits
        self.pools = pools
        self.open: dict[WaitKey, WaitRecord] = {}
        self.members: dict[WaitKey, dict[str, AllocationRecord | HoldRecord]] = {}
        # This counts the members that the batch does not touch, and so has not loaded.
        self.unloaded: dict[WaitKey, int] = {}
        self.holds: dict[str, HoldRecord] = {}
        self.reusable_waits: dict[tuple[WaitKey, float], list[WaitRecord]] = {}

    def reset(self, waits: Iterable[WaitRecord]) -> None:
        """Clears the timeline for a replay. A wait that comes out the same as before keeps its id."""
        for wait in waits:
            self.reusable_waits.setdefault((wait_key_of(wait), wait.since), []).append(wait)
        self.open, self.members, self.unloaded, self.holds = {}, {}, {}, {}
        self.work.waiting_since = self.work.waited_until = None

    def set_queue(self, waits: dict[WaitKey, facts.Wait], time: float) -> None:
        for wait_key in [wait_key for wait_key in self.open if not wait_key[0] and wait_key not in waits]:
            self.end(wait_key, time)
        for wait_key, reported in waits.items():
            wait = self.open.get(wait_key) or self.begin(wait_key, time, reported.since, reported.at_least)
            self.describe(wait, reported.explanation, reported.count, time)
            wait.pool = reported.pool
            wait.diagnosis_key = reported.diagnosis
            wait.last_attempt_at = reported.last_attempt_at
            wait.holders_json = encoded(reported.holders)

    def wait_key_for(self, allocation: AllocationRecord) -> WaitKey | None:
        """Returns the key of the allocation's wait, if any.

        A starting allocation that the gate holds is counted through its hold.
        """
        if not allocation.reason or (allocation.reason == Reason.STARTING and allocation.key in self.holds):
            return None
        return True, allocation.node_id, allocation.reason

    def phase_of(self, allocation: AllocationRecord) -> Phase:
        if allocation.ended_at is not None:
            return Phase.ENDED
        if allocation.reason in ("", Reason.UNHEALTHY):
            return Phase.RUNNING
        return (
            Phase.STARTING if allocation.reason == Reason.STARTING and allocation.key not in self.holds else Phase.HELD
        )

    def add_member(self, wait_key: WaitKey | None, key: str, member: AllocationRecord | HoldRecord) -> None:
        if wait_key:
            self.members.setdefault(wait_key, {})[key] = member

    def count_unloaded(self) -> None:
        self.unloaded = {
            wait_key: w.count - len(self.members.get(wait_key, ())) for wait_key, w in self.open.items() if w.derived
        }

    def size(self, wait_key: WaitKey) -> int:
        return len(self.members[wait_key]) + self.unloaded.get(wait_key, 0)

    def move(
        self,
        key: str,
        member: AllocationRecord | HoldRecord,
        old: WaitKey | None,
        new: WaitKey | None,
        time: float,
        explanation: Explanation | None,
    ) -> None:
        """Moves a member from one derived wait to another. A wait has the explanation of its first member."""
        if old and old != new:
            first = next(iter(self.members[old]))
            del self.members[old][key]
            if not self.size(old):
                self.end(old, time)
            elif first == key and self.members[old]:
                self.refresh(old, time, None)
            else:
                self.recount(self.open[old], self.size(old), time)
        if new:
            self.add_member(new, key, member)
            if next(iter(self.members[new])) == key:
                self.refresh(new, time, explanation)
            else:
                self.recount(self.open[new], self.size(new), time)

    def refresh(self, wait_key: WaitKey, time: float, explanation: Explanation | None) -> None:
        first = next(iter(self.members[wait_key].values()))
        wait = self.open.get(wait_key) or self.begin(wait_key, time)
        if isinstance(first, HoldRecord):
            wait.pool = self.pools.get(wait_key[1] or 0) or (wait.pool if wait.count else first.pool)
        else:
            wait.pool, explanation = self.pools.get(wait_key[1] or 0, ""), explanation or first.waiting
        self.describe(wait, explanation or AT_THE_GATE, self.size(wait_key), time)

    def begin(self, wait_key: WaitKey, time: float, since: float | None = None, at_least: bool = False) -> WaitRecord:
        work, until = self.work, self.work.waited_until
        since = time if since is None else min(time, max(since, until or since))
        unbroken = bool(self.open) or (until is not None and since <= until)
        if work.waiting_since is None or not unbroken or since < work.waiting_since:
            work.waiting_since, work.at_least = since, at_least
        if reusable := self.reusable_waits.get((wait_key, since)):
            wait = reusable.pop(0)
            wait.ended_at = None
        else:
            derived, node, reason = wait_key
            wait = WaitRecord(source_id=work.source_id, work_id=work.pk, derived=derived, node_id=node, reason=reason)
            wait.namespace = work.namespace
            self.waits.add(wait)
        wait.since = wait.counted_at = since
        wait.waiting_since, wait.at_least = work.waiting_since, work.at_least
        wait.count, wait.lost, wait.counts_json = 0, 0.0, None
        self.open[wait_key] = wait
        return wait

    def end(self, wait_key: WaitKey, time: float) -> None:
        wait = self.open.pop(wait_key)
        self.accrue(wait, time, ending=True)
        wait.ended_at = wait.counted_at
        self.work.waited_until = max(wait.ended_at, self.work.waited_until or 0)

    def describe(self, wait: WaitRecord, explanation: Explanation, count: int, time: float) -> None:
        # A sender that only repeats itself does not make an overdue wait hopeful again.
        if wait.count and wait.advice == OVERDUE and explanation.verdict is Verdict.CLEARS and count >= wait.count:
            explanation = replace(explanation, verdict=Verdict.UNKNOWN, advice=OVERDUE)
        wait.verdict, wait.rank = explanation.verdict.value, RANKS[explanation.verdict]
        wait.own_verdict, wait.node_expected_by = "", None
        wait.summary, wait.advice = storable(explanation.summary), storable(explanation.advice)
        wait.evidence_json, wait.others_json = encoded(explanation.evidence), encoded(explanation.others)
        wait.due_at = explanation.due_at
        self.recount(wait, count, time)

    def recount(self, wait: WaitRecord, count: int, time: float) -> None:
        if wait.count and wait.count != count:
            self.accrue(wait, time)
        wait.count = count

    def accrue(self, wait: WaitRecord, time: float, *, ending: bool = False) -> None:
        """Adds the time that the wait's copies have lost since it was last counted."""
        if time > wait.counted_at:
            if not ending or wait.counted_at > wait.since:
                wait.counts_json = counts.with_step(wait, time)
            wait.lost += wait.count * (time - wait.counted_at)
            wait.counted_at = time
