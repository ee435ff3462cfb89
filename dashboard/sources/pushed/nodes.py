"""Works out a node's status and outages from its sightings, which may come in any order."""

from collections.abc import Iterable
from math import inf
from typing import NamedTuple

from msgspec import UNSET, Struct

from dashboard import facts
from dashboard.sources.pushed.events import Seen
from dashboard.sources.pushed.wire import STATES

DOWN = "down"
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

    def update(self, seen: Seen) -> None:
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
        )


def later_then_lower(cap: Cap) -> tuple[float, float]:
    return cap[0], -inf if cap[1] is None else -cap[1]


def outages(downs: Iterable[tuple[float, float | None]]) -> list[Outage]:
    """Merges `down` reports into outages. Each comes with the time when the node was next seen up, if it was."""
    began: dict[float, float] = {}
    for since, until in sorted(downs, key=lambda down: down[0]):
        began.setdefault(until or inf, since)
    return [Outage(since, until) for until, since in began.items()]
