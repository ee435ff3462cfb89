"""Finds unplaced work that only the reservations of work at the gate keep off the nodes.

A scheduler that places work before it asks the gate keeps its room meanwhile. Its connector cannot tell that room from
any other, because to the scheduler the work is simply running.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import cache, cached_property

import msgspec
import numpy as np

from dashboard.common.viewer import Viewer
from dashboard.explain.checks import Matcher
from dashboard.explain.fit import PlacedAllocation
from dashboard.explain.table import NodeTable, Rows
from dashboard.facts import Claim, Need, Reason, Room, Verdict, WorkKey
from dashboard.ledger.models import AllocationRecord, NodeRecord, Source, WaitRecord
from dashboard.ledger.spreads import machine_of
from dashboard.limits.caps import Cap
from dashboard.limits.models import FAMILY, Per, Stage, Ticket
from dashboard.limits.slot_usage import SlotUsage

ABOUT_ROOM = (Reason.CAPACITY, Reason.PORT)
NOBODY = WorkKey("", "", "")


class HeldRoom:
    """Shows the nodes that have a line as they would be if the work in it reserved nothing."""

    def __init__(self, source: Source) -> None:
        self.source, self.usage = source, SlotUsage(source)
        self.line = Ticket.objects.filter(source=source, stage=Stage.WAITING, placed=True, node__isnull=False)

    @cached_property
    def tickets(self) -> list[Ticket]:
        if not places_first(self.source):
            return []
        found = list(self.line.only("source", "work", "node", "allocation", "pool", "namespace", "job").order_by("id"))
        nodes = NodeRecord.objects.filter(pk__in=self.line.values("node")).in_bulk() if found else {}
        found = [ticket for ticket in found if ticket.node_id in nodes]  # The line may have moved between the reads.
        for ticket in found:
            ticket.node = nodes[ticket.node_id or 0]
        self.usage.survey(found)
        return found

    @cached_property
    def table(self) -> NodeTable:
        nodes = {ticket.node for ticket in self.tickets if ticket.node}
        machines, held = {node.pk: machine_of(node) for node in nodes}, {t.allocation for t in self.tickets}
        claim_of = cache(msgspec.json.Decoder(Claim).decode)
        placed = AllocationRecord.objects.filter(node__in=self.line.values("node"), ended_at=None)
        columns = "node", "key", "claim_json", "work__namespace", "work__job", "work__name"
        for node, key, claim, *work in placed.values_list(*columns):
            # A held copy stays on its node with no claim, since a distinct rule counts it wherever it waits.
            if node in machines:
                machines[node].add(key, PlacedAllocation(WorkKey(*work), Claim() if key in held else claim_of(claim)))
        return NodeTable(self.source.dialect, machines.values())

    def rows_fitting(self, matcher: Matcher) -> Rows:
        fitting = matcher.fitting(matcher.usable()[0], matcher.current_occupancy())
        return np.zeros(0, np.intp) if fitting is None or matcher.need.refusal else fitting.nonzero()[0]

    def in_the_way(self, need: Need) -> list[Ticket]:
        """Returns the waiters on the nodes that would have room for the need without them."""
        if not self.tickets:
            return []
        keys = {self.table.keys[row] for row in self.rows_fitting(Matcher(need, self.table)).tolist()}
        return [ticket for ticket in self.tickets if ticket.node and ticket.node.key in keys]

    def take(self, need: Need, copies: int) -> int:
        """Gives the held room to as many of these copies as fit, and returns their number. No room is given twice."""
        matcher, left = Matcher(need, self.table), copies
        for row in self.rows_fitting(matcher).tolist():
            fitting = min(left, matcher.copies_fitting(np.array([row]), matcher.current_occupancy()))
            fitting = min(fitting, 1) if need.ports or need.distinct else fitting
            room = Room(**{name: getattr(need.room, name) * fitting for name in self.source.dialect.scale.names})
            self.table.add(self.table.keys[row], f"taken {self.table.version}", PlacedAllocation(NOBODY, Claim(room)))
            if not (left := left - fitting):
                break
        return copies - left

    def full_caps(self, ticket: Ticket) -> list[Cap]:
        return self.usage.full(ticket.node, ticket)

    def bound_for_the_line(self, viewer: Viewer) -> Counter[tuple[str, str]]:
        """Counts, by pool and diagnosis, the unplaced copies that would only join their job's line on a new node."""
        jobs = {(t.pool, t.namespace, t.job) for t in self.tickets if any(map(is_shared, self.full_caps(t)))}
        waits = WaitRecord.objects.filter(source=self.source, ended_at=None, derived=False, reason__in=ABOUT_ROOM)
        alike = viewer.visible(waits).alias(job=FAMILY).filter(job__in=self.line.values("job"))
        copies: Counter[tuple[str, str]] = Counter()
        columns = "pool", "namespace", FAMILY, "diagnosis_key", "count"
        for pool, namespace, job, diagnosis, count in alike.values_list(*columns) if jobs else ():
            if (pool, namespace, job) in jobs:
                copies[pool, diagnosis] += count
        return copies

    @cached_property
    def stuck(self) -> dict[tuple[int, int | None], Verdict]:
        """Returns the verdict of each work and node whose wait at the gate is not known to clear."""
        gated = WaitRecord.objects.filter(source=self.source, reason=Reason.LIMIT, ended_at=None, derived=True)
        rows = gated.exclude(verdict=Verdict.CLEARS).values_list("work", "node", "verdict")
        return {(work, node): Verdict(verdict) for work, node, verdict in rows}

    def is_stuck(self, ticket: Ticket) -> bool:
        return (ticket.work_id, ticket.node_id) in self.stuck


