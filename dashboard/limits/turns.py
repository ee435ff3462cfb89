"""Chooses which waiter is granted next, where limits have an order or tell namespaces and jobs apart.

The turn belongs to the oldest waiter that has room under all of its caps. Each limit on that waiter that has another
order hands the turn on, to the first in its own line that has room. `SlotUsage.ordered` says which limit does so first.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from django.db.models import Case, Q, QuerySet, When

from dashboard.ledger.models import NodeRecord
from dashboard.limits.caps import ANY_NODE, SlotScope, within
from dashboard.limits.full_scopes import with_room
from dashboard.limits.models import Order, Per, Ticket
from dashboard.limits.slot_usage import Opening, SlotUsage

# A transaction that needs more lookups is granting many waiters, and is quicker if it reads all that have room.
MOST_LOOKUPS = 40
NODES_AT_ONCE = 100


class Turn(NamedTuple):
    ticket: Ticket
    node: NodeRecord | None


class LineOrder(NamedTuple):
    """Orders the waiters of some scopes."""

    scopes: tuple[SlotScope, ...]
    order: str
    held: Mapping[str, int]  # Under `fair`, this has the slots that each namespace holds.

    def key(self, ticket: Ticket) -> tuple[int, int, int]:
        return self.held.get(ticket.namespace, 0), 0 if self.order == Order.OLDEST else -ticket.priority, ticket.pk

    def sort(self, waiters: QuerySet[Ticket]) -> QuerySet[Ticket]:
        by_slots = defaultdict(list)
        for namespace, slots in self.held.items():
            by_slots[slots].append(namespace)
        held = Case(*(When(namespace__in=names, then=slots) for slots, names in by_slots.items()), default=0)
        if self.order == Order.OLDEST:
            return waiters.order_by("id")
        return waiters.order_by(held, "-priority", "id") if by_slots else waiters.order_by("-priority", "id")


OLDEST = LineOrder((SlotScope(Per.SOURCE),), Order.OLDEST, {})


class Turns:
    """Yields the waiters to grant. The caller grants each before it asks for the next, and `flush` writes that."""

    def __init__(self, usage: SlotUsage, waiters: QuerySet[Ticket], flush: Callable[[], None]) -> None:
        self.usage, self.flush = usage, flush
        self.waiters = with_room(waiters, usage.source, usage.limits)
        self.lookups = 0
        self.loaded: LoadedWaiters | None = None

    def __iter__(self) -> Iterator[Turn]:
        while turn := self.first(OLDEST):
            for limit in self.usage.ordered:
                labels = turn.ticket.labels._replace(node=turn.node.pk if turn.node else None)
                if limit.covers(turn.node, labels):
                    scopes = [SlotScope.of(limit.per, labels, limit.only)]
                    if limit.per == Per.NODE and self.usage.source.gate.chooses_node and labels.pool:
                        scopes.append(SlotScope.of(ANY_NODE, labels, limit.only))
                    held = self.usage.held_under(limit, turn.ticket.labels)
                    turn = self.first(LineOrder(tuple(scopes), limit.order, held)) or turn
            yield turn
            if self.loaded:
                self.loaded.note_granted(turn.ticket)
            else:
                self.flush()

    def first(self, ranking: LineOrder) -> Turn | None:
        """Returns the first waiter in the ranking that can be granted now."""
        while self.loaded is None and self.lookups < MOST_LOOKUPS:
            self.lookups += 1
            if (ticket := ranking.sort(self.waiters.filter(within(ranking.scopes))).first()) is None:
                return None
            self.usage.survey([ticket])
            self.usage.find_free_nodes([ticket])
            if opening := self.usage.opening(ticket):
                return Turn(ticket, opening.node)
            self.waiters = self.waiters.exclude(self.alike(ticket))
        if self.loaded is None:
            self.loaded = LoadedWaiters(self.usage, list(self.waiters.order_by("id")), self.flush)
        return self.loaded.first(ranking)

    def alike(self, ticket: Ticket) -> Q:
        """Selects the waiters that find no free node if this one finds none."""
        if not self.usage.wants_node(ticket):
            return Q(pk=ticket.pk)
        limits = self.usage.node_limits(ticket)
        return Q(*(limit.only.condition() for limit in limits), node=None, pool=ticket.pool)


class LoadedWaiters:
    """Holds every waiter that had room. One that has lost it cannot get it back in the same transaction."""

    def __init__(self, usage: SlotUsage, waiters: list[Ticket], flush: Callable[[], None]) -> None:
        self.usage, self.waiters, self.flush = usage, waiters, flush
        self.granted: set[int] = set()
        self.lines: dict[object, dict[SlotScope, dict[str, deque[Ticket]]]] = {}
        self.one_of_each = list({(t.pool, t.namespace, t.job): t for t in waiters if usage.wants_node(t)}.values())
        usage.survey(waiters)
        usage.find_free_nodes(self.one_of_each, NODES_AT_ONCE)

    def note_granted(self, ticket: Ticket) -> None:
        self.granted.add(ticket.pk)
        if self.one_of_each and len(self.granted) % NODES_AT_ONCE == 0:
            self.flush()
            self.usage.find_free_nodes(self.one_of_each, NODES_AT_ONCE)

    def lines_in(self, scope: SlotScope, order: str) -> dict[str, deque[Ticket]]:
        """Returns the scope's waiters in order. Under `fair`, each namespace has a line of its own."""
        if (division := (scope.per, scope.only, order)) not in self.lines:
            lines = self.lines[division] = defaultdict(lambda: defaultdict(deque))
            for ticket in sorted(self.waiters, key=LineOrder((), order, {}).key):
                if scope.only.matches(ticket.labels) and not (scope.per == ANY_NODE and ticket.node_id):
                    own = lines[SlotScope.of(scope.per, ticket.labels, scope.only)]
                    own[ticket.namespace if order == Order.FAIR else ""].append(ticket)
        return self.lines[division][scope]

    def first(self, ranking: LineOrder) -> Turn | None:
        lines = [line for scope in ranking.scopes for line in self.lines_in(scope, ranking.order).values()]
        while line := min(filter(None, lines), key=lambda line: ranking.key(line[0]), default=None):
            if opening := self.opening(line[0]):
                return Turn(line[0], opening.node)
            while line and not self.opening(line[0]):
                line.popleft()
        return None

    def opening(self, ticket: Ticket) -> Opening | None:
        return None if ticket.pk in self.granted else self.usage.opening(ticket)
