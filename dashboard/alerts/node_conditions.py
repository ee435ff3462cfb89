"""The rules about nodes. Each node has an alert of its own, until so many would make a storm."""

from collections.abc import Iterator, Mapping
from functools import partial, reduce
from operator import or_
from typing import Any, NamedTuple

from django.db.models import F, Min, Q, QuerySet, Sum

from dashboard.alerts.models import AlertDetails, RuleKind
from dashboard.alerts.rule_scope import EXAMPLES, RuleMatch, RuleScope, examples_of, of_waits, size_of
from dashboard.facts import Reason
from dashboard.ledger.models import NodeRecord, WaitRecord
from dashboard.limits import models as limits
from dashboard.limits.caps import applying
from dashboard.wording import clipped, counted, duration, listed

MOST_APART = 20  # Alerts for each rule and source. Further nodes share one.
LOAD: Mapping[str, Any] = {
    limits.LimitKind.STARTING: F("starting"),
    limits.LimitKind.ACTIVE: F("starting") + F("held") + F("running"),
}
LONGEST_KEY = 500  # Even in four-byte characters it fits a PostgreSQL index entry.
WATCHED = "A watch limit holds nothing back. Add nodes, spread the work, or enforce a limit at the gate."


class Overload(NamedTuple):
    """Too much on a node, or in a pool or source that shares a limit."""

    key: str
    title: str
    value: float
    since: float
    reason: str = ""  # Of the waits that make it up, if waits do.
    pool: str = ""
    node_id: int | None = None
    node: str = ""
    most: int = 0  # How many copies would be no cause for an alert.

    @property
    def labels(self) -> dict[str, str]:
        return {name: value for name in ("reason", "pool", "node") if (value := getattr(self, name))}


def node_starting(scope: RuleScope) -> Iterator[RuleMatch]:
    lowest_last = sorted([*over_threshold(scope), *over_watch_limits(scope)], key=lambda crowd: -crowd.most)
    crowds = {crowd.key: crowd for crowd in lowest_last}
    return findings(scope, sorted(crowds.values(), key=lambda crowd: -crowd.value))


def over_threshold(scope: RuleScope) -> Iterator[Overload]:
    most = int(scope.rule.threshold)
    if sum(tally.copies for tally in scope.tallies if tally.reason == Reason.STARTING) <= most:
        return
    busy = NodeRecord.objects.filter(source=scope.source, starting__gt=most)
    sums = scope.waits().filter(reason=Reason.STARTING, node__in=busy).values_list("node", "node__name", "node__pool")
    for pk, name, pool, count in sums.annotate(copies=Sum("count")).filter(copies__gt=most):
        title = f"{count:,} starting on node {name}, more than {most:,}"
        yield Overload(f"starting/node/{pk}", title, count, scope.now, Reason.STARTING.value, pool, pk, name, most)


def over_watch_limits(scope: RuleScope) -> Iterator[Overload]:
    """A limit counts all work, so a rule about some of it leaves limits alone."""
    rule = scope.rule
    if rule.terms.keys() - {"pool", "node"}:
        return
    watched = list(limits.Limit.objects.filter(source=scope.source, mode=limits.Mode.WATCH))
    nodes = NodeRecord.objects.filter(located(rule.pool, rule.node), source=scope.source)
    yield from nodes_over(scope, nodes, [limit for limit in watched if limit.per == limits.Per.NODE])
    for limit in watched:
        load, shared = Sum(LOAD[limit.kind], default=0), nodes.filter(located(limit.pool, ""))
        if limit.per == limits.Per.POOL and not rule.node:
            counts = dict(shared.values_list("pool").annotate(load=load))
        elif limit.per == limits.Per.SOURCE and not rule.terms:
            counts = {"": shared.aggregate(load=load)["load"]}
        else:
            continue
        for pool, count in counts.items():
            if count > limit.max:
                where = f"pool {pool}" if pool else scope.source.name
                title = f"{count:,} {limit.kind} in {where}, over the limit of {limit}"
                key = f"{limit.kind}/{limit.per}/{pool[:LONGEST_KEY]}"
                yield Overload(key, title, count, scope.now, reason_of(limit.kind), pool, most=limit.max)


def nodes_over(scope: RuleScope, nodes: QuerySet[NodeRecord], watched: list[limits.Limit]) -> Iterator[Overload]:
    over = [Q((f"load_{limit.kind}__gt", limit.max)) & located(limit.pool, limit.node) for limit in watched]
    if not scope.source.gate.enforces_node_limits:  # What its nodes advertise can only be watched.
        over += [Q((f"load_{kind}__gt", F(f"max_{kind}"))) for kind in LOAD]
    if not over:
        return
    loaded = nodes.alias(**{f"load_{kind}": load for kind, load in LOAD.items()}).defer("shape_json", "notes_json")
    for node in loaded.filter(reduce(or_, over)):
        for cap in applying(scope.source, watched, node, node.pool):
            if cap.mode == limits.Mode.WATCH and (count := getattr(node, cap.kind)) > cap.max:
                key, title = f"{cap.kind}/node/{node.pk}", f"{count:,} {cap.kind} on node {node.name}, over {cap}"
                yield Overload(
                    key, title, count, scope.now, reason_of(cap.kind), node.pool, node.pk, node.name, cap.max
                )


