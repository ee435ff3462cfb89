"""Tests the alert rules about nodes. Each node gets its own alert up to a limit, and the rest share one."""

from collections.abc import Iterator, Mapping
from functools import partial, reduce
from operator import or_
from typing import Any, NamedTuple

from django.db.models import Count, F, Min, Q, QuerySet, Sum

from dashboard.alerts import groups
from dashboard.alerts.groups import LONGEST_KEY, MOST_SEPARATE_ALERTS
from dashboard.alerts.models import AlertDetails, RuleKind
from dashboard.alerts.rule_scope import EXAMPLES, RuleMatch, RuleScope, examples_of, of_waits, size_of
from dashboard.common import patterns
from dashboard.facts import Reason
from dashboard.ledger.models import NodeRecord, WaitRecord
from dashboard.limits import models as limits
from dashboard.limits.caps import SCOPE_COLUMNS, applying
from dashboard.limits.loads import watched_allocations
from dashboard.wording import clipped, counted, duration, listed

LOAD: Mapping[str, Any] = {
    limits.LimitKind.STARTING: F("starting"),
    limits.LimitKind.ACTIVE: F("starting") + F("held") + F("running"),
}
HELD_AT = ("node", "node__name", "pool")
LOCATED = (("node",), ("pool",))


class Overload(NamedTuple):
    """Describes a node, or a pool or source with a shared limit, that has too much work."""

    key: str
    title: str
    value: float
    since: float
    reason: str = ""  # If the overload consists of waits, this is their reason.
    pool: str = ""
    node_id: int | None = None
    node: str = ""
    most: int = 0  # Up to this many copies would not raise an alert.
    work: Q = Q()  # This narrows its waits to those that a limit on namespaces or jobs counts.
    group: Mapping[str, str] = {}  # If the rule has a `group_by`, only this namespace or job is counted.

    @property
    def labels(self) -> dict[str, str]:
        return {name: value for name in ("reason", "pool", "node") if (value := getattr(self, name))} | {**self.group}


def node_starting(scope: RuleScope) -> Iterator[RuleMatch]:
    """Matches where starts exceed the threshold, or work exceeds a watch limit. The lowest bound is reported."""
    lowest_last = sorted([*over_threshold(scope), *over_watch_limits(scope)], key=lambda overload: -overload.most)
    overloads = {overload.key: overload for overload in lowest_last}
    return matches_for(scope, sorted(overloads.values(), key=lambda overload: -overload.value))


def over_threshold(scope: RuleScope) -> Iterator[Overload]:
    most = int(scope.rule.threshold)
    if sum(tally.copies for tally in scope.tallies if tally.reason == Reason.STARTING) <= most:
        return
    busy = NodeRecord.objects.filter(source=scope.source, starting__gt=most)
    starting = scope.waits().filter(reason=Reason.STARTING, node__in=busy)
    sums = groups.figures(scope, starting, Sum("count"), "node", "node__name", "node__pool", above=most)
    for group, count, (pk, name, pool) in sums:
        key = f"starting/node/{pk}{groups.key_of(group)}"
        title = f"{count:,} starting on node {name}, more than {most:,}"
        yield Overload(key, title, count, scope.now, Reason.STARTING.value, pool, pk, name, most, group=group)


def over_watch_limits(scope: RuleScope) -> Iterator[Overload]:
    """Yields the watch limits that are exceeded.

    A limit counts all work, so a rule that filters by job, namespace, reason or verdict ignores limits. One that
    groups by them does not.
    """
    rule = scope.rule
    if rule.terms.keys() - {"pool", "node"}:
        return
    watched = list(limits.Limit.objects.filter(source=scope.source, mode=limits.Mode.WATCH))
    nodes = nodes_of(scope)
    for limit in watched:
        if limit.selects_work:
            yield from work_over(scope, limit)
    watched = [limit for limit in watched if not limit.selects_work]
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


def work_over(scope: RuleScope, limit: limits.Limit) -> Iterator[Overload]:
    """Yields the scopes that exceed a watch limit on namespaces or jobs."""
    rule, columns = scope.rule, SCOPE_COLUMNS[limit.per]
    if (rule.node and limit.per != limits.Per.NODE) or (rule.pool and not limit.pool and columns[:1] not in LOCATED):
        return
    rows = watched_allocations(limit).filter(node__in=nodes_of(scope))
    names = ["node__name", "pool"] if limit.per == limits.Per.NODE else []
    for row in rows.values("source", *columns, *names).annotate(load=Count("id")).filter(load__gt=limit.max):
        found = limits.TicketLabels(**{column: row[column] for column in columns})
        node, pool = row.get("node__name", ""), row.get("pool", limit.pool)
        where = f"in {limit.per} {found.job or found.namespace or pool}" if any(found) else f"in {scope.source.name}"
        where = f"on node {node}" if node else where
        title = f"{row['load']:,} {limit.kind} {where}, over the limit of {limit.describe(with_patterns=False)}"
        own = Q(*((column, row[column]) for column in columns if column in ("namespace", "job")))
        key = f"{limit.kind}/limit/{limit.pk}/{'/'.join(str(row[column]) for column in columns)[:LONGEST_KEY]}"
        work = own & limits.WorkFilter("", limit.namespace, limit.job).condition()
        yield Overload(
            key, title, row["load"], scope.now, reason_of(limit.kind), pool, found.node, node, limit.max, work
        )


def nodes_over(scope: RuleScope, nodes: QuerySet[NodeRecord], watched: list[limits.Limit]) -> Iterator[Overload]:
    over = [Q((f"load_{limit.kind}__gt", limit.max)) & located(limit.pool, limit.node) for limit in watched]
    if not scope.source.gate.enforces_node_limits:  # The caps that its nodes advertise act as watch limits.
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


