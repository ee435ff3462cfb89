"""Reads the line at whywait's gate, the work that holds its slots, and how long such work has held them."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from django.db.models import Exists, OuterRef

from dashboard.estimates.queues import FRONT, JOB_COLUMNS, OpenQueue, QueueScene, job_of
from dashboard.estimates.scenes import plain
from dashboard.facts import READY, Outcome
from dashboard.forecast.record import Method
from dashboard.forecast.scene import JobKey, Scene, Spell, Stint, Waiter
from dashboard.ledger.models import AllocationRecord, HoldRecord, NodeRecord, Source
from dashboard.limits.lines import whole_line
from dashboard.limits.models import GRANTED, Limit, LimitKind, Order, Stage, Ticket, TicketEnding
from dashboard.limits.queue_positions import positions_in
from dashboard.limits.slot_usage import SlotUsage
from dashboard.limits.transaction import tickets
from dashboard.simulate.model import Requirement, SlotLimit

MOST_HOLDERS = 5000  # A gate with more is not simulated.
MOST_CLOSED = 1000
AMPLE_CLOSED = 200  # With fewer closed tickets, work that never asked the gate also gives run times.
TICKET_COLUMNS = ("id", "work_id", "allocation", "asked_at", "granted_at", "closed_at", "ending", *JOB_COLUMNS)


def read(queue: OpenQueue, now: float) -> QueueScene:
    source = queue.source
    usage = SlotUsage(source)
    front = whole_line(usage)[:FRONT].tolist()
    line = list(tickets().filter(pk__in=front).order_by("id"))
    positions = positions_in(source, line)
    slots = GateSlots(usage, line)
    # The simulator takes the order of the waiters for their age, which breaks the ties of a fair limit.
    if not any(limit.order == Order.FAIR for limit in usage.ordered):
        line.sort(key=lambda ticket: positions[ticket.pk].position)
    waiters = [Waiter(t.pk, job_key(t), slots.requirement(t), t.asked_at, t.asked_at) for t in line]
    holders = list(tickets().filter(source=source, stage__in=GRANTED)[: MOST_HOLDERS + 1])
    latest = Ticket.objects.filter(source=source, stage=Stage.CLOSED).order_by("-id")
    closed: list[Any] = [t for t in latest.values_list(*TICKET_COLUMNS, named=True)[:MOST_CLOSED] if t.granted_at]
    allocations = AllocationRecord.objects.filter(source=source, key__in=[t.allocation for t in (*holders, *closed)])
    starts = dict(allocations.values_list("key", "started_at"))
    stints = [holder_stint(ticket, slots.requirement(ticket), starts.get(ticket.allocation)) for ticket in holders]
    # Past arrivals are played again as later ones, which matter only if an order lets them pass.
    past = tickets().in_bulk([t.id for t in closed]) if usage.ordered else {}
    requirements = {pk: slots.requirement(ticket) for pk, ticket in past.items()}
    stints += [
        Stint(
            *(t.work_id, job_of(t), requirements.get(t.id, plain.NOTHING), t.asked_at, t.granted_at, t.closed_at),
            started_at=starts.get(t.allocation),
            typical=t.ending in (TicketEnding.RELEASED, TicketEnding.ENDED),
        )
        for t in closed
    ]
    spells = [Spell(s.job, plain.NOTHING, s.wanted_at, s.began_at) for s in stints if s.wanted_at]
    older = ungated_stints(source) if len(closed) < AMPLE_CLOSED and source.gate.asks_per_allocation else []
    scene = Scene(
        now, waiters, [spell for spell in spells if spell.until > spell.since], stints, (), slots.limits, older
    )
    methods = [Method.SURVIVAL] if len(holders) > MOST_HOLDERS else [Method.SIMULATION, Method.SURVIVAL]
    held = queue.waits().filter(work__in={ticket.work_id for ticket in line}, derived=True)
    waits: dict[tuple[int, int | None], int] = {
        (work, node): pk for work, node, pk in held.values_list("work", "node", "id")
    }
    wait_ids = [waits.pop((ticket.work_id, ticket.node_id), None) for ticket in line]
    ahead = [positions[ticket.pk].position - 1 for ticket in line]
    return QueueScene(scene, methods, wait_ids, ahead, "the line at the gate", of_tickets=True)


def job_key(ticket: Ticket) -> JobKey:
    return JobKey(ticket.work.namespace, ticket.work.family, ticket.work.name)


def holder_stint(ticket: Ticket, requirement: Requirement, started_at: float | None) -> Stint:
    granted_at = ticket.granted_at or ticket.asked_at
    # A ticket also gives up its starting slot without a start, as when its start timeout passes.
    gave_up = ticket.stage == Stage.ACTIVE and started_at is None
    return Stint(
        *(ticket.work_id, job_key(ticket), requirement, ticket.asked_at, granted_at, None),
        started_at=granted_at if gave_up else started_at,
        typical=not gave_up,
    )


def ungated_stints(source: Source) -> list[Stint]:
    latest = AllocationRecord.objects.filter(source=source).order_by("-id")
    rows = latest.annotate(was_held=Exists(HoldRecord.objects.filter(source=source, allocation=OuterRef("key"))))
    rows = rows.annotate(asked=Exists(Ticket.objects.filter(allocation=OuterRef("key"), work=OuterRef("work"))))
    columns = "work_id", "placed_at", "started_at", "ended_at", "outcome", "was_held", "asked", *JOB_COLUMNS
    return [
        Stint(row.work_id, job_of(row), plain.NOTHING, None, row.placed_at, row.ended_at, started_at=row.started_at)
        for row in rows.values_list(*columns, named=True)[: 2 * MOST_CLOSED]
        if not (row.was_held or row.asked or row.outcome in (Outcome.LOST, Outcome.GONE))
    ]


class GateSlot(NamedTuple):
    """Describes one set of slots, and the limit whose order it has."""

    scope: Hashable
    kind: str
    most: int
    limit: Limit | None


class GateSlots:
    """Turns the caps on a source's tickets into the simulator's limits."""

    def __init__(self, usage: SlotUsage, line: Sequence[Ticket]) -> None:
        self.source, self.usage = usage.source, usage
        self.limits: list[SlotLimit] = []
        self.numbers: dict[Hashable, int] = {}
        pools = {ticket.pool for ticket in line if usage.wants_node(ticket)}
        ready = NodeRecord.objects.filter(source=self.source, state=READY).defer("shape_json")
        self.nodes = {pool: list(ready.filter(pool=pool)) for pool in pools}
        self.pooled: dict[tuple[str, tuple[Limit, ...]], list[GateSlot]] = {}
        # The simulator lets a later limit overrule an earlier one, so those with an order are numbered in that order.
        slots = [slot for ticket in line for slot in self.slots(ticket) if slot.limit in usage.ordered]
        for slot in sorted(slots, key=lambda slot: usage.ordered.index(slot.limit) if slot.limit else 0):
            self.number(slot)

    def pool_slots(self, ticket: Ticket) -> list[GateSlot]:
        """Adds up the nodes' slots, for a pool in which the gate gives a ticket any free node."""
        limits = self.usage.node_limits(ticket)
        if (ticket.pool, limits) not in self.pooled:
            ordered = next((limit for limit in reversed(self.usage.ordered) if limit in limits), None)
            caps = [self.usage.caps(node, ticket) for node in self.nodes[ticket.pool]]
            found = self.pooled[ticket.pool, limits] = []
            for only, kind in {(cap.scope.only, cap.kind) for own in caps for cap in own if cap.scope.node}:
                sizes = [
                    [c.max for c in own if c.scope.node and (c.scope.only, c.kind) == (only, kind)] for own in caps
                ]
                if all(sizes):
                    found.append(GateSlot((ticket.pool, only), kind, sum(map(min, sizes)), ordered))
        return self.pooled[ticket.pool, limits]

    def slots(self, ticket: Ticket) -> list[GateSlot]:
        slots = [GateSlot(cap.scope, cap.kind, cap.max, cap.limit) for cap in self.usage.caps(ticket.node, ticket)]
        return slots + self.pool_slots(ticket) if ticket.pool in self.nodes else slots

    def number(self, slot: GateSlot) -> int:
        if slot not in self.numbers:
            self.numbers[slot], order = len(self.limits), slot.limit.order if slot.limit else Order.OLDEST
            until_started = slot.kind == LimitKind.STARTING and self.source.gate.sees_starts
            self.limits.append(
                SlotLimit(slot.most, until_started, by_priority=order == Order.PRIORITY, fair=order == Order.FAIR)
            )
        return self.numbers[slot]

    def requirement(self, ticket: Ticket) -> Requirement:
        limits = tuple(dict.fromkeys(map(self.number, self.slots(ticket))))
        if not self.usage.ordered:
            return Requirement(limits=limits)
        return Requirement(priority=ticket.priority, limits=limits, namespace=ticket.namespace)
