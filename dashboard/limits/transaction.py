"""Changes a source's tickets in one transaction, under the source's lock.

Before it commits, each transaction grants every waiter that can be granted. So a newcomer that finds room overtakes
nobody, and a freed slot concerns only the waiters that share a cap with it.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter

from django.db.models import Q, QuerySet

from dashboard import facts
from dashboard.common import live
from dashboard.ledger import bulk, sources, writer
from dashboard.ledger.models import NodeRecord, Source
from dashboard.limits import dispatching
from dashboard.limits.caps import SlotScope, within
from dashboard.limits.models import (
    DAY,
    GRANTED,
    START_TIMEOUT,
    LimitKind,
    Per,
    Stage,
    Ticket,
    TicketEnding,
    TicketLabels,
)
from dashboard.limits.slot_usage import SlotUsage
from dashboard.limits.turns import Turns

PLACE_KEPT = 60  # A waiter keeps its place for this many seconds after its last request.
LEASE = 300  # Where grants are leases, one lasts this many seconds unless its request gives a ttl.
COLUMNS = bulk.columns_of(Ticket, ("source_id", "work_id", "allocation", "asked_at", "earlier_end", "never_asked"))
VALUES = attrgetter(*COLUMNS, "id")


def tickets() -> QuerySet[Ticket]:
    return Ticket.objects.select_related("work", "node").defer("node__shape_json", "node__notes_json")


def due(now: float) -> Q:
    return Q(expires_at__lte=now) | Q(start_by__lte=now)


class GateTransaction:
    """Collects changes to tickets and writes them in bulk. Open one with `gate_transaction`."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.now = time.time()
        self.changed: dict[int, Ticket] = {}
        self.holds: list[facts.Hold] = []
        self.freed_places: set[TicketLabels] = set()  # These nodes, pools and jobs may have room now.
        self.freed_everywhere = False
        self.nodes_to_recount: set[int | None] = set()

    def open_tickets(self) -> QuerySet[Ticket]:
        return tickets().filter(source=self.source, closed_at=None)

    def lapse(self) -> None:
        """Closes the tickets that have expired, and frees the starting slots that have timed out."""
        # The source is filtered in Python. In SQL, that would make SQLite scan an index of all the source's tickets.
        found = Ticket.objects.filter(due(self.now)).values_list("id", "source")
        for ids in bulk.batches([pk for pk, source in found if source == self.source.pk]):
            for ticket in tickets().filter(pk__in=ids):
                if ticket.expires_at is not None and ticket.expires_at <= self.now:
                    self.close(ticket, TicketEnding.BYPASSED if self.went_ahead(ticket) else TicketEnding.LAPSED)
                else:
                    self.end_start(ticket)
        self.flush()

    def went_ahead(self, ticket: Ticket) -> bool:
        """Says whether a waiter that stopped asking has started without a slot.

        That is assumed if a followed scheduler still has the allocation on a live node.
        """
        followed = ticket.placed and not self.source.pushed
        return followed and ticket.stage == Stage.WAITING and ticket.node is not None and not self.is_lost(ticket.node)

    def is_lost(self, node: NodeRecord) -> bool:
        return node.state == facts.GONE or node.state in self.source.dialect.lost_states

    def hold(self, ticket: Ticket, *, holding: bool = True) -> None:
        """Notes for the ledger that the gate begins, or ceases, to hold the ticket's allocation."""
        node = ticket.node.key if ticket.node else ""
        self.holds.append(facts.Hold(ticket.work.key, ticket.allocation, self.now, holding, node, ticket.pool))

    def note_freed(self, ticket: Ticket) -> None:
        self.freed_places.add(ticket.labels)
        if ticket.node and ticket.node.pool != ticket.pool:
            self.freed_places.add(ticket.labels._replace(pool=ticket.node.pool))
        self.nodes_to_recount.add(ticket.node_id)
        self.changed[ticket.pk] = ticket

    def close(self, ticket: Ticket, ending: TicketEnding) -> None:
        if ticket.stage == Stage.WAITING:
            self.hold(ticket, holding=False)
            live.publish(ticket.topic)
        else:
            self.note_freed(ticket)
        ticket.stage, ticket.ending, ticket.closed_at = Stage.CLOSED.value, ending.value, self.now
        ticket.expires_at = ticket.start_by = None
        self.changed[ticket.pk] = ticket

    def end_start(self, ticket: Ticket) -> None:
        """Frees the ticket's starting slot. It keeps its active one."""
        if ticket.stage == Stage.STARTING:
            ticket.stage, ticket.start_by = Stage.ACTIVE.value, None
            self.note_freed(ticket)

    def move(self, ticket: Ticket, node: NodeRecord | None, pool: str) -> None:
        """Moves the ticket to a node. It stays in the pool that it is counted in, even if its node leaves that."""
        if node and node.pool:
            pool = (node.pk == ticket.node_id and ticket.pool) or node.pool
        if (node and node.pk, pool) != (ticket.node_id, ticket.pool):
            self.note_freed(ticket)
            ticket.node, ticket.pool = node, pool
            if ticket.stage == Stage.WAITING:
                self.hold(ticket)
                self.note_freed(ticket)

    def follow_work(self, ticket: Ticket) -> None:
        """Brings the ticket's job and priority up to date. Its work may be described only after it has asked."""
        labels, priority = ticket.labels, ticket.priority
        ticket.copy_from_work()
        if ticket.labels != labels:
            self.freed_places |= {labels, ticket.labels}
        if (ticket.labels, ticket.priority) != (labels, priority):
            self.changed[ticket.pk] = ticket

    def lease_end(self, ticket: Ticket) -> float | None:
        """Returns when the ticket's grant lapses unless it is renewed, or None if it does not lapse."""
        if ticket.ttl is not None:
            return self.now + ticket.ttl
        if self.source.gate.grants_leases:
            return self.now + LEASE
        # The ledger will tell when an allocation that it follows has ended.
        return None if ticket.placed else self.now + DAY

    def grant(self, ticket: Ticket, node: NodeRecord | None, usage: SlotUsage) -> None:
        place_ends, lease_ends = ticket.expires_at, self.lease_end(ticket)
        ticket.node, ticket.stage, ticket.granted_at = node, Stage.STARTING.value, self.now
        ticket.expires_at = lease_ends
        self.nodes_to_recount.add(ticket.node_id)
        if place_ends is not None and place_ends - PLACE_KEPT < self.now:
            # The slot is granted between two of the client's requests. The client must ask again within a minute of
            # its last one, or it loses the slot.
            ticket.expires_at = min(place_ends, lease_ends or place_ends)
        self.time_start(ticket, usage)

    def time_start(self, ticket: Ticket, usage: SlotUsage) -> None:
        if self.source.gate.sees_starts:
            caps = usage.caps(ticket.node, ticket)
            timeouts = [cap.limit.start_timeout for cap in caps if cap.limit and cap.kind == LimitKind.STARTING]
            ticket.start_by = (ticket.granted_at or self.now) + min(timeouts, default=START_TIMEOUT)

    def follow_limits(self) -> None:
        """Applies limits that have just changed, to the line and to the start timeouts of existing grants."""
        self.freed_everywhere, usage = True, SlotUsage(self.source)
        for ticket in tickets().filter(source=self.source, stage=Stage.STARTING):
            before = ticket.start_by
            self.time_start(ticket, usage)
            if ticket.start_by != before:
                self.changed[ticket.pk] = ticket
        self.flush()
        self.lapse()

    def admit(self, ticket: Ticket, node: NodeRecord | None, usage: SlotUsage) -> None:
        """Takes a waiter out of the line, grants it and wakes its request."""
        self.hold(ticket, holding=False)
        self.grant(ticket, node, usage)
        live.publish(ticket.grant_topic, ticket.topic)
        usage.take(ticket)
        self.changed[ticket.pk] = ticket

    def advance(self) -> None:
        """Grants, in order, every waiter that can be granted."""
        self.flush()
        if not self.freed_places and not self.freed_everywhere:
            return
        usage = SlotUsage(self.source)
        line = tickets().filter(source=self.source, stage=Stage.WAITING).order_by("id")
        freed_scopes = {SlotScope(Per.SOURCE)}
        if not self.freed_everywhere:
            shared = {limit.per for limit in usage.limits} | {Per.NODE.value}
            freed_scopes = {SlotScope.of(per, labels) for labels in self.freed_places for per in shared}
            line = line.filter(within(freed_scopes) | Q(node=None, pool__in={each.pool for each in self.freed_places}))
        self.freed_places, self.freed_everywhere = set(), False
        if usage.ordered or any(limit.selects_work for limit in usage.limits):
            for turn in Turns(usage, line, self.flush):
                self.admit(turn.ticket, turn.node, usage)
            self.flush()
        else:
            self.admit_oldest(line, freed_scopes, usage)

    def admit_oldest(self, line: QuerySet[Ticket], freed_scopes: set[SlotScope], usage: SlotUsage) -> None:
        """Grants in the order of ids. With limits only on nodes, pools and the source, this is cheaper than `Turns`."""
        rest = line
        full: set[SlotScope] = set()
        nodeless: set[str] = set()
        size = 1  # Usually one slot is free and the first in line takes it, so the rest need not be read.
        while some := list(rest[:size]):
            usage.survey(some)
            usage.find_free_nodes(some)
            for ticket in some:
                if ticket.node_id is None and ticket.pool in nodeless:
                    continue
                if opening := usage.opening(ticket):
                    self.admit(ticket, opening.node, usage)
                elif ticket.node_id is None:
                    nodeless.add(ticket.pool)
                full.update(cap.scope for cap in usage.full(ticket.node, ticket))
            self.flush()
            if len(some) < size or freed_scopes <= full or SlotScope(Per.SOURCE) in full:
                return
            size = min(size * 8, bulk.BATCH)
            rest = line.filter(pk__gt=some[-1].pk).exclude(within(full) | Q(node=None, pool__in=nodeless))

    def flush(self) -> None:
        if self.changed:
            bulk.update(Ticket, COLUMNS, list(map(VALUES, self.changed.values())))
            self.nodes_to_recount.update(t.node_id for t in self.changed.values() if t.stage in GRANTED)
            self.changed.clear()
            live.publish("limits")
        if self.source.gate.chooses_node:
            dispatching.recount_grants(list(filter(None, self.nodes_to_recount)))
        self.nodes_to_recount.clear()

    def finish(self) -> None:
        self.advance()
        for holds in bulk.batches(self.holds):
            writer.write(self.source, holds)


@contextmanager
def within_lock(source: Source) -> Iterator[GateTransaction]:
    """Opens a gate transaction for a caller that already holds `ledger.sources.locked`."""
    transaction = GateTransaction(source)
    transaction.lapse()
    yield transaction
    transaction.finish()


@contextmanager
def gate_transaction(source_id: int) -> Iterator[GateTransaction]:
    with sources.locked(source_id, urgent=True) as source, within_lock(source) as transaction:
        yield transaction
