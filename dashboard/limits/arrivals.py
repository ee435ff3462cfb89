"""Gives tickets to allocations that ask the gate for the first time. A crowd costs as many queries as one does."""

from collections.abc import Sequence
from typing import NamedTuple

from dashboard import facts, live
from dashboard.facts import GONE, READY, WorkKey
from dashboard.ledger import writer
from dashboard.ledger.models import Allocation, Node, Work
from dashboard.ledger.models.work import digest_of
from dashboard.ledger.nodes import ensure_nodes
from dashboard.limits import models
from dashboard.limits.board import Board
from dashboard.limits.models import Ending, Kind, Stage, Ticket
from dashboard.limits.turn import PLACE_KEPT, Turn


class Ask(NamedTuple):
    work: WorkKey
    allocation: str
    node: str = ""  # This is the node's name, or else its key.
    pool: str = ""
    ttl: float | None = None
    wait: float = 0  # The request stays open for this many seconds.


def arrive(turn: Turn, asks: Sequence[Ask]) -> dict[str, Ticket]:
    """Returns a ticket for each allocation. No waiter can be granted at this point, so a newcomer overtakes nobody."""
    if not asks:
        return {}
    found = Allocation.objects.filter(source=turn.source, key__in=[ask.allocation for ask in asks])
    allocations = {row.key: row for row in found.select_related("node").defer("node__shape_json", "node__notes_json")}
    tickets = blank_tickets(turn, asks, allocations)
    board, new = Board(turn.source), []
    board.survey(list(tickets.values()))
    board.find_free_nodes(list(tickets.values()))
    places_left = models.LONGEST_LINE - Ticket.objects.filter(source=turn.source, stage=Stage.WAITING).count()
    for ask in asks:
        ticket, allocation = tickets[ask.allocation], allocations.get(ask.allocation)
        asks_as_a_whole = not turn.source.traits.places_before_gate
        if (allocation and allocation.ended_at is not None) or (asks_as_a_whole and ticket.work.ended_at is not None):
            ticket.stage, ticket.ending = Stage.CLOSED.value, Ending.ENDED.value
        elif allocation and allocation.started_at is not None and board.full(ticket.node, ticket.pool, [Kind.ACTIVE]):
            record_bypass(turn, ticket)
        elif allocation and allocation.started_at is not None:
            turn.grant(ticket, ticket.node, board)
            ticket.stage, ticket.start_by = Stage.ACTIVE.value, None
            board.take(ticket)
            new.append(ticket)
        elif opening := board.opening(ticket):
            turn.grant(ticket, opening.node, board)
            board.take(ticket)
            new.append(ticket)
        elif places_left > 0:
            places_left -= 1
            ticket.expires_at = turn.now + ask.wait + PLACE_KEPT
            turn.hold(ticket)
            new.append(ticket)
    if new:
        Ticket.objects.bulk_create(new)
        live.wake("limits")
    return tickets


def blank_tickets(turn: Turn, asks: Sequence[Ask], allocations: dict[str, Allocation]) -> dict[str, Ticket]:
    homes = {
        ask.allocation: placed.node
        for ask in asks
        if (placed := allocations.get(ask.allocation)) and ask.node in ("", placed.node.name)
    }
    works, named = works_of(turn, asks), nodes_named(turn, [ask for ask in asks if ask.allocation not in homes])
    tickets = {}
    for ask in asks:
        node = homes.get(ask.allocation) or named.get(ask.node) if turn.source.traits.places_before_gate else None
        tickets[ask.allocation] = Ticket(
            source=turn.source,
            work=works[ask.work],
            node=node,
            allocation=ask.allocation,
            pool=(node and node.pool) or ask.pool,
            placed=ask.allocation in allocations,
            ttl=ask.ttl,
            earlier_end=works[ask.work].ended_at,
            asked_at=turn.now,
        )
    return tickets


def works_of(turn: Turn, asks: Sequence[Ask]) -> dict[WorkKey, Work]:
    keys = {ask.work for ask in asks}
    stored = Work.objects.filter(source=turn.source, digest__in=[digest_of(key) for key in keys])
    works = {work.key: work for work in stored}
    if unknown := keys - works.keys():
        # Any fact makes its work known to the ledger, and this one says nothing else.
        writer.write(turn.source, [facts.Hold(key, "", turn.now, holding=False) for key in sorted(unknown)])
        works = {work.key: work for work in stored.all()}
    return works


def nodes_named(turn: Turn, asks: Sequence[Ask]) -> dict[str, Node]:
    """Returns the nodes that the asks name, and adds those that the ledger does not know."""
    names = {ask.node for ask in asks} - {""}
    if not (names and turn.source.traits.places_before_gate):
        return {}
    nodes = Node.objects.filter(source=turn.source).defer("shape_json", "notes_json")
    # A machine that was set up again leaves an old node of the same name behind. The live one sorts last.
    alike = sorted(nodes.filter(name__in=names), key=lambda node: (node.state == READY, node.state != GONE, node.pk))
    found = {node.name: node for node in alike}
    if keys := names - found.keys():
        ensure_nodes(turn.source, keys)
        found |= {node.key: node for node in nodes.filter(key__in=keys)}
    return found


def record_bypass(turn: Turn, ticket: Ticket) -> None:
    """The allocation runs already, so it cannot be held, and there is no slot to give it. That is counted once."""
    ticket.stage, ticket.ending, ticket.closed_at = Stage.CLOSED.value, Ending.BYPASSED.value, turn.now
    alike = Ticket.objects.filter(allocation=ticket.allocation).values_list("id", "source", "ending")
    earlier = {pk: ending for pk, source, ending in alike if source == ticket.source_id}
    if {Ending.BYPASSED, Ending.FREED}.intersection(earlier.values()):
        # With no grant to renew, this is the only sign that its client lives.
        Ticket.objects.filter(pk=max(earlier)).update(asked_at=turn.now, ttl=ticket.ttl)
    else:
        ticket.save()
        live.wake("limits")