def places_first(source: Source) -> bool:
    """Says whether the source's work has its room on a node by the time that it asks the gate."""
    return source.gate.asks_per_allocation and not source.pushed


def changed_by_the_line(wait: WaitRecord) -> bool:
    """Says whether `work_behind` has overruled the verdict of a wait for room. An autoscaler only improves one."""
    return wait.own_verdict == Verdict.CLEARS


def is_shared(cap: Cap) -> bool:
    """Says whether a new node would bring no slot under this cap."""
    return cap.scope.per != Per.NODE


def explain_blocked_waits(waits: Iterable[WaitRecord], reader: Callable[[WaitRecord], Viewer]) -> None:
    """Names whywait's own limit in each wait that would fit but for the room that work at the gate has reserved."""
    by_source: dict[int, list[WaitRecord]] = defaultdict(list)
    for wait in waits:
        if wait.diagnosis and wait.reason in ABOUT_ROOM:
            by_source[wait.source_id].append(wait)
    for blocked in by_source.values():
        room = HeldRoom(blocked[0].source)
        in_the_way = cache(room.in_the_way)
        for wait in blocked:
            if wait.diagnosis and (held := in_the_way(wait.diagnosis.need)):
                name_limit(wait, room, held, reader(wait))


def name_limit(wait: WaitRecord, room: HeldRoom, held: list[Ticket], viewer: Viewer) -> None:
    # A limit may name a namespace or a job, so it is named only to a reader who may see the work that it holds.
    cap = next((cap for t in held if viewer.sees(t.source_id, t.namespace) for cap in room.full_caps(t)), None)
    limit = "whywait's own limit"
    if cap and cap.limit:
        limit += f" of {cap.limit.describe(with_patterns=False)}"
    elif cap:
        limit += f" of {cap.max:,} {cap.kind}, which the node advertises"
    wait.summary = f"{wait.summary.removesuffix('.')}; it would fit but for what is reserved by work held at {limit}."
    stuck = changed_by_the_line(wait) or all(map(room.is_stuck, held))
    advice = (
        f"Work that waits at whywait's gate keeps its reservation{', and that line is stuck' if stuck else ''}: "
        "raise the limit, or stop the held work. whywait asks for no nodes on its account."
    )
    # The connector's advice would say that the wait clears.
    wait.advice = advice if changed_by_the_line(wait) else f"{advice} {wait.advice}"
