"""Frees slots as the ledger changes and as time passes."""

import time
from contextlib import suppress

from dashboard.facts import Reason
from dashboard.ledger.bulk import batches
from dashboard.ledger.models import Allocation, Node, Source, Work
from dashboard.ledger.writer import Changes
from dashboard.limits.models import OPEN, Ending, Stage, Ticket
from dashboard.limits.turn import LOST, Turn, due, tickets, turn_at, visiting


def follow_changes(source: Source, changes: Changes) -> None:
    """Runs in the transaction that stored the changes. While nobody is at the gate it costs one query."""
    ended = [work for work in changes.works if work.ended_at is not None]
    if not (changes.allocations or changes.nodes or ended):
        return
    if not Ticket.objects.filter(source=source, stage__in=OPEN).exists():
        return
    with turn_at(source) as turn:
        follow_allocations(turn, changes.allocations)
        follow_works(turn, ended)
        follow_nodes(turn, changes.nodes)


def follow_allocations(turn: Turn, allocations: list[Allocation]) -> None:
    by_key = {allocation.key: allocation for allocation in allocations}
    found = [ticket for keys in batches(list(by_key)) for ticket in turn.open_tickets().filter(allocation__in=keys)]
    elsewhere = {by_key[t.allocation].node_id for t in found if by_key[t.allocation].node_id != t.node_id}
    nodes = Node.objects.in_bulk(elsewhere) if turn.source.traits.places_before_gate else {}
    for ticket in found:
        allocation = by_key[ticket.allocation]
        if allocation.ended_at is not None:
            ran = ticket.stage == Stage.WAITING and allocation.started_at is not None
            turn.close(ticket, Ending.BYPASSED if ran else Ending.ENDED)
            continue
        if not ticket.placed:
            ticket.placed, turn.changed[ticket.pk] = True, ticket
            if ticket.stage != Stage.WAITING and ticket.ttl is None and not turn.source.traits.takes_events:
                ticket.expires_at = None
        if allocation.node_id in nodes:
            turn.move(ticket, nodes[allocation.node_id], ticket.pool)
        if allocation.started_at is not None and ticket.stage == Stage.WAITING:
            turn.close(ticket, Ending.BYPASSED)
        elif allocation.started_at is not None or allocation.reason != Reason.STARTING:
            turn.end_start(ticket)
    turn.flush()


def follow_works(turn: Turn, ended: list[Work]) -> None:
    for works in batches(ended):
        for ticket in tickets().filter(work__in=works, stage__in=OPEN):
            # What is on a node keeps its place or its slot until that ends too.
            on_a_node = ticket.placed and turn.source.traits.places_before_gate
            if ticket.work.ended_at != ticket.earlier_end and not on_a_node:
                turn.close(ticket, Ending.ENDED)
    turn.flush()


def follow_nodes(turn: Turn, nodes: list[Node]) -> None:
    turn.eased.update((node.pk, node.pool) for node in nodes)
    for some in batches(nodes):
        for ticket in tickets().filter(node__in=some, stage__in=OPEN):
            turn.move(ticket, ticket.node, ticket.pool)
            if ticket.node and ticket.node.state in LOST:
                turn.end_start(ticket)
    # A pool that a node has left may have none to choose from any more.
    if nodes and turn.source.traits.takes_events:
        nodeless = Ticket.objects.filter(source=turn.source, stage=Stage.WAITING, node=None)
        turn.eased.update(nodeless.values_list("node", "pool").distinct())


def lapse_overdue() -> None:
    for source_id in set(Ticket.objects.filter(due(time.time())).values_list("source", flat=True)):
        with suppress(Source.DoesNotExist), visiting(source_id):
            pass
