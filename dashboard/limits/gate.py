"""Acquires, renews and releases slots at the gate. A `Ticket` is first a place in line, and then a grant."""

import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from django.db.models import Q
from django.db.models.functions import Greatest

from dashboard.ledger import bulk, sources
from dashboard.ledger.models import AllocationRecord
from dashboard.ledger.models.work import digest_of, second_key
from dashboard.ledger.transactions import write_transaction
from dashboard.limits import arrivals
from dashboard.limits.arrivals import Ask
from dashboard.limits.models import Stage, Ticket, TicketEnding
from dashboard.limits.transaction import LEASE, PLACE_KEPT, GateTransaction, gate_transaction, tickets

__all__ = ["Ask", "Renewal"]

RENEWAL_MARGIN = 30  # A place with fewer seconds left might lapse before a delayed renewal is written.


class Renewal(NamedTuple):
    """Holds a waiter's new deadline.

    A deadline only moves later, unless `instead_of` names the deadline of a request that was cut short.
    """

    ticket_id: int
    expires_at: float
    instead_of: float | None = None
    ttl: float | None = None


def acquire(source_id: int, ask: Ask) -> Ticket:
    return acquire_all(source_id, [ask])[0]


def acquire_all(source_id: int, asks: Sequence[Ask]) -> list[Ticket]:
    """Gives each ask a place or a grant, in order, or renews the one that it has.

    A closed ticket has nothing to wait for and holds nothing. A waiting one with no id found the line full.
    """
    with gate_transaction(source_id) as transaction:
        known, freed = open_and_freed(source_id, [ask.allocation for ask in asks])
        allocations = arrivals.allocations_of(transaction.source, [ask for ask in asks if ask.allocation not in known])
        if transaction.source.pushed and (reused := reused_names(asks, allocations)):
            asks = [ask._replace(allocation=reused.get(ask, ask.allocation)) for ask in asks]
            known, freed = open_and_freed(source_id, [ask.allocation for ask in asks])
            allocations = arrivals.allocations_of(transaction.source, asks)
        newcomers: dict[str, Ask] = {}
        slotless: dict[str, Ticket] = {}
        for ask in asks:
            if ticket := known.get(ask.allocation):
                renew(transaction, ticket, ask)
            elif (ticket := freed.get(ask.allocation)) and is_renewal(transaction, ticket, ask, allocations):
                # With no grant to renew, `asked_at` is the only sign that its client is still running.
                ticket.ttl, ticket.asked_at = ask.ttl or ticket.ttl, transaction.now
                ticket.freed_until = transaction.now + (ticket.ttl or LEASE)
                slotless[ask.allocation] = ticket
            else:
                newcomers[ask.allocation] = max(newcomers.get(ask.allocation, ask), ask, key=lambda ask: ask.wait)
        bulk.update(Ticket, ["ttl", "expires_at"], [(t.ttl, t.expires_at, t.pk) for t in known.values()])
        renewed = [(t.ttl, t.asked_at, t.freed_until, t.pk) for t in slotless.values()]
        bulk.update(Ticket, ["ttl", "asked_at", "freed_until"], renewed)
        if transaction.freed_places:
            transaction.advance()
            known = open_tickets(source_id, known)
        known |= slotless | arrivals.arrive(transaction, list(newcomers.values()), allocations)
        return [known[ask.allocation] for ask in asks]


def open_tickets(source_id: int, allocations: Collection[str]) -> dict[str, Ticket]:
    found = tickets().filter(source=source_id, closed_at=None, allocation__in=allocations)
    return {ticket.allocation: ticket for ticket in found}


def open_and_freed(source_id: int, allocations: Collection[str]) -> tuple[dict[str, Ticket], dict[str, Ticket]]:
    """Returns the allocations' open tickets, and those that an operator has freed and no client has released."""
    # The source is filtered in Python. In SQL, that would make SQLite scan an index of all the source's tickets.
    found = tickets().filter(Q(closed_at=None) | Q(freed_until__isnull=False), allocation__in=allocations)
    own = sorted((ticket for ticket in found if ticket.source_id == source_id), key=lambda ticket: ticket.pk)
    return {t.allocation: t for t in own if not t.closed_at}, {t.allocation: t for t in own if t.closed_at}


def is_renewal(transaction: GateTransaction, freed: Ticket, ask: Ask, allocations: dict[str, AllocationRecord]) -> bool:
    """Says whether an ask comes from the holder whose slot was freed, rather than from new work of the same name."""
    allocation = allocations.get(ask.allocation)
    runs = allocation is not None and allocation.started_at is not None
    return freed.work.key == ask.work and (runs or transaction.now < (freed.freed_until or 0))


def reused_names(asks: Sequence[Ask], allocations: dict[str, AllocationRecord]) -> dict[Ask, str]:
    """Finds asks that reuse the name of another work's ended allocation, and returns the key that each gets instead.

    Pushed events give such an allocation the same key.
    """
    owners = {key: row.work.digest for key, row in allocations.items() if row.ended_at is not None}
    digests = {ask: digest_of(ask.work) for ask in asks if ask.allocation in owners}
    return {ask: second_key(ask.allocation, work) for ask, work in digests.items() if owners[ask.allocation] != work}


