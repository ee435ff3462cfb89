"""Derives a work's facts from its events, either by replaying all of them or by applying only the newest."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from dashboard import facts
from dashboard.facts import Fact, WorkKey
from dashboard.sources.pushed.allocations import AllocationHistory
from dashboard.sources.pushed.events import AllocationEvent, QueueEvent, WorkDetails, WorkEnded, WorkEvent
from dashboard.sources.pushed.nodes import Outage
from dashboard.sources.pushed.queue import QueueState, changes_waits

Outages = Mapping[str, Sequence[Outage]]


def histories_of(events: Sequence[WorkEvent]) -> dict[str, AllocationHistory]:
    groups: dict[str, list[AllocationEvent]] = defaultdict(list)
    for event in events:
        if isinstance(event, AllocationEvent):
            groups[event.allocation].append(event)
    return {key: AllocationHistory(group) for key, group in groups.items()}


def only_placed(histories: Mapping[str, AllocationHistory]) -> int:
    return sum(allocation.only_placed for allocation in histories.values())


def replay(
    work: WorkKey, events: Sequence[WorkEvent], outages: Outages, stored_end: float | None
) -> tuple[QueueState, list[Fact]]:
    """Derives the work's whole history. `stored_end` is when the ledger now believes that the work ended."""
    histories, of_queue = histories_of(events), [event for event in events if isinstance(event, QueueEvent)]
    queue = QueueState(only_placed=only_placed(histories))
    work_ends = sorted(event.time for event in of_queue if isinstance(event, WorkEnded))
    for allocation in histories.values():
        allocation.abandon(work_ends)
    steps, times = changes({}, histories, outages)
    history = facts.History(work, tuple(queue.advance(work, of_queue, steps)))
    queue.until = max([*times, *(event.time for event in of_queue)])
    return queue, [history, *work_facts(work, queue, stored_end, None)]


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
    before, histories = histories_of(past), histories_of([*past, *fresh])
    steps, times = changes(before, histories, outages)
    of_queue = [event for event in fresh if isinstance(event, QueueEvent)]
    times += [event.time for event in of_queue]
    if any(time <= after for time in times):
        return None
    queue.only_placed += only_placed(histories) - only_placed(before)
    # Only the whole history shows which allocations the end of a work has abandoned.
    abandons = queue.only_placed and any(isinstance(event, WorkEnded) for event in of_queue)
    if abandons or any(
        allocation.only_placed and allocation.known[0].time <= queue.last_end for allocation in before.values()
    ):
        return None
    stored_end, stored_details = queue.ended_at, queue.details
    derived: list[Fact] = [*queue.advance(work, of_queue, steps)]
    queue.until = max([queue.until, *times])
    return derived + work_facts(work, queue, stored_end, stored_details) or [facts.Work(work, queue.until)]


def changes(
    before: Mapping[str, AllocationHistory], after: Mapping[str, AllocationHistory], outages: Outages
) -> tuple[list[facts.Allocation], list[float]]:
    """Returns the steps to add and the times at which waits change. A time of 0 means that a stored step was wrong."""
    added, times = [], []
    for key, allocation in after.items():
        stored, steps = before[key].steps(outages) if key in before else [], allocation.steps(outages)
        failed = before[key].failure({}) if key in before else []
        if steps[: len(stored)] != stored or (failed and failed != allocation.failure({})):
            times.append(0.0)
        for index in range(len(stored), len(steps)):
            added.append(steps[index])
            if changes_waits(steps[index], steps[index - 1] if index else None):
                times.append(steps[index].time)
    return added, times


def work_facts(
    work: WorkKey, queue: QueueState, stored_end: float | None, stored_details: WorkDetails | None
) -> list[Fact]:
    # The ledger keeps the first end that it is given, so the work is opened before it is ended again.
    opened: list[Fact] = [] if stored_end in (None, queue.ended_at) else [facts.Work(work, queue.until)]
    if (details := queue.details) and details != stored_details:
        opened = [facts.Work(work, queue.until, priority=details.priority, room=details.room, url=details.url)]
    return [*opened, facts.Work(work, queue.ended_at, ended=True)] if queue.ended_at else opened
