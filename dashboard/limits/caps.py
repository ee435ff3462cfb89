"""Works out which caps apply to a node or pool. A cap comes from a `Limit`, or is advertised by a node."""

from collections.abc import Iterable
from typing import NamedTuple

from django.db.models import Q

from dashboard.ledger.models import NodeRecord, Source
from dashboard.limits.models import Limit, LimitKind, Mode, Per


class SlotScope(NamedTuple):
    """Names the node, pool or whole source whose work shares one set of slots, and so one line."""

    per: str
    node: int | None = None
    pool: str = ""

    @classmethod
    def of(cls, per: str, node: int | None, pool: str) -> "SlotScope":
        return cls(per, node if per == Per.NODE else None, pool if per == Per.POOL else "")


def within(scopes: Iterable[SlotScope]) -> Q:
    """Selects, among a source's tickets, those in any of the scopes."""
    scopes = set(scopes)
    if SlotScope(Per.SOURCE) in scopes:
        return Q(pk__isnull=False)
    on_nodes = Q(node__in=[scope.node for scope in scopes if scope.per == Per.NODE and scope.node])
    pools = [scope.pool for scope in scopes if scope.per == Per.POOL]
    return on_nodes | Q(pool__in=pools) if pools else on_nodes


class Cap(NamedTuple):
    """Allows at most `max` starting or active allocations in one scope."""

    kind: str
    max: int
    mode: str
    scope: SlotScope
    limit: Limit | None = None  # This is None for a cap that a node advertises.

    def __str__(self) -> str:
        return f"the limit of {self.limit}" if self.limit else f"its own cap of {self.max:,} {self.kind}"


def applying(source: Source, limits: Iterable[Limit], node: NodeRecord | None, pool: str) -> list[Cap]:
    """Returns every cap on work that is bound for this node and pool, given the source's limits."""
    caps = [
        Cap(limit.kind, limit.max, limit.mode, SlotScope.of(limit.per, node.pk if node else None, pool), limit)
        for limit in limits
        if limit.covers(node, pool)
    ]
    if node:
        mode = Mode.ENFORCE if source.gate.enforces_node_limits else Mode.WATCH
        own = {LimitKind.STARTING: node.max_starting, LimitKind.ACTIVE: node.max_active}
        scope = SlotScope(Per.NODE, node.pk)
        caps += [Cap(kind.value, most, mode.value, scope) for kind, most in own.items() if most is not None]
    return caps


def caps_of(nodes: Iterable[NodeRecord]) -> dict[int, dict[str, Cap]]:
    """Returns each node's lowest per-node cap of each kind. Of two equal caps, the enforced one is chosen."""
    nodes = list(nodes)
    sources = Source.objects.in_bulk({node.source_id for node in nodes})
    limits: dict[int, list[Limit]] = {pk: [] for pk in sources}
    for limit in Limit.objects.filter(source__in=sources, per=Per.NODE):
        limits[limit.source_id].append(limit)
    found: dict[int, dict[str, Cap]] = {node.pk: {} for node in nodes}
    for node in nodes:
        if source := sources.get(node.source_id):
            caps = applying(source, limits[source.pk], node, node.pool)
            for cap in sorted(caps, key=lambda cap: (cap.max, cap.mode == Mode.WATCH)):
                found[node.pk].setdefault(cap.kind, cap)
    return found
