"""Counts the slots in use under a source's enforced caps. Only scopes that are asked about are counted, each once."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from django.db.models import Count, Value

from dashboard.ledger.models import NodeRecord, Source
from dashboard.limits import dispatching
from dashboard.limits.caps import Cap, SlotScope, applying, scopes_of, within
from dashboard.limits.models import (
    ANY_WORK,
    GRANTED,
    Limit,
    LimitKind,
    Mode,
    Order,
    Per,
    Stage,
    Ticket,
    TicketLabels,
    WorkFilter,
)

WIDEST_FIRST = [Per.SOURCE.value, Per.POOL.value, Per.NAMESPACE.value, Per.JOB.value, Per.NODE.value]
NodeChoice = tuple[str, tuple[Limit, ...]]  # Tickets with the same pool and limits per node can use the same nodes.


class Opening(NamedTuple):
    """Says that a ticket can be granted, and on which node if it has one."""

    node: NodeRecord | None


class SlotUsage:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.counted: set[SlotScope] = set()
        self.divisions: set[tuple[str, WorkFilter]] = set()  # This has the `per` and `only` of each counted scope.
        self.used: Counter[tuple[SlotScope, str]] = Counter()
        self.by_namespace: dict[tuple[SlotScope, str], Counter[str]] = defaultdict(Counter)
        self.free_nodes: dict[NodeChoice, list[NodeRecord]] = {}
        self.only_names: set[NodeChoice] = set()
        self.unplaced: Counter[int | None] = Counter()  # This counts each node's grants that the ledger lacks.
        self.known_caps: dict[TicketLabels, list[Cap]] = {}

    @cached_property
    def limits(self) -> list[Limit]:
        return list(Limit.objects.filter(source=self.source, mode=Mode.ENFORCE))

    @cached_property
    def ordered(self) -> list[Limit]:
        """Returns the limits whose order is not `oldest`. A later one in the list overrules an earlier one."""
        limits = [limit for limit in self.limits if limit.order != Order.OLDEST]
        return sorted(limits, key=lambda limit: (limit.order == Order.FAIR, WIDEST_FIRST.index(limit.per), limit.pk))

    @cached_property
    def label_columns(self) -> list[Any]:
        """Returns the columns of `TicketLabels`, with blanks for those that no limit reads, to make fewer groups."""
        by_job = any(limit.job or limit.per == Per.JOB for limit in self.limits)
        by_namespace = any(limit.selects_work or limit.order == Order.FAIR for limit in self.limits)
        return ["node", "pool", "namespace" if by_namespace else Value(""), "job" if by_job else Value("")]

    def caps(self, node: NodeRecord | None, ticket: Ticket | TicketLabels) -> list[Cap]:
        """Returns the enforced caps that the ticket has on this node."""
        labels = TicketLabels(node.pk if node else None, ticket.pool, ticket.namespace, ticket.job)
        if labels not in self.known_caps:
            caps = applying(self.source, self.limits, node, *labels[1:])
            self.known_caps[labels] = [cap for cap in caps if cap.mode == Mode.ENFORCE]
        return self.known_caps[labels]

    def full(self, node: NodeRecord | None, ticket: Ticket, kinds: Collection[str] = tuple(LimitKind)) -> list[Cap]:
        """Returns the ticket's caps on this node that have no free slot. Call `survey` first."""
        caps = self.caps(node, ticket)
        return [cap for cap in caps if cap.kind in kinds and self.used[cap.scope, cap.kind] >= cap.max]

    def wants_node(self, ticket: Ticket) -> bool:
        """Says whether the gate must choose a node for the ticket."""
        return self.source.gate.chooses_node and ticket.node_id is None and bool(ticket.pool)

    def node_limits(self, ticket: Ticket | TicketLabels) -> tuple[Limit, ...]:
        """Returns the limits per node that the ticket may meet in its pool."""
        labels = TicketLabels(None, ticket.pool, ticket.namespace, ticket.job)
        return tuple(limit for limit in self.limits if limit.per == Per.NODE and limit.covers_work(labels))

    def fair_scope(self, limit: Limit, labels: TicketLabels) -> SlotScope:
        """Returns the scope whose slots `fair` compares. For work that has no node yet, that is all its pool's."""
        return SlotScope.of(Per.POOL if limit.per == Per.NODE and not labels.node else limit.per, labels, limit.only)

    def held_under(self, limit: Limit, labels: TicketLabels) -> Mapping[str, int]:
        """Returns how many slots count against each namespace in the limit's order. Call `survey` first."""
        return self.by_namespace[self.fair_scope(limit, labels), limit.kind] if limit.order == Order.FAIR else {}

    def survey(self, tickets: Sequence[Ticket]) -> None:
        """Counts the grants under every cap on these tickets, which `full` needs."""
        scopes = {cap.scope for ticket in tickets for cap in self.caps(ticket.node, ticket)}
        for ticket in filter(self.wants_node, tickets) if self.ordered else ():
            limits = [limit for limit in self.node_limits(ticket) if limit.order == Order.FAIR]
            scopes.update(self.fair_scope(limit, ticket.labels) for limit in limits)
        self.count(scopes)

    def find_free_nodes(self, tickets: Sequence[Ticket], grants: int = 0) -> None:
        """Loads the free nodes that `opening` chooses from: enough for so many grants, or for one to each ticket."""
        choices = {(t.pool, self.node_limits(t)) for t in tickets if self.wants_node(t) and not self.full(None, t)}
        self.free_nodes = {
            choice: dispatching.least_busy(dispatching.free_nodes(self.source, *choice), grants or len(tickets))
            for choice in choices
        }
        empty = [choice for choice, nodes in self.free_nodes.items() if not nodes]
        self.only_names = {choice for choice in empty if dispatching.is_only_a_name(self.source, *choice)}
        self.count(
            {
                SlotScope(Per.NODE, node.pk, only=only)
                for (_, limits), nodes in self.free_nodes.items()
                for only in {ANY_WORK, *(limit.only for limit in limits)}
                for node in nodes
            }
        )

    def count(self, scopes: set[SlotScope]) -> None:
        if not (scopes := scopes - self.counted):
            return
        self.counted |= scopes
        self.divisions |= {(scope.per, scope.only) for scope in scopes}
        grants = Ticket.objects.filter(within(scopes), stage__in=GRANTED)
        # A node implies its source, and naming that too would make SQLite read all the source's grants.
        if any(scope.per != Per.NODE for scope in scopes):
            grants = grants.filter(source=self.source)
        for *labels, stage, placed, count in grants.values_list(*self.label_columns, "stage", "placed").annotate(
            Count("id")
        ):
            self.add(scopes, TicketLabels(*labels), stage, placed, count)

    def add(self, scopes: set[SlotScope], labels: TicketLabels, stage: str, placed: bool, count: int) -> None:
        for scope in scopes.intersection(scopes_of(labels, self.divisions)):
            for kind in LimitKind if stage == Stage.STARTING else [LimitKind.ACTIVE]:
                self.used[scope, kind] += count
                if self.ordered:
                    self.by_namespace[scope, kind][labels.namespace] += count
            if scope == SlotScope(Per.NODE, labels.node) and not placed:
                self.unplaced[labels.node] += count

    def take(self, ticket: Ticket) -> None:
        """Counts a ticket that has just been granted."""
        self.add(self.counted, ticket.labels, ticket.stage, ticket.placed, 1)

    def opening(self, ticket: Ticket) -> Opening | None:
        """Returns where the ticket can be granted now, or None if it must wait."""
        if self.full(ticket.node, ticket):
            return None
        if not self.wants_node(ticket) or (choice := (ticket.pool, self.node_limits(ticket))) in self.only_names:
            return Opening(ticket.node)
        node = self.least_busy(node for node in self.free_nodes[choice] if not self.full(node, ticket))
        return Opening(node) if node else None

    def least_busy(self, nodes: Iterable[NodeRecord]) -> NodeRecord | None:
        def load(node: NodeRecord) -> tuple[bool, int, int, str]:
            starting = max(node.starting, self.used[SlotScope(Per.NODE, node.pk), LimitKind.STARTING])
            return node.silent, node.active + self.unplaced[node.pk], starting, node.name

        return min(nodes, key=load, default=None)
