"""Counts the slots in use under a source's enforced caps. Only scopes that are asked about are counted, each once."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from django.db.models import Count

from dashboard.ledger.models import NodeRecord, Source
from dashboard.limits import dispatching
from dashboard.limits.caps import Cap, SlotScope, applying, within
from dashboard.limits.models import GRANTED, Limit, LimitKind, Mode, Per, Stage, Ticket


class Opening(NamedTuple):
    """Says that a ticket can be granted, and on which node if it has one."""

    node: NodeRecord | None


class SlotUsage:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.counted: set[SlotScope] = set()
        self.used: Counter[tuple[SlotScope, str]] = Counter()
        self.free_nodes: dict[str, list[NodeRecord]] = {}
        self.only_names: set[str] = set()
        self.unplaced: Counter[int | None] = Counter()  # This counts each node's grants that the ledger lacks.

    @cached_property
    def limits(self) -> list[Limit]:
        return list(Limit.objects.filter(source=self.source, mode=Mode.ENFORCE))

    def caps(self, node: NodeRecord | None, pool: str) -> list[Cap]:
        return [cap for cap in applying(self.source, self.limits, node, pool) if cap.mode == Mode.ENFORCE]

    def full(self, node: NodeRecord | None, pool: str, kinds: Collection[str] = tuple(LimitKind)) -> list[Cap]:
        """Returns the enforced caps on this node and pool that have no free slot. Call `survey` first."""
        return [cap for cap in self.caps(node, pool) if cap.kind in kinds and self.used[cap.scope, cap.kind] >= cap.max]

    def wants_node(self, ticket: Ticket) -> bool:
        """Says whether the gate must choose a node for the ticket."""
        return self.source.gate.chooses_node and ticket.node_id is None and bool(ticket.pool)

    def survey(self, tickets: Sequence[Ticket]) -> None:
        """Counts the grants under every cap on these tickets, which `full` needs."""
        self.count({cap.scope for ticket in tickets for cap in self.caps(ticket.node, ticket.pool)} - self.counted)

    def find_free_nodes(self, tickets: Sequence[Ticket]) -> None:
        """Loads the free nodes that `opening` chooses from. Each pool needs at most one for each ticket."""
        pools = {ticket.pool for ticket in tickets if self.wants_node(ticket) and not self.full(None, ticket.pool)}
        self.free_nodes = {
            pool: dispatching.least_busy(dispatching.free_nodes(self.source, pool, self.limits), len(tickets))
            for pool in pools
        }
        empty = [pool for pool, nodes in self.free_nodes.items() if not nodes]
        self.only_names = {pool for pool in empty if dispatching.is_only_a_name(self.source, pool, self.limits)}
        self.count(
            {SlotScope(Per.NODE, node.pk) for nodes in self.free_nodes.values() for node in nodes} - self.counted
        )

    def count(self, scopes: set[SlotScope]) -> None:
        if not scopes:
            return
        self.counted |= scopes
        grants = Ticket.objects.filter(within(scopes), stage__in=GRANTED)
        # A node implies its source, and naming that too would make SQLite read all the source's grants.
        if any(scope.per != Per.NODE for scope in scopes):
            grants = grants.filter(source=self.source)
        sums = grants.values_list("node", "pool", "stage", "placed").annotate(Count("id"))
        for node, pool, stage, placed, count in sums:
            self.add(scopes, node, pool, stage, placed, count)

    def add(self, scopes: set[SlotScope], node: int | None, pool: str, stage: str, placed: bool, count: int) -> None:
        for scope in scopes.intersection(SlotScope.of(per, node, pool) for per in Per):
            self.used[scope, LimitKind.ACTIVE] += count
            self.used[scope, LimitKind.STARTING] += count * (stage == Stage.STARTING)
            if scope.per == Per.NODE and not placed:
                self.unplaced[node] += count

    def take(self, ticket: Ticket) -> None:
        """Counts a ticket that has just been granted."""
        self.add(self.counted, ticket.node_id, ticket.pool, ticket.stage, ticket.placed, 1)

    def opening(self, ticket: Ticket) -> Opening | None:
        """Returns where the ticket can be granted now, or None if it must wait."""
        if self.full(ticket.node, ticket.pool):
            return None
        if not self.wants_node(ticket) or ticket.pool in self.only_names:
            return Opening(ticket.node)
        node = self.least_busy(node for node in self.free_nodes[ticket.pool] if not self.full(node, ticket.pool))
        return Opening(node) if node else None

    def least_busy(self, nodes: Iterable[NodeRecord]) -> NodeRecord | None:
        def load(node: NodeRecord) -> tuple[int, int, str]:
            starting = max(node.starting, self.used[SlotScope(Per.NODE, node.pk), LimitKind.STARTING])
            return node.active + self.unplaced[node.pk], starting, node.name

        return min(nodes, key=load, default=None)
