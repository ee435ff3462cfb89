"""Works out the history of one allocation from its events, which may come in any order."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from math import inf
from operator import attrgetter
from typing import TypeVar

from dashboard import facts
from dashboard.explain.reasons import usual
from dashboard.facts import Outcome, Reason, TaskEvent, WorkKey
from dashboard.sources.pushed.events import AllocationEvent, Ended, Placed, Started
from dashboard.sources.pushed.nodes import Outage
from dashboard.wording import clipped

E = TypeVar("E", Placed, Started)
SINCE, UNTIL = attrgetter("since"), attrgetter("until")
ENDINGS = (Outcome.FAILED, Outcome.CANCELLED, Outcome.SUCCEEDED, Outcome.GONE)


def earliest(events: Iterable[AllocationEvent], kind: type[E]) -> E | None:
    return min((e for e in events if isinstance(e, kind)), key=lambda event: (event.time, event.node), default=None)


def precedence(end: Ended) -> tuple[object, ...]:
    """Returns a sort key that puts first the end to believe, when an allocation has several.

    A failure comes first, since a kept failure is never taken back. The earliest and most detailed end comes next. An
    end that whywait only presumed comes after any that was sent.
    """
    details = not end.message, end.message, end.exit_code is None, end.exit_code or 0, end.node, end.log
    return end.outcome != Outcome.FAILED, end.outcome == Outcome.GONE, end.time, ENDINGS.index(end.outcome), details


def presumed_end(work: WorkKey, time: float, allocation: str, node: str) -> Ended:
    return Ended(work, time, allocation, node, Outcome.GONE, None, "", "")


class AllocationHistory:
    def __init__(self, events: Sequence[AllocationEvent]) -> None:
        self.work, self.key = events[0].work, events[0].allocation
        self.placed, self.started = earliest(events, Placed), earliest(events, Started)
        self.ends = sorted((event for event in events if isinstance(event, Ended)), key=precedence)
        self.ended = self.ends[0] if self.ends else None
        self.known = [event for event in (self.placed, self.started, self.ended) if event]
        self.node = (self.started or self.known[0]).node
        self.only_placed = not (self.started or self.ended)

    def abandon(self, work_ends: Sequence[float]) -> None:
        """Ends an allocation that was placed and had not started when its work ended. `work_ends` is sorted."""
        if self.only_placed and (index := bisect_left(work_ends, self.known[0].time)) < len(work_ends):
            self.ended = presumed_end(self.work, work_ends[index], self.key, self.node)

    def steps(self, outages: Mapping[str, Sequence[Outage]]) -> list[facts.Allocation]:
        """Returns the allocation as it was at each instant at which it changed, beginning with its placement."""
        # The server's and the client's clocks differ, but nothing starts before it is placed or ends before it starts.
        placed = self.known[0].time
        started = max(self.started.time, placed) if self.started else inf
        ended = max(self.ended.time, started if self.started else placed) if self.ended else inf
        down = outages.get(self.node, ())
        down = down[bisect_right(down, placed, key=UNTIL) : bisect_left(down, ended, key=SINCE)]
        edges = {edge for outage in down for edge in outage if placed < edge < ended}
        steps: list[facts.Allocation] = []
        for time in sorted({placed, started, ended, *edges} - {inf}):
            began = bisect_right(down, time, key=SINCE)
            since, until = down[began - 1] if began else (0, 0)
            # A start during an outage shows that this allocation, at least, can be reached.
            unreachable = time < until and not since < started <= time
            waiting = None if time >= ended else self.waiting_reason(unreachable=unreachable, running=time >= started)
            if time in (placed, started, ended) or waiting != steps[-1].waiting:
                step = facts.Allocation(
                    *(self.work, self.key, self.node, time, placed, waiting),
                    started_at=started if time >= started else None,
                    ended_at=ended if time >= ended else None,
                    outcome=self.ended.outcome if self.ended and time >= ended else None,
                )
                steps.append(step)
        return steps

    def waiting_reason(self, *, unreachable: bool, running: bool) -> facts.Explanation | None:
        if unreachable:
            return usual(Reason.NODE_UNREACHABLE, f"{self.node} was reported down")
        return None if running else usual(Reason.STARTING, f"placed on {self.node}, which has not reported a start")

    def failure(self, logs: Mapping[str, str]) -> list[facts.Failure | facts.LogTail]:
        """Returns the allocation's failure if it failed, with its log if that is among `logs`."""
        end = self.ended
        if end is None or end.outcome != Outcome.FAILED:
            return []
        exited = "Failed, and no cause was reported" if end.exit_code is None else f"Exited with code {end.exit_code}"
        events = [
            TaskEvent(event.time, "", kind, f"{kind} on {event.node}")
            for event, kind in ((self.placed, "Placed"), (self.started, "Started"))
            if event
        ]
        events.append(TaskEvent(end.time, "", "Failed", end.message or exited))
        cause = clipped(end.message, 300) or exited
        failure = facts.Failure(
            self.work, self.key, end.time, cause, self.node, exit_code=end.exit_code, events=tuple(events)
        )
        log = next((logs.get(other.log) for other in self.ends if other.log), None)
        return [failure, facts.LogTail(self.key, "", "output", log)] if log else [failure]
