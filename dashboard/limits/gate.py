"""Asking the gate for slots, and giving them back."""

from collections.abc import Collection
from typing import NamedTuple

from dashboard import facts, live
from dashboard.facts import GONE, READY, WorkKey
from dashboard.ledger import sources, writer
from dashboard.ledger.models import Allocation, Node, Source, Work
from dashboard.ledger.models.work import digest_of, second_key
from dashboard.limits.board import Board
from dashboard.limits.models import Ending, Kind, Stage, Ticket
from dashboard.limits.turn import PLACE_KEPT, Turn, turn_at


class Ask(NamedTuple):
    work: WorkKey
    allocation: str
    node: str = ""  # Its name.
    pool: str = ""
    ttl: float | None = None
    wait: float = 0  # How long this request will stay open.


def acquire(source_id: int, ask: Ask) -> Ticket:
    """Takes a place or a grant, or keeps the one it has. A closed ticket has nothing to wait for and holds nothing."""
    with sources.locked(source_id) as source, turn_at(source) as turn:
        ticket = turn.open_tickets().filter(allocation=ask.allocation).first()
        if ticket is None and (key := key_if_reused(source, ask)):
            ask = ask._replace(allocation=key)
            ticket = turn.open_tickets().filter(allocation=key).first()
        if ticket is None:
            turn.advance()
            return arrive(turn, ask)
        ticket.ttl = ask.ttl or ticket.ttl
        if ticket.stage == Stage.WAITING:
            ticket.expires_at = max(turn.now + ask.wait + PLACE_KEPT, ticket.expires_at or 0)
            moved = ask.node and (ticket.node is None or ask.node != ticket.node.name)
            turn.move(ticket, node_for(turn, ask, None) if moved else ticket.node, ask.pool or ticket.pool)
        else:
            ticket.expires_at = turn.lease_end(ticket)
        ticket.save(update_fields=["ttl", "expires_at"])
        if turn.eased:
            turn.advance()
            ticket.refresh_from_db()
        return ticket


def key_if_reused(source: Source, ask: Ask) -> str | None:
    """The key that pushed events give to its allocation, if another work's allocation had that name and has ended."""
    if not source.traits.takes_events:
        return None
    digest = digest_of(ask.work)
    ended = Allocation.objects.filter(source=source, key=ask.allocation, ended_at__isnull=False)
    return second_key(ask.allocation, digest) if ended.exclude(work__digest=digest).exists() else None


def arrive(turn: Turn, ask: Ask) -> Ticket:
    source = turn.source
    allocation = Allocation.objects.filter(source=source, key=ask.allocation).select_related("node").first()
    work, node = work_for(turn, ask), node_for(turn, ask, allocation)
    ticket = Ticket(
        source=source, work=work, node=node, allocation=ask.allocation, pool=(node and node.pool) or ask.pool
    )
    ticket.asked_at, ticket.ttl, ticket.earlier_end = turn.now, ask.ttl, work.ended_at
    ticket.placed = allocation is not None
    asks_as_a_whole = not source.traits.places_before_gate
    if (allocation and allocation.ended_at is not None) or (asks_as_a_whole and work.ended_at is not None):
        ticket.stage, ticket.ending = Stage.CLOSED.value, Ending.ENDED.value
        return ticket
    board = Board(source)
    board.survey([ticket])
    if allocation and allocation.started_at is not None:
        if board.full(node, ticket.pool, [Kind.ACTIVE]):
            return bypass(turn, ticket)
        turn.grant(ticket, node, board)
        ticket.stage, ticket.start_by = Stage.ACTIVE.value, None
    elif opening := board.opening(ticket):
        turn.grant(ticket, opening.node, board)
    else:
        ticket.expires_at = turn.now + ask.wait + PLACE_KEPT
        turn.hold(ticket)
    ticket.save()
    live.wake("limits")
    return ticket


def bypass(turn: Turn, ticket: Ticket) -> Ticket:
    """It runs already, so holding it would be a lie, and there is no slot to give it. That is counted once."""
    ticket.stage, ticket.ending, ticket.closed_at = Stage.CLOSED.value, Ending.BYPASSED.value, turn.now
    alike = Ticket.objects.filter(allocation=ticket.allocation).values_list("id", "source", "ending")
    earlier = {pk: ending for pk, source, ending in alike if source == ticket.source_id}
    if {Ending.BYPASSED, Ending.FREED}.intersection(earlier.values()):
        # With no grant to renew, this is the only sign that its client lives.
        Ticket.objects.filter(pk=max(earlier)).update(asked_at=turn.now, ttl=ticket.ttl)
    else:
        ticket.save()
        live.wake("limits")
    return ticket


def introduce(turn: Turn, ask: Ask, node: str = "") -> None:
    """Any fact makes its work and node known to the ledger, and this one says nothing else."""
    writer.write(turn.source, [facts.Hold(ask.work, "", turn.now, holding=False, node=node)])


def work_for(turn: Turn, ask: Ask) -> Work:
    works = Work.objects.filter(source=turn.source, digest=digest_of(ask.work))
    if work := works.first():
        return work
    introduce(turn, ask)
    return works.get()


def node_for(turn: Turn, ask: Ask, allocation: Allocation | None) -> Node | None:
    if not turn.source.traits.places_before_gate:
        return None
    if allocation and ask.node in ("", allocation.node.name):
        return allocation.node
    if not ask.node:
        return None
    nodes = Node.objects.filter(source=turn.source)
    found = nodes.filter(name=ask.node) or nodes.filter(key=ask.node)
    if not found:
        introduce(turn, ask, ask.node)
        return nodes.get(key=ask.node)
    # A machine that was set up again leaves an old node of the same name behind.
    return max(found, key=lambda node: (node.state == READY, node.state != GONE, node.pk))


def release(source_id: int, allocation: str) -> bool:
    """Frees its slots or its place, and says whether it had any."""
    with sources.locked(source_id) as source, turn_at(source) as turn:
        ticket = Ticket.objects.filter(source=source, allocation=allocation, closed_at=None).first()
        if ticket := ticket or reuser_of(turn, allocation):
            turn.close(ticket, Ending.RELEASED)
        return ticket is not None


def reuser_of(turn: Turn, name: str) -> Ticket | None:
    """The oldest ticket that was asked for under this name and given another key."""
    alike = turn.open_tickets().filter(allocation__startswith=f"{name}~").order_by("id")
    return next((ticket for ticket in alike if ticket.allocation == second_key(name, ticket.work.digest)), None)


def collect(ticket: Ticket) -> None:
    """Its owner is about to hear of a grant. One that came just as the request ran out was made to lapse early."""
    if ticket.granted_at and ticket.expires_at and ticket.expires_at <= ticket.granted_at + PLACE_KEPT:
        with sources.locked(ticket.source_id) as source:
            Ticket.objects.filter(pk=ticket.pk, closed_at=None).update(expires_at=Turn(source).lease_end(ticket))


def hang_up(ticket: Ticket, now: float) -> None:
    """Its request was cut short, so the minute for which its place is kept starts now, unless it has asked since."""
    with sources.locked(ticket.source_id):
        unchanged = Ticket.objects.filter(pk=ticket.pk, stage=Stage.WAITING, expires_at=ticket.expires_at)
        unchanged.update(expires_at=now + PLACE_KEPT)


def still_waiting(source_ids: Collection[int]) -> set[int]:
    return set(Ticket.objects.filter(source__in=source_ids, stage=Stage.WAITING).values_list("id", flat=True))
