"""Works out a node's status and outages from its sightings, which may come in any order."""

from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise
from math import inf
from operator import itemgetter
from typing import NamedTuple, TypeVar

from msgspec import UNSET, Struct

from dashboard import facts
from dashboard.sources.pushed.events import NodeSeen
from dashboard.sources.pushed.wire import STATES

DOWN = "down"
RECENT_REPORTS, MOST_REPORTS = 8, 40
V = TypeVar("V", str, int)
Cap = tuple[float, int | None]


class Outage(NamedTuple):
    since: float
    until: float  # This is infinite while the outage lasts.


class NodeStatus(Struct):
    """The status holds each field's latest value, with its time. At a tie the more cautious value wins."""

    seen_at: float = 0
    pool: tuple[float, str] = (0, "")
    state: tuple[float, str] = (0, facts.READY)
    max_starting: Cap = (0, None)
    max_active: Cap = (0, None)
    cpu: tuple[float, int] = (0, 0)
    memory: tuple[float, int] = (0, 0)
    first_seen_at: float | None = None
    pools: list[tuple[float, str]] = []  # These three hold earlier reports too, in order of time.
    cpus: list[tuple[float, int]] = []
    memories: list[tuple[float, int]] = []

    def update(self, seen: NodeSeen) -> None:
        if self.first_seen_at is not None or not self.seen_at:
            self.first_seen_at = min(seen.time, self.first_seen_at or inf)
        if seen.pool is not UNSET:
            self.pools = with_report(self.pools, self.pool, (seen.time, seen.pool))
        if seen.cpu is not None:
            self.cpus = with_report(self.cpus, self.cpu, (seen.time, seen.cpu))
        if seen.memory is not None:
            self.memories = with_report(self.memories, self.memory, (seen.time, seen.memory))
        self.seen_at = max(self.seen_at, seen.time)
        if seen.pool is not UNSET:
            self.pool = max(self.pool, (seen.time, seen.pool))
        if seen.state is not UNSET:
            self.state = max(
                self.state, (seen.time, seen.state), key=lambda report: (report[0], STATES.index(report[1]))
            )
        if seen.max_starting is not UNSET:
            self.max_starting = max(self.max_starting, (seen.time, seen.max_starting), key=later_then_lower)
        if seen.max_active is not UNSET:
            self.max_active = max(self.max_active, (seen.time, seen.max_active), key=later_then_lower)
        if seen.cpu is not None:
            self.cpu = max(self.cpu, (seen.time, seen.cpu), key=later_then_lower)
        if seen.memory is not None:
            self.memory = max(self.memory, (seen.time, seen.memory), key=later_then_lower)

    def fact(self, node: str) -> facts.Node:
        stated_at, state = self.state
        return facts.Node(
            node,
            node,
            self.seen_at,
            self.pool[1],
            facts.READY if state == DOWN and self.seen_at > stated_at else state,
            facts.Shape(room=facts.Room(self.cpu[1], self.memory[1])),
            max_starting=self.max_starting[1],
            max_active=self.max_active[1],
            history=facts.NodeHistory(self.first_seen_at, tuple(self.earlier_setups())),
        )

    def earlier_setups(self) -> Iterator[facts.NodeSetup]:
        lists = self.pools, self.cpus, self.memories
        for time in sorted({new[0] for reports in lists for old, new in pairwise(reports) if old[1] != new[1]}):
            sizes = value_before(self.cpus, time, self.cpu[1]), value_before(self.memories, time, self.memory[1])
            yield facts.NodeSetup(time, value_before(self.pools, time, self.pool[1]), *sizes)


def with_report(reports: list[tuple[float, V]], latest: tuple[float, V], new: tuple[float, V]) -> list[tuple[float, V]]:
    """Adds a report. Of the older ones, only those next to a change of value are kept."""
    ordered: list[tuple[float, V]] = sorted({new, latest if latest[0] else new}.union(reports))
    if len(ordered) > RECENT_REPORTS + 2:
        older = ordered[:-RECENT_REPORTS]
        runs = (list(run) for _, run in groupby(older, key=itemgetter(1)))
        ordered[: len(older)] = sorted({report for run in runs for report in (run[0], run[-1])})
    return ordered[-MOST_REPORTS:]


def value_before(reports: list[tuple[float, V]], time: float, present: V) -> V:
    """The first report also holds for the time before it."""
    return next((value for at, value in reversed(reports) if at < time), reports[0][1] if reports else present)


def later_then_lower(cap: Cap) -> tuple[float, float]:
    return cap[0], -inf if cap[1] is None else -cap[1]


def outages(downs: Iterable[tuple[float, float | None]]) -> list[Outage]:
    """Merges `down` reports into outages. Each comes with the time when the node was next seen up, if it was."""
    began: dict[float, float] = {}
    for since, until in sorted(downs, key=lambda down: down[0]):
        began.setdefault(until or inf, since)
    return [Outage(since, until) for until, since in began.items()]
