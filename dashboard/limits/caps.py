"""Works out which caps apply to work. A cap comes from a `Limit`, or is advertised by a node."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from django.db.models import Q

from dashboard.ledger.models import NodeRecord, Source
from dashboard.limits.models import ANY_WORK, Limit, LimitKind, Mode, Per, TicketLabels, WorkFilter

ANY_NODE = "any node"  # This scope is the line of a pool's tickets that wait to be given a node.
# Tickets that have the same values in these columns share a scope.
SCOPE_COLUMNS: dict[str, tuple[str, ...]] = {
    Per.NODE: ("node",),
    Per.POOL: ("pool",),
    Per.SOURCE: (),
    Per.NAMESPACE: ("namespace",),
    Per.JOB: ("namespace", "job"),
    ANY_NODE: ("pool",),
}


class SlotScope(NamedTuple):
    """Names the node, pool, namespace, job or whole source whose work shares one set of slots, and so one line."""

    per: str
    node: int | None = None
    pool: str = ""
    namespace: str = ""
    job: str = ""
    only: WorkFilter = ANY_WORK

    @classmethod
    def of(cls, per: str, labels: TicketLabels, only: WorkFilter = ANY_WORK) -> "SlotScope":
        return cls(per, only=only, **{column: getattr(labels, column) for column in SCOPE_COLUMNS[per]})


def scopes_of(labels: TicketLabels, divisions: Iterable[tuple[str, WorkFilter]]) -> list[SlotScope]:
    """Returns the scopes that a ticket is in. A division is a scope's `per` and `only`."""
    return [SlotScope.of(per, labels, only) for per, only in divisions if only.matches(labels)]


def within(scopes: Iterable[SlotScope]) -> Q:
    """Selects, among a source's tickets, those in any of the scopes.

    Given jobs of several namespaces, it also selects each job's namesakes in the others.
    """
    by_division: dict[tuple[str, WorkFilter], list[SlotScope]] = defaultdict(list)
    for scope in set(scopes):
        by_division[scope.per, scope.only].append(scope)
    if (Per.SOURCE, ANY_WORK) in by_division:
        return Q(pk__isnull=False)
    selected = Q(pk__in=[])
    for (per, only), alike in by_division.items():
        keys = [(f"{column}__in", {getattr(scope, column) for scope in alike}) for column in SCOPE_COLUMNS[per]]
        selected |= Q(*keys) & only.condition() & (Q(node=None) if per == ANY_NODE else Q())
    return selected


class Cap(NamedTuple):
    """Allows at most `max` starting or active allocations in one scope."""

    kind: str
    max: int
    mode: str
    scope: SlotScope
    limit: Limit | None = None  # This is None for a cap that a node advertises.

    @classmethod
    def of(cls, limit: Limit, labels: TicketLabels) -> "Cap":
        return cls(limit.kind, limit.max, limit.mode, SlotScope.of(limit.per, labels, limit.only), limit)

    def __str__(self) -> str:
        if self.limit:
            return f"the limit of {self.limit.describe(with_patterns=False)}"
        return f"its own cap of {self.max:,} {self.kind}"


def applying(
    source: Source, limits: Iterable[Limit], node: NodeRecord | None, pool: str, namespace: str = "", job: str = ""
) -> list[Cap]:
    """Returns every cap on a job's work that is bound for this node and pool, given the source's limits."""
    labels = TicketLabels(node.pk if node else None, pool, namespace, job)
    caps = [Cap.of(limit, labels) for limit in limits if limit.covers(node, labels)]
    if node:
        mode = Mode.ENFORCE if source.gate.enforces_node_limits else Mode.WATCH
        own = {LimitKind.STARTING: node.max_starting, LimitKind.ACTIVE: node.max_active}
        scope = SlotScope(Per.NODE, node.pk)
        caps += [Cap(kind.value, most, mode.value, scope) for kind, most in own.items() if most is not None]
    return caps


def caps_of(nodes: Iterable[NodeRecord]) -> dict[int, dict[str, Cap]]:
    """Returns each node's lowest cap of each kind on all its work. Of two equal caps, the enforced one is chosen."""
    nodes = list(nodes)
    sources = Source.objects.in_bulk({node.source_id for node in nodes})
    limits: dict[int, list[Limit]] = {pk: [] for pk in sources}
    for limit in Limit.objects.filter(source__in=sources, per=Per.NODE, namespace="", job=""):
        limits[limit.source_id].append(limit)
    found: dict[int, dict[str, Cap]] = {node.pk: {} for node in nodes}
    for node in nodes:
        if source := sources.get(node.source_id):
            caps = applying(source, limits[source.pk], node, node.pool)
            for cap in sorted(caps, key=lambda cap: (cap.max, cap.mode == Mode.WATCH)):
                found[node.pk].setdefault(cap.kind, cap)
    return found
