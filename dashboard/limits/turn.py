"""One visit to a source's gate, under its lock.

Every turn leaves no waiter that could be granted. So a newcomer that finds room overtakes nobody, and a freed slot
concerns only those who share a cap with it.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter

from django.db.models import Q, QuerySet

from dashboard import facts, live
from dashboard.ledger import bulk, sources, writer
from dashboard.ledger.models import Node, Source
from dashboard.limits import dispatching
from dashboard.limits.board import Board
from dashboard.limits.caps import Scope, within
from dashboard.limits.models import DAY, GRANTED, START_TIMEOUT, Ending, Kind, Per, Stage, Ticket

PLACE_KEPT = 60  # Seconds after a waiter's last request.
LEASE = 300
LOST = ("down", "disconnected", facts.GONE)
COLUMNS = bulk.columns_of(Ticket, ("source_id", "work_id", "allocation", "asked_at", "earlier_end"))
VALUES = attrgetter(*COLUMNS, "id")


def tickets() -> QuerySet[Ticket]:
    return Ticket.objects.select_related("work", "node").defer("node__shape_json", "node__notes_json")


def due(now: float) -> Q:
    return Q(expires_at__lte=now) | Q(start_by__lte=now)


class Turn:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.now = time.time()
        self.changed: dict[int, Ticket] = {}
        self.holds: list[facts.Hold] = []
        self.eased: set[tuple[int | None, str]] = set()  # Nodes and pools where there may be room now.
        self.eased_everywhere = False
        self.nodes_to_recount: set[int | None] = set()

    def open_tickets(self) -> QuerySet[Ticket]:
        return tickets().filter(source=self.source, closed_at=None)

    def lapse(self) -> None:
        # Not filtered by source in SQL, where that would draw SQLite to an index of all the source's tickets.
        found = Ticket.objects.filter(due(self.now)).values_list("id", "source")
        for ids in bulk.batches([pk for pk, source in found if source == self.source.pk]):
            for ticket in tickets().filter(pk__in=ids):
                if ticket.expires_at is not None and ticket.expires_at <= self.now:
                    self.close(ticket, Ending.BYPASSED if self.went_ahead(ticket) else Ending.LAPSED)
                else:
                    self.end_start(ticket)
        self.flush()

    def went_ahead(self, ticket: Ticket) -> bool:
        """A followed allocation that stops asking, has not ended and still has its node, has opened its own gate."""
        followed = ticket.placed and not self.source.traits.takes_events
        return followed and ticket.stage == Stage.WAITING and ticket.node is not None and ticket.node.state not in LOST

    def hold(self, ticket: Ticket, *, holding: bool = True) -> None:
        node = ticket.node.key if ticket.node else ""
        self.holds.append(facts.Hold(ticket.work.key, ticket.allocation, self.now, holding, node, ticket.pool))

    def ease(self, ticket: Ticket) -> None:
        self.eased.add((ticket.node_id, ticket.pool))
        self.nodes_to_recount.add(ticket.node_id)
        self.changed[ticket.pk] = ticket

    def close(self, ticket: Ticket, ending: Ending) -> None:
        if ticket.stage == Stage.WAITING:
            self.hold(ticket, holding=False)
            live.wake(ticket.topic)
        else:
            self.ease(ticket)
        ticket.stage, ticket.ending, ticket.closed_at = Stage.CLOSED.value, ending.value, self.now
        ticket.expires_at = ticket.start_by = None
        self.changed[ticket.pk] = ticket

    def end_start(self, ticket: Ticket) -> None:
        if ticket.stage == Stage.STARTING:
            ticket.stage, ticket.start_by = Stage.ACTIVE.value, None
            self.ease(ticket)

    def move(self, ticket: Ticket, node: Node | None, pool: str) -> None:
        pool = (node and node.pool) or pool
        if (node and node.pk, pool) != (ticket.node_id, ticket.pool):
            self.ease(ticket)
            ticket.node, ticket.pool = node, pool
            if ticket.stage == Stage.WAITING:
                self.hold(ticket)
                self.ease(ticket)

    def lease_end(self, ticket: Ticket) -> float | None:
        if ticket.ttl is not None:
            return self.now + ticket.ttl
        if self.source.traits.takes_events:
            return self.now + LEASE
        # The ledger will tell when an allocation that it follows has ended.
        return None if ticket.placed else self.now + DAY

    def grant(self, ticket: Ticket, node: Node | None, board: Board) -> None:
        place_ends, lease_ends = ticket.expires_at, self.lease_end(ticket)
        ticket.node, ticket.stage, ticket.granted_at = node, Stage.STARTING.value, self.now
        ticket.expires_at = lease_ends
        self.nodes_to_recount.add(ticket.node_id)
        if place_ends is not None and place_ends - PLACE_KEPT < self.now:
            # No request is open to hear of it. Unless its owner comes back, it goes when the place would have.
            ticket.expires_at = min(place_ends, lease_ends or place_ends)
        if self.source.traits.places_before_gate:
            caps = board.caps(node, ticket.pool)
            timeouts = [cap.limit.start_timeout for cap in caps if cap.limit and cap.kind == Kind.STARTING]
            ticket.start_by = self.now + min(timeouts, default=START_TIMEOUT)

    def admit(self, ticket: Ticket, node: Node | None, board: Board) -> None:
        self.hold(ticket, holding=False)
        self.grant(ticket, node, board)
        live.wake(ticket.grant_topic, ticket.topic)
        board.take(ticket)
        self.changed[ticket.pk] = ticket

    def advance(self) -> None:
        """Grants the oldest waiters that can be granted."""
        self.flush()
        if not self.eased and not self.eased_everywhere:
            return
        board = Board(self.source)
        line = rest = tickets().filter(source=self.source, stage=Stage.WAITING).order_by("id")
        eased = {Scope(Per.SOURCE)}
        if not self.eased_everywhere:
            shared = {limit.per for limit in board.limits} | {Per.NODE.value}
            eased = {Scope.of(per, node, pool) for node, pool in self.eased for per in shared}
            line = rest = line.filter(within(eased) | Q(node=None, pool__in={pool for _, pool in self.eased}))
        self.eased, self.eased_everywhere = set(), False
        full: set[Scope] = set()
        nodeless: set[str] = set()
        size = 1  # Mostly one slot is free, the first in line takes it, and the rest need not be read.
        while some := list(rest[:size]):
            board.survey(some)
            board.find_free_nodes(some)
            for ticket in some:
                if ticket.node_id is None and ticket.pool in nodeless:
                    continue
                if opening := board.opening(ticket):
                    self.admit(ticket, opening.node, board)
                elif ticket.node_id is None:
                    nodeless.add(ticket.pool)
                full.update(cap.scope for cap in board.full(ticket.node, ticket.pool))
            self.flush()
            if len(some) < size or eased <= full or Scope(Per.SOURCE) in full:
                return
            size = min(size * 8, bulk.BATCH)
            rest = line.filter(pk__gt=some[-1].pk).exclude(within(full) | Q(node=None, pool__in=nodeless))

    def flush(self) -> None:
        if self.changed:
            bulk.update(Ticket, COLUMNS, list(map(VALUES, self.changed.values())))
            self.nodes_to_recount.update(t.node_id for t in self.changed.values() if t.stage in GRANTED)
            self.changed.clear()
            live.wake("limits")
        if self.source.traits.takes_events:
            dispatching.recount_grants(list(filter(None, self.nodes_to_recount)))
        self.nodes_to_recount.clear()

    def finish(self) -> None:
        self.advance()
        for holds in bulk.batches(self.holds):
            writer.write(self.source, holds)


@contextmanager
def turn_at(source: Source) -> Iterator[Turn]:
    """The caller holds `ledger.sources.locked`."""
    turn = Turn(source)
    turn.lapse()
    yield turn
    turn.finish()


@contextmanager
def visiting(source_id: int) -> Iterator[Turn]:
    with sources.locked(source_id, urgent=True) as source, turn_at(source) as turn:
        yield turn
