"""Frees slots as the ledger changes and as time passes."""

import time
from contextlib import suppress

from django.db.models import Q
from django.db.models.functions import Coalesce

from dashboard.facts import Reason
from dashboard.ledger.bulk import batches
from dashboard.ledger.models import AllocationRecord, NodeRecord, Source, WorkRecord
from dashboard.ledger.writer import LedgerChanges
from dashboard.limits.models import FAMILY, OPEN, Stage, Ticket, TicketEnding, TicketLabels
from dashboard.limits.transaction import GateTransaction, due, gate_transaction, tickets, within_lock


def follow_changes(source: Source, changes: LedgerChanges) -> None:
    """Updates tickets in the transaction that stored the changes. With no open ticket, this costs one query."""
    # A ticket already has all that a work with no end, parent or priority can tell it.
    works = [work for work in changes.works if work.ended_at is not None or work.parent or work.priority is not None]
    if not (changes.allocations or changes.nodes or works):
        return
    if not Ticket.objects.filter(source=source, stage__in=OPEN).exists():
        return
    with within_lock(source) as transaction:
        follow_allocations(transaction, changes.allocations)
        follow_works(transaction, works)
        follow_nodes(transaction, changes.nodes)


def follow_allocations(transaction: GateTransaction, allocations: list[AllocationRecord]) -> None:
    by_key = {allocation.key: allocation for allocation in allocations}
    found = [
        ticket for keys in batches(list(by_key)) for ticket in transaction.open_tickets().filter(allocation__in=keys)
    ]
    elsewhere = {by_key[t.allocation].node_id for t in found if by_key[t.allocation].node_id != t.node_id}
    nodes = NodeRecord.objects.in_bulk(elsewhere) if transaction.source.gate.knows_node else {}
    for ticket in found:
        allocation = by_key[ticket.allocation]
        if allocation.ended_at is not None:
            ran = ticket.stage == Stage.WAITING and allocation.started_at is not None
            transaction.close(ticket, TicketEnding.BYPASSED if ran else TicketEnding.ENDED)
            continue
        if not ticket.placed:
            ticket.placed, transaction.changed[ticket.pk] = True, ticket
            if ticket.stage != Stage.WAITING and ticket.ttl is None and not transaction.source.gate.grants_leases:
                ticket.expires_at = None
        if allocation.node_id in nodes:
            transaction.move(ticket, nodes[allocation.node_id], ticket.pool)
        if allocation.started_at is not None and ticket.stage == Stage.WAITING:
            transaction.close(ticket, TicketEnding.BYPASSED)
        elif allocation.started_at is not None or allocation.reason != Reason.STARTING:
            transaction.end_start(ticket)
    transaction.flush()


def follow_works(transaction: GateTransaction, changed: list[WorkRecord]) -> None:
    outdated = ~Q(job=FAMILY) | Q(~Q(priority=Coalesce("work__priority", 0)), asked_priority=None)
    for works in batches(changed):
        for ticket in tickets().filter(Q(work__ended_at__isnull=False) | outdated, work__in=works, stage__in=OPEN):
            transaction.follow_work(ticket)
            # A placed allocation keeps its place or its slot until the allocation itself ends.
            on_a_node = ticket.placed and transaction.source.gate.asks_per_allocation
            if ticket.work.ended_at not in (None, ticket.earlier_end) and not on_a_node:
                transaction.close(ticket, TicketEnding.ENDED)
    transaction.flush()


def follow_nodes(transaction: GateTransaction, nodes: list[NodeRecord]) -> None:
    transaction.freed_places.update(TicketLabels(node.pk, node.pool) for node in nodes)
    for some in batches(nodes):
        for ticket in tickets().filter(node__in=some, stage__in=OPEN):
            transaction.move(ticket, ticket.node, ticket.pool)
            if ticket.node and transaction.is_lost(ticket.node):
                transaction.end_start(ticket)
    # A pool that a node has left may have none to choose from any more.
    if nodes and transaction.source.gate.chooses_node:
        nodeless = Ticket.objects.filter(source=transaction.source, stage=Stage.WAITING, node=None)
        transaction.freed_places.update(TicketLabels(*row) for row in nodeless.values_list("node", "pool").distinct())


def lapse_overdue() -> None:
    """Ends the places, grants and starts that are overdue. Opening a gate transaction does that by itself."""
    for source_id in set(Ticket.objects.filter(due(time.time())).values_list("source", flat=True)):
        with suppress(Source.DoesNotExist), gate_transaction(source_id):
            pass