def located(pool: str, node: str) -> Q:
    return Q(**{column: value for column, value in (("pool", pool), ("name", node)) if value})


def reason_of(kind: str) -> str:
    return Reason.STARTING.value if kind == limits.LimitKind.STARTING else ""


def node_limited(scope: RuleScope) -> Iterator[RuleMatch]:
    """Work that is held before it has a node counts for its pool."""
    crowds = {}
    if any(tally.reason == Reason.LIMIT for tally in scope.tallies):
        held = scope.waits().filter(reason=Reason.LIMIT).values_list("node", "node__name", "pool")
        for pk, name, pool, since in held.annotate(first=Min("since")).order_by("-first"):
            where = f"Node {name}" if pk else f"Pool {pool}" if pool else scope.source.name
            title = f"{where} has held work at a limit for more than {duration(scope.rule.threshold)}"
            key = f"node/{pk}" if pk else f"pool/{pool[:LONGEST_KEY]}"
            crowds[key] = Overload(key, title, scope.now - since, since, Reason.LIMIT.value, pool, pk, name or "")
    return findings(scope, sorted(crowds.values(), key=lambda crowd: crowd.since), scope.rule.threshold)


def findings(scope: RuleScope, crowds: list[Overload], must_last: float = 0) -> Iterator[RuleMatch]:
    """`crowds` come worst first. One that has its own alert keeps it."""
    crowds.sort(key=lambda crowd: f"{scope.rule.kind}/{crowd.key}" not in scope.open_keys)
    for crowd in crowds[:MOST_APART]:
        waits = waits_of(scope, crowd)
        loud = scope.loud(waits, **crowd.labels)
        some_silenced = bool(crowd.reason and scope.silences(**crowd.labels))
        silenced = scope.covered(**crowd.labels) or (some_silenced and size_of(loud).copies <= crowd.most)
        describe = partial(describe_one, scope, crowd, waits if silenced else loud)
        yield RuleMatch(crowd.key, crowd.since, silenced, describe, crowd.labels, must_last)
    # With no alert of its own, a node has no record of how long it has been so, beyond its present waits.
    if rest := [crowd for crowd in crowds[MOST_APART:] if crowd.since + must_last <= scope.now]:
        unsilenced = [crowd for crowd in rest if not scope.covered(**crowd.labels)]
        since = min(crowd.since for crowd in rest)
        yield RuleMatch("others", since, not unsilenced, partial(describe_rest, scope, unsilenced or rest))


def waits_of(scope: RuleScope, crowd: Overload) -> QuerySet[WaitRecord]:
    waits = scope.waits().filter(reason=crowd.reason)
    if crowd.node_id:
        return waits.filter(node=crowd.node_id)
    if crowd.reason == Reason.LIMIT:
        return waits.filter(node=None, pool=crowd.pool)
    return waits.filter(located(crowd.pool, ""))


def describe_one(scope: RuleScope, crowd: Overload, waits: QuerySet[WaitRecord]) -> AlertDetails:
    first = list(waits.order_by("since", "pk")[:EXAMPLES])
    if scope.rule.kind == RuleKind.NODE_LIMITED:
        return of_waits(crowd.title, round(crowd.value, 1), waits.count(), first)
    path = NodeRecord(pk=crowd.node_id).get_absolute_url() if crowd.node_id else "/limits/"
    if not crowd.reason:
        return AlertDetails(crowd.title, "More is placed than the limit allows.", WATCHED, path, crowd.value, 0)
    summary = "Work that starts together competes for the network, disk and CPU, so it may all start slowly."
    advice = "Enforce a starting limit at the gate, or spread the work over more nodes."
    return AlertDetails(crowd.title, summary, advice, path, crowd.value, waits.count(), examples_of(first))


def describe_rest(scope: RuleScope, crowds: list[Overload]) -> AlertDetails:
    names = listed([clipped(crowd.node or crowd.pool or scope.source.name, 80) for crowd in crowds], 10)
    title = f"{counted(len(crowds), 'more node')}: {scope.rule.condition}"
    advice = f"Only {MOST_APART} nodes get an alert each. The Nodes page shows them all."
    return AlertDetails(title, f"Also affected: {names}.", advice, "/nodes/", round(crowds[0].value, 1), 0)