def nodes_of(scope: RuleScope) -> QuerySet[NodeRecord]:
    filters = (("pool", scope.rule.pool), ("name", scope.rule.node))
    return NodeRecord.objects.filter(*(patterns.matching(*pair) for pair in filters if pair[1]), source=scope.source)


def located(pool: str, node: str) -> Q:
    return Q(**{column: value for column, value in (("pool", pool), ("name", node)) if value})


def reason_of(kind: str) -> str:
    return Reason.STARTING.value if kind == limits.LimitKind.STARTING else ""


def node_limited(scope: RuleScope) -> Iterator[RuleMatch]:
    """Matches where work is held at a limit. Work that has no node yet counts for its pool."""
    overloads = {}
    if any(tally.reason == Reason.LIMIT for tally in scope.tallies):
        held = groups.figures(scope, scope.waits().filter(reason=Reason.LIMIT), Min("since"), *HELD_AT)
        for group, since, (pk, name, pool) in sorted(held, key=lambda row: -row[1]):
            where = f"Node {name}" if pk else f"Pool {pool}" if pool else scope.source.name
            title = f"{where} has held work at a limit for more than {duration(scope.rule.threshold)}"
            key = (f"node/{pk}" if pk else f"pool/{pool[:LONGEST_KEY]}") + groups.key_of(group)
            age = scope.now - since
            overloads[key] = Overload(key, title, age, since, Reason.LIMIT.value, pool, pk, name or "", group=group)
    return matches_for(scope, sorted(overloads.values(), key=lambda overload: overload.since), scope.rule.threshold)


def matches_for(scope: RuleScope, overloads: list[Overload], must_last: float = 0) -> Iterator[RuleMatch]:
    """Turns overloads, which come worst first, into matches."""
    separate, rest = groups.split(scope, overloads)
    for overload in separate:
        own = scope.within(overload.group)
        waits = waits_of(own, overload)
        unsilenced = scope.unsilenced(waits, **overload.labels)
        some_silenced = bool(overload.reason and scope.silences(**overload.labels))
        silenced = scope.covered(**overload.labels) or (some_silenced and size_of(unsilenced).copies <= overload.most)
        describe = partial(describe_one, own, overload, waits if silenced else unsilenced)
        yield RuleMatch(overload.key, overload.since, silenced, describe, overload.labels, must_last, work=waits)
    # A node without its own alert has no stored history, so only its open waits show how long it has been overloaded.
    if rest := [overload for overload in rest if overload.since + must_last <= scope.now]:
        uncovered = [overload for overload in rest if not scope.covered(**overload.labels)]
        since = min(overload.since for overload in rest)
        describe_all = partial(describe_rest, scope, uncovered or rest)
        yield RuleMatch(groups.REST, since, not uncovered, describe_all, work=waits_of_rest(scope, rest))


def waits_of_rest(scope: RuleScope, rest: list[Overload]) -> QuerySet[WaitRecord]:
    """Selects the waits at the overloaded nodes and pools, so that each team hears of its part."""
    reason = Reason.LIMIT if scope.rule.kind == RuleKind.NODE_LIMITED else Reason.STARTING
    rest = [overload for overload in rest if overload.reason == reason][: groups.MOST_SELECTED]
    on_nodes = Q(node__in={overload.node_id for overload in rest if overload.node_id})
    in_pools = Q(node=None, pool__in={overload.pool for overload in rest if not overload.node_id})
    waits, names = scope.waits().filter(on_nodes | in_pools, reason=reason), [overload.group for overload in rest]
    return groups.rows_of(scope, waits, names) if names and all(names) else waits


def waits_of(scope: RuleScope, overload: Overload) -> QuerySet[WaitRecord]:
    waits = scope.waits().filter(reason=overload.reason)
    if overload.work:
        waits = waits.alias(job=limits.FAMILY).filter(overload.work)
    if overload.node_id:
        return waits.filter(node=overload.node_id)
    if overload.reason == Reason.LIMIT:
        return waits.filter(node=None, pool=overload.pool)
    return waits.filter(located(overload.pool, ""))


def describe_one(scope: RuleScope, overload: Overload, waits: QuerySet[WaitRecord]) -> AlertDetails | None:
    first = list(waits.order_by("since", "pk")[:EXAMPLES])
    if scope.rule.kind == RuleKind.NODE_LIMITED:
        return of_waits(scope, overload.title, round(overload.value, 1), waits.count(), first)
    path = NodeRecord(pk=overload.node_id).get_absolute_url() if overload.node_id else "/limits/"
    gated = scope.source.gate.applies
    if not overload.reason:
        steps = (
            "Add nodes, spread the work, or enforce a limit at the gate" if gated else "Add nodes or spread the work"
        )
        advice = f"A watch limit holds nothing back. {steps}."
        return AlertDetails(overload.title, "More is placed than the limit allows.", advice, path, overload.value, 0)
    summary = "Work that starts together competes for the network, disk and CPU, so it may all start slowly."
    advice = f"{'Enforce a starting limit at the gate, or spread' if gated else 'Spread'} the work over more nodes."
    return AlertDetails(overload.title, summary, advice, path, overload.value, waits.count(), examples_of(scope, first))


def describe_rest(scope: RuleScope, overloads: list[Overload]) -> AlertDetails:
    places = dict.fromkeys(overload.node or overload.pool or scope.source.name for overload in overloads)
    names = listed([clipped(place, 80) for place in places], 10)
    title = f"{counted(len(places), 'more node')}: {scope.rule.condition}"
    advice = f"Only {MOST_SEPARATE_ALERTS} nodes get an alert each. The Nodes page shows them all."
    return AlertDetails(title, f"Also affected: {names}.", advice, "/nodes/", round(overloads[0].value, 1), 0)