def renew(transaction: GateTransaction, ticket: Ticket, ask: Ask) -> None:
    ticket.ttl = ask.ttl or ticket.ttl
    if ticket.stage == Stage.WAITING:
        ticket.expires_at = max(transaction.now + ask.wait + PLACE_KEPT, ticket.expires_at or 0)
        moved = ask.node and (ticket.node is None or ask.node != ticket.node.name)
        node = arrivals.nodes_named(transaction, [ask]).get(ask.node) if moved else ticket.node
        transaction.move(ticket, node, ask.pool or ticket.pool)
        if ask.max_wait is not None:
            ticket.gives_up_at, transaction.changed[ticket.pk] = transaction.now + ask.max_wait, ticket
        if ask.priority not in (None, ticket.asked_priority):
            ticket.asked_priority, transaction.changed[ticket.pk] = ask.priority, ticket
            ticket.copy_from_work()
    else:
        ticket.expires_at = transaction.lease_end(ticket)


def unchanged(waiters: Sequence[Ticket]) -> list[bool]:
    """Says for each ticket whether it still waits on the same terms, so that asking again only moves its deadline."""
    rows = Ticket.objects.filter(pk__in=[ticket.pk for ticket in waiters])
    safe_after = time.time() + RENEWAL_MARGIN
    terms = {
        tuple(asked)
        for *asked, stage, expires_at in rows.values_list(
            "id", "node", "pool", "ttl", "asked_priority", "stage", "expires_at"
        )
        if stage == Stage.WAITING and (expires_at or 0) > safe_after
    }
    return [(t.pk, t.node_id, t.pool, t.ttl, t.asked_priority) in terms for t in waiters]


def renew_places(source_id: int, renewals: Sequence[Renewal]) -> list[None]:
    """Stores the new deadlines of waiters that asked again and were served without taking the write lock."""
    by_deadline: dict[float, list[int]] = defaultdict(list)
    for renewal in renewals:
        if renewal.instead_of is None:
            by_deadline[renewal.expires_at].append(renewal.ticket_id)
    unfinished = Q(pk__in=[renewal.ticket_id for renewal in renewals if renewal.instead_of is not None or renewal.ttl])
    # Nearly all only move a waiter's deadline, which is done before taking the lock that newcomers queue for.
    with write_transaction(urgent=True):
        for deadline, ids in by_deadline.items():
            idle = Ticket.objects.filter(pk__in=ids, stage=Stage.WAITING).select_for_update(skip_locked=True)
            Ticket.objects.filter(pk__in=idle).update(expires_at=Greatest("expires_at", deadline))
            unfinished |= Q(pk__in=ids) & ~Q(stage=Stage.WAITING, expires_at__gte=deadline)
    with sources.locked(source_id, urgent=True) as source:
        found = Ticket.objects.filter(unfinished).in_bulk()
        for renewal in renewals:
            ticket = found.get(renewal.ticket_id)
            if ticket is None or ticket.closed_at is not None:
                continue
            ticket.ttl = renewal.ttl or ticket.ttl
            if ticket.stage != Stage.WAITING:
                if renewal.instead_of is None:  # It was granted as if no request were open.
                    ticket.expires_at = GateTransaction(source).lease_end(ticket)
            elif (ticket.expires_at or 0) <= (renewal.instead_of or renewal.expires_at):  # Else it has asked since.
                ticket.expires_at = renewal.expires_at
        bulk.update(Ticket, ["ttl", "expires_at"], [(t.ttl, t.expires_at, t.pk) for t in found.values()])
    return [None] * len(renewals)


def collect(ticket_ids: Collection[int]) -> dict[int, Ticket]:
    """Reads tickets whose owners are about to be answered.

    A slot that was granted just as its request ran out has a short deadline, in case the client never hears of it. The
    client is about to hear, so the grant gets its full time here.
    """
    found = Ticket.objects.select_related("node").defer("node__shape_json", "node__notes_json").in_bulk(ticket_ids)
    for ticket in found.values():
        if ticket.granted_at and ticket.expires_at and ticket.expires_at <= ticket.granted_at + PLACE_KEPT:
            with sources.locked(ticket.source_id, urgent=True) as source:
                Ticket.objects.filter(pk=ticket.pk, closed_at=None).update(
                    expires_at=GateTransaction(source).lease_end(ticket)
                )
    return found


def release(source_id: int, allocation: str) -> bool:
    """Frees the allocation's slots or its place, and says whether it had any."""
    with gate_transaction(source_id) as transaction:
        known, freed = open_and_freed(source_id, [allocation])
        if ticket := known.get(allocation) or renamed_ticket(transaction, allocation):
            transaction.close(ticket, TicketEnding.RELEASED)
        elif freed:
            Ticket.objects.filter(pk=freed[allocation].pk).update(freed_until=None)
        return ticket is not None


def renamed_ticket(transaction: GateTransaction, name: str) -> Ticket | None:
    """Returns the oldest ticket that was asked for under this name and given another key."""
    alike = transaction.open_tickets().filter(allocation__startswith=f"{name}~").order_by("id")
    return next((ticket for ticket in alike if ticket.allocation == second_key(name, ticket.work.digest)), None)
