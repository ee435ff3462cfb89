"""Tracks a work's unplaced copies through time. Events that share an instant are applied together."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from dashboard import facts
from dashboard.explain.reasons import usual
from dashboard.facts import Evidence, WorkKey
from dashboard.sources.pushed.events import DetailedWaiting, QueueEvent, Waiting, WorkDetails, WorkEnded
from dashboard.wording import clipped, counted

Step = facts.Queue | facts.Allocation


def changes_waits(step: facts.Allocation, previous: facts.Allocation | None) -> bool:
    """Returns whether a step changes any wait. The end of a running allocation does not, so it may arrive late."""
    return previous is None or previous.waiting is not None or step.waiting is not None


class QueueState(Struct, omit_defaults=True):
    """The state holds all that is needed to go on from `until` without reading the earlier events again."""

    until: float = 0
    count: int = 0
    # Each pair says when copies became wanted and how many of them are left. The oldest comes first.
    wanted: list[tuple[float, int]] = []
    stated: Waiting | None = None
    ended_at: float | None = None
    last_end: float = 0  # This is the time of the latest `work.ended`, even if the work has gone on since.
    only_placed: int = 0  # This counts the allocations with neither a start nor an end.
    details: WorkDetails | None = None

    def advance(self, work: WorkKey, events: Iterable[QueueEvent], steps: Iterable[facts.Allocation]) -> list[Step]:
        instants: dict[float, tuple[list[QueueEvent], list[facts.Allocation]]] = defaultdict(lambda: ([], []))
        for event in events:
            instants[event.time][0].append(event)
        for step in sorted(steps, key=lambda step: step.key):
            instants[step.time][1].append(step)
        return [fact for time in sorted(instants) for fact in self.apply_instant(work, time, *instants[time])]

    def apply_instant(
        self, work: WorkKey, time: float, events: Sequence[QueueEvent], steps: Sequence[facts.Allocation]
    ) -> list[Step]:
        before = self.count, self.stated
        placements = sum(step.placed_at == time for step in steps)
        for details in sorted((event.details for event in events if isinstance(event, DetailedWaiting)), key=repr):
            self.details = self.details.updated(details) if self.details else details
        if statements := [event for event in events if isinstance(event, Waiting)]:
            least = min((e.count, e.reason, e.pool, e.detail) for e in statements)
            self.apply_waiting(Waiting(work, time, *least), placements)
        if placements or (statements and self.count):
            self.ended_at = None
        result: list[Step] = [self.place(step) if step.placed_at == time else step for step in steps]
        if any(isinstance(event, WorkEnded) for event in events):
            self.count, self.wanted, self.ended_at, self.last_end = 0, [], self.ended_at or time, time
        if not self.count:
            self.stated = None
        if (self.count, self.stated) != before:
            result.append(facts.Queue(work, time, self.waits()))
        return result

    def apply_waiting(self, stated: Waiting, placements: int) -> None:
        # A count that falls at the very instant of some placements already allows for them.
        count = stated.count + min(max(self.count - stated.count, 0), placements)
        if count > self.count:
            self.wanted.append((stated.time, count - self.count))
        surplus = self.count - count
        while surplus > 0:
            since, copies = self.wanted.pop()
            if copies > surplus:
                self.wanted.append((since, copies - surplus))
            surplus -= copies
        self.count = count
        self.stated = replace(stated, pool=self.stated.pool) if self.stated and not stated.pool else stated

    def place(self, step: facts.Allocation) -> facts.Allocation:
        """Takes a copy off the queue, and gives its allocation the size and priority that the work has now."""
        claim = facts.Claim(self.details.room, priority=self.details.priority) if self.details else step.claim
        return replace(step, wanted_at=self.pop_oldest(), claim=claim)

    def pop_oldest(self) -> float | None:
        """Removes the oldest copy from the queue, and returns when it became wanted."""
        if not self.count:
            return None
        since, copies = self.wanted[0]
        self.wanted[:1] = [(since, copies - 1)] if copies > 1 else []
        self.count -= 1
        return since

    def waits(self) -> tuple[facts.Wait, ...]:
        if (stated := self.stated) is None:
            return ()
        report = f"{counted(stated.count, 'copy', 'copies')} waiting: {stated.detail or stated.reason}"
        explanation = usual(stated.reason, clipped(" ".join(stated.detail.split()), 300))
        explanation = replace(explanation, evidence=(Evidence("scheduler", report, stated.time),))
        return (facts.Wait(explanation, self.count, stated.pool, last_attempt_at=stated.time),)
