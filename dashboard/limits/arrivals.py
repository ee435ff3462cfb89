"""Gives tickets to allocations that ask the gate for the first time, in a fixed number of queries for any batch."""

from collections.abc import Sequence
from typing import NamedTuple

from dashboard.common import live
from dashboard.facts import GONE, READY, WorkKey
from dashboard.ledger.models import AllocationRecord, NodeRecord, Source, WorkRecord
from dashboard.ledger.models.work import digest_of
from dashboard.ledger.nodes import ensure_nodes
from dashboard.limits import models
from dashboard.limits.models import LimitKind, Stage, Ticket, TicketEnding
from dashboard.limits.slot_usage import SlotUsage
from dashboard.limits.transaction import PLACE_KEPT, GateTransaction


class Ask(NamedTuple):
    """Holds one allocation's request for a slot."""

    work: WorkKey
    allocation: str
    node: str = ""  # This is the node's name, or else its key.
    pool: str = ""
    ttl: float | None = None
    wait: float = 0  # The request stays open for this many seconds.
    priority: int | None = None
    keep_pool: bool = False  # It counts in `pool` even if its node is in another.
    max_wait: float | None = None  # Its client will start without a slot after this many seconds.


def allocations_of(source: Source, asks: Sequence[Ask]) -> dict[str, AllocationRecord]:
    """Returns those of the asks' allocations that the ledger knows, by key."""
    if not asks:
        return {}
    found = AllocationRecord.objects.filter(source=source, key__in=[ask.allocation for ask in asks])
    return {row.key: row for row in found.select_related("node", "work").defer("node__shape_json", "node__notes_json")}


def arrive(
    transaction: GateTransaction, asks: Sequence[Ask], allocations: dict[str, AllocationRecord]
) -> dict[str, Ticket]:
    """Returns a ticket for each allocation: granted if there is room, waiting if not, or closed if it has ended.

    No earlier waiter can be granted at this point, so a newcomer overtakes nobody.
    """
    if not asks:
        return {}
    tickets = blank_tickets(transaction, asks, allocations)
    usage, new = SlotUsage(transaction.source), []
    usage.survey(list(tickets.values()))
    usage.find_free_nodes(list(tickets.values()))
    places_left = models.LONGEST_LINE - Ticket.objects.filter(source=transaction.source, stage=Stage.WAITING).count()
    for ask in asks:
        ticket, allocation = tickets[ask.allocation], allocations.get(ask.allocation)
        asks_as_a_whole = not transaction.source.gate.asks_per_allocation
        if (allocation and allocation.ended_at is not None) or (asks_as_a_whole and ticket.work.ended_at is not None):
            ticket.stage, ticket.ending = Stage.CLOSED.value, TicketEnding.ENDED.value
        elif allocation and allocation.started_at is not None and usage.full(ticket.node, ticket, [LimitKind.ACTIVE]):
            record_bypass(transaction, ticket)
        elif allocation and allocation.started_at is not None:
            transaction.grant(ticket, ticket.node, usage)
            ticket.stage, ticket.start_by = Stage.ACTIVE.value, None
            usage.take(ticket)
            new.append(ticket)
        elif opening := usage.opening(ticket):
            transaction.grant(ticket, opening.node, usage)
            usage.take(ticket)
            new.append(ticket)
        elif places_left > 0:
            places_left -= 1
            ticket.expires_at = transaction.now + ask.wait + PLACE_KEPT
            transaction.hold(ticket)
            new.append(ticket)
    if new:
        Ticket.objects.bulk_create(new)
        live.publish("limits")
    return tickets


def blank_tickets(
    transaction: GateTransaction, asks: Sequence[Ask], allocations: dict[str, AllocationRecord]
) -> dict[str, Ticket]:
    """Returns an unsaved ticket for each allocation, with its work, node and pool filled in."""
    placed_on = {
        ask.allocation: placed.node
        for ask in asks
        if (placed := allocations.get(ask.allocation)) and ask.node in ("", placed.node.name)
    }
    works, named = (
        works_of(transaction, asks),
        nodes_named(transaction, [ask for ask in asks if ask.allocation not in placed_on]),
    )
    tickets = {}
    for ask in asks:
        node = placed_on.get(ask.allocation) or named.get(ask.node) if transaction.source.gate.knows_node else None
        tickets[ask.allocation] = Ticket(
            source=transaction.source,
            work=works[ask.work],
            node=node,
            allocation=ask.allocation,
            pool=(ask.keep_pool and ask.pool) or (node and node.pool) or ask.pool,
            asked_priority=ask.priority,
            gives_up_at=None if ask.max_wait is None else transaction.now + ask.max_wait,
            placed=ask.allocation in allocations,
            ttl=ask.ttl,
            earlier_end=works[ask.work].ended_at,
            asked_at=transaction.now,
        )
        tickets[ask.allocation].copy_from_work()
    return tickets


def works_of(transaction: GateTransaction, asks: Sequence[Ask]) -> dict[WorkKey, WorkRecord]:
    """Returns the works that the asks name, and adds those that the ledger does not know."""
    keys = {ask.work for ask in asks}
    stored = WorkRecord.objects.filter(source=transaction.source, digest__in=[digest_of(key) for key in keys])
    works = {work.key: work for work in stored}
    unknown = [
        WorkRecord(source=transaction.source, digest=digest_of(key), seen_at=transaction.now, **key._asdict())
        for key in sorted(keys - works.keys())
    ]
    return works | {work.key: work for work in WorkRecord.objects.bulk_create(unknown)}


def nodes_named(transaction: GateTransaction, asks: Sequence[Ask]) -> dict[str, NodeRecord]:
    """Returns the nodes that the asks name, and adds those that the ledger does not know."""
    names = {ask.node for ask in asks} - {""}
    if not (names and transaction.source.gate.knows_node):
        return {}
    nodes = NodeRecord.objects.filter(source=transaction.source).defer("shape_json", "notes_json")
    # A machine that was set up again leaves an old node of the same name behind. The live one sorts last.
    alike = sorted(nodes.filter(name__in=names), key=lambda node: (node.state == READY, node.state != GONE, node.pk))
    found = {node.name: node for node in alike}
    if keys := names - found.keys():
        ensure_nodes(transaction.source, keys)
        found |= {node.key: node for node in nodes.filter(key__in=keys)}
    return found


def record_bypass(transaction: GateTransaction, ticket: Ticket) -> None:
    """Records, once, that an allocation runs without a slot. It has already started, so it cannot be held."""
    ticket.stage, ticket.ending, ticket.closed_at = Stage.CLOSED.value, TicketEnding.BYPASSED.value, transaction.now
    alike = Ticket.objects.filter(allocation=ticket.allocation).values_list("id", "source", "ending")
    earlier = {pk: ending for pk, source, ending in alike if source == ticket.source_id}
    if {TicketEnding.BYPASSED, TicketEnding.FREED}.intersection(earlier.values()):
        # With no grant to renew, this is the only sign that its client is still running.
        Ticket.objects.filter(pk=max(earlier)).update(asked_at=transaction.now, ttl=ticket.ttl)
    else:
        ticket.save()
        live.publish("limits")
