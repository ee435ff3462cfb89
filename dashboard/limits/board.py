"""How full a source's enforced caps are. Only what is asked about is counted, and only once."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from django.db.models import Count

from dashboard.facts import GONE, READY
from dashboard.ledger.models import Node, Source
from dashboard.limits.caps import Cap, Scope, applying, within
from dashboard.limits.models import GRANTED, Kind, Limit, Mode, Per, Stage, Ticket


class Opening(NamedTuple):
    node: Node | None


class Board:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.counted: set[Scope] = set()
        self.used: Counter[tuple[Scope, str]] = Counter()
        self.pools: dict[str, list[Node]] = {}
        self.unplaced: Counter[int | None] = Counter()  # By node: grants that the ledger does not count yet.

    @cached_property
    def limits(self) -> list[Limit]:
        return list(Limit.objects.filter(source=self.source, mode=Mode.ENFORCE))

    def caps(self, node: Node | None, pool: str) -> list[Cap]:
        return [cap for cap in applying(self.source, self.limits, node, pool) if cap.mode == Mode.ENFORCE]

    def full(self, node: Node | None, pool: str, kinds: Collection[str] = tuple(Kind)) -> list[Cap]:
        return [cap for cap in self.caps(node, pool) if cap.kind in kinds and self.used[cap.scope, cap.kind] >= cap.max]

    def wants_node(self, ticket: Ticket) -> bool:
        return self.source.traits.takes_events and ticket.node_id is None and bool(ticket.pool)

    def survey(self, tickets: Sequence[Ticket]) -> None:
        """Loads all that `full`, `opening` and `take` need for these tickets."""
        scopes = {cap.scope for ticket in tickets for cap in self.caps(ticket.node, ticket.pool)}
        pools = {ticket.pool for ticket in tickets if self.wants_node(ticket)} - self.pools.keys()
        if pools:
            self.pools |= {pool: [] for pool in pools}
            nodes = Node.objects.filter(source=self.source, pool__in=pools).exclude(state=GONE)
            for node in nodes.defer("shape_json", "notes_json"):
                self.pools[node.pool].append(node)
                scopes.add(Scope(Per.NODE, node.pk))
        self.count(scopes - self.counted)

    def count(self, scopes: set[Scope]) -> None:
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

    def add(self, scopes: set[Scope], node: int | None, pool: str, stage: str, placed: bool, count: int) -> None:
        for scope in scopes.intersection(Scope.of(per, node, pool) for per in Per):
            self.used[scope, Kind.ACTIVE] += count
            self.used[scope, Kind.STARTING] += count * (stage == Stage.STARTING)
            if scope.per == Per.NODE and not placed:
                self.unplaced[node] += count

    def take(self, ticket: Ticket) -> None:
        self.add(self.counted, ticket.node_id, ticket.pool, ticket.stage, ticket.placed, 1)

    def opening(self, ticket: Ticket) -> Opening | None:
        """Where it can go now, if anywhere."""
        if self.full(ticket.node, ticket.pool):
            return None
        if not self.wants_node(ticket) or self.is_only_a_name(ticket.pool):
            return Opening(ticket.node)
        node = self.least_busy(node for node in self.ready(ticket.pool) if not self.full(node, ticket.pool))
        return Opening(node) if node else None

    def is_only_a_name(self, pool: str) -> bool:
        """A pool may be just something to count under, with no nodes to choose from."""
        per_node = (limit for limit in self.limits if limit.per == Per.NODE and limit.pool in ("", pool))
        return not self.pools[pool] and not any(per_node)

    def ready(self, pool: str) -> list[Node]:
        return [node for node in self.pools[pool] if node.state == READY]

    def least_busy(self, nodes: Iterable[Node]) -> Node | None:
        def load(node: Node) -> tuple[int, int, str]:
            starting = max(node.starting, self.used[Scope(Per.NODE, node.pk), Kind.STARTING])
            return node.active + self.unplaced[node.pk], starting, node.name

        return min(nodes, key=load, default=None)
