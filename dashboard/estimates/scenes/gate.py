"""Reads the line at whywait's gate, the work that holds its slots, and how long such work has held them."""

from collections.abc import Hashable, Sequence
from typing import Any

from django.db.models import Exists, OuterRef

from dashboard.estimates.queues import FRONT, JOB_COLUMNS, OpenQueue, QueueScene, job_of
from dashboard.estimates.scenes import plain
from dashboard.facts import READY, Outcome
from dashboard.forecast.record import Method
from dashboard.forecast.scene import JobKey, Scene, Spell, Stint, Waiter
from dashboard.ledger.models import AllocationRecord, HoldRecord, NodeRecord, Source
from dashboard.limits.caps import caps_of
from dashboard.limits.models import GRANTED, LimitKind, Stage, Ticket, TicketEnding
from dashboard.limits.queue_positions import positions_in
from dashboard.limits.slot_usage import SlotUsage
from dashboard.limits.transaction import tickets
from dashboard.simulate.model import Requirement, SlotLimit

MOST_HOLDERS = 5000  # A gate with more is not simulated.
MOST_CLOSED = 1000
AMPLE_CLOSED = 200  # With fewer closed tickets, work that never asked the gate also gives run times.
TICKET_COLUMNS = ("work_id", "allocation", "asked_at", "granted_at", "closed_at", "ending", *JOB_COLUMNS)


def read(queue: OpenQueue, now: float) -> QueueScene:
    source = queue.source
    line = list(tickets().filter(source=source, stage=Stage.WAITING).order_by("id")[:FRONT])
    positions = positions_in(source, line)
    line.sort(key=lambda ticket: positions[ticket.pk].position)
    slots = GateSlots(source, line)
    waiters = [Waiter(t.pk, job_key(t), slots.requirement(t), t.asked_at, t.asked_at) for t in line]
    holders = list(tickets().filter(source=source, stage__in=GRANTED)[: MOST_HOLDERS + 1])
    latest = Ticket.objects.filter(source=source, stage=Stage.CLOSED).order_by("-id")
    closed: list[Any] = [t for t in latest.values_list(*TICKET_COLUMNS, named=True)[:MOST_CLOSED] if t.granted_at]
    allocations = AllocationRecord.objects.filter(source=source, key__in=[t.allocation for t in (*holders, *closed)])
    starts = dict(allocations.values_list("key", "started_at"))
    stints = [holder_stint(ticket, slots.requirement(ticket), starts.get(ticket.allocation)) for ticket in holders]
    stints += [
        Stint(
            *(t.work_id, job_of(t), plain.NOTHING, t.asked_at, t.granted_at, t.closed_at),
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


class GateSlots:
    """Turns the caps on a source's tickets into the simulator's limits."""

    def __init__(self, source: Source, line: Sequence[Ticket]) -> None:
        self.source, self.usage = source, SlotUsage(source)
        self.limits: list[SlotLimit] = []
        self.numbers: dict[Hashable, int] = {}
        self.pooled = {pool: self.pool_slots(pool) for pool in {t.pool for t in line if self.usage.wants_node(t)}}

    def pool_slots(self, pool: str) -> dict[str, int]:
        """Adds up the nodes' own slots of each kind, for a pool in which the gate gives a ticket any free node."""
        nodes = NodeRecord.objects.filter(source=self.source, pool=pool, state=READY).defer("shape_json")
        caps = caps_of(nodes).values()
        return {k: sum(own[k].max for own in caps) for k in LimitKind if caps and all(k in own for own in caps)}

    def requirement(self, ticket: Ticket) -> Requirement:
        caps = self.usage.caps(ticket.node, ticket.pool)
        slots: list[tuple[Hashable, str, int]] = [(cap.scope, cap.kind, cap.max) for cap in caps]
        slots += [(ticket.pool, kind, most) for kind, most in self.pooled.get(ticket.pool, {}).items()]
        for slot in slots:
            if slot not in self.numbers:
                self.numbers[slot] = len(self.limits)
                self.limits.append(SlotLimit(slot[2], slot[1] == LimitKind.STARTING and self.source.gate.sees_starts))
        return Requirement(limits=tuple(dict.fromkeys(self.numbers[slot] for slot in slots)))
