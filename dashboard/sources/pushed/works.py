"""A work's facts from its events: all of them again, or only what follows from the newest."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from dashboard import facts
from dashboard.facts import Fact, WorkKey
from dashboard.sources.pushed.allocations import AllocationHistory
from dashboard.sources.pushed.events import AllocationEvent, QueueEvent, WorkEnded, WorkEvent
from dashboard.sources.pushed.nodes import Outage
from dashboard.sources.pushed.queue import QueueState, moves_waits

Outages = Mapping[str, Sequence[Outage]]


def histories_of(events: Sequence[WorkEvent]) -> dict[str, AllocationHistory]:
    groups: dict[str, list[AllocationEvent]] = defaultdict(list)
    for event in events:
        if isinstance(event, AllocationEvent):
            groups[event.allocation].append(event)
    return {key: AllocationHistory(group) for key, group in groups.items()}


def only_placed(lives: Mapping[str, AllocationHistory]) -> int:
    return sum(life.only_placed for life in lives.values())


def replay(
    work: WorkKey, events: Sequence[WorkEvent], outages: Outages, told_end: float | None
) -> tuple[QueueState, list[Fact]]:
    """`told_end` is when the ledger now believes that the work ended."""
    lives, of_queue = histories_of(events), [event for event in events if isinstance(event, QueueEvent)]
    queue = QueueState(only_placed=only_placed(lives))
    work_ends = sorted(event.time for event in of_queue if isinstance(event, WorkEnded))
    for life in lives.values():
        life.abandon(work_ends)
    steps, times = changes({}, lives, outages)
    history = facts.History(work, tuple(queue.advance(work, of_queue, steps)))
    queue.until = max([*times, *(event.time for event in of_queue)])
    return queue, [history, *ending(work, queue, told_end)]


def advance(
    work: WorkKey,
    queue: QueueState,
    past: Sequence[WorkEvent],
    fresh: Sequence[WorkEvent],
    outages: Outages,
    after: float,
) -> list[Fact] | None:
    """Advances the queue, or returns None if the fresh events change anything up to the time `after`.

    `past` holds the earlier events of the allocations that the fresh ones name.
    """
    before, lives = histories_of(past), histories_of([*past, *fresh])
    steps, times = changes(before, lives, outages)
    of_queue = [event for event in fresh if isinstance(event, QueueEvent)]
    times += [event.time for event in of_queue]
    if any(time <= after for time in times):
        return None
    queue.only_placed += only_placed(lives) - only_placed(before)
    # Only the whole history shows which allocations the end of a work has abandoned.
    abandons = queue.only_placed and any(isinstance(event, WorkEnded) for event in of_queue)
    if abandons or any(life.only_placed and life.known[0].time <= queue.last_end for life in before.values()):
        return None
    told_end = queue.ended_at
    told: list[Fact] = [*queue.advance(work, of_queue, steps)]
    queue.until = max([queue.until, *times])
    return told + ending(work, queue, told_end) or [facts.Work(work, queue.until)]


def changes(
    before: Mapping[str, AllocationHistory], after: Mapping[str, AllocationHistory], outages: Outages
) -> tuple[list[facts.Allocation], list[float]]:
    """The steps to add, and the times at which waits change. The time is 0 where what was told was wrong."""
    added, times = [], []
    for key, life in after.items():
        told, steps = before[key].steps(outages) if key in before else [], life.steps(outages)
        failed = before[key].failure({}) if key in before else []
        if steps[: len(told)] != told or (failed and failed != life.failure({})):
            times.append(0.0)
        for index in range(len(told), len(steps)):
            added.append(steps[index])
            if moves_waits(steps[index], steps[index - 1] if index else None):
                times.append(steps[index].time)
    return added, times


def ending(work: WorkKey, queue: QueueState, told_end: float | None) -> list[Fact]:
    # The ledger keeps the first end that it is told, so the work is opened before it is ended again.
    opened: list[Fact] = [] if told_end in (None, queue.ended_at) else [facts.Work(work, queue.until)]
    return [*opened, facts.Work(work, queue.ended_at, ended=True)] if queue.ended_at else opened
