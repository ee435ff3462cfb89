"""Reads the allocations that a need's distinct and peer rules count, from all nodes and not only those on a page."""

from functools import cache, reduce
from operator import or_

import msgspec
from django.db.models import Q, QuerySet

from dashboard import facts
from dashboard.explain import fit, peers
from dashboard.explain.dialect import Dialect
from dashboard.explain.fit import Machine, PlacedAllocation
from dashboard.facts import PeerRelation
from dashboard.ledger.models import AllocationRecord, NodeRecord

MOST_ANCHORS = 20


def machine_of(node: NodeRecord) -> Machine:
    return Machine(facts.Node(node.key, node.name, node.stated_at or 0, node.pool, node.state, node.shape))


def spread_of(
    need: facts.Need, placed: QuerySet[AllocationRecord], nodes: QuerySet[NodeRecord], dialect: Dialect
) -> fit.Spread:
    """Takes a source's allocations and nodes as they were at one time."""
    wanted = [Q(work__namespace=each.namespace, work__job=each.job) for each in need.distinct[:1]]
    wanted += map(perhaps_selected, need.peers)
    wanted += [Q(claim_json__contains='"repels":')] if need.namespace else []
    if not wanted:
        return {}
    claim_of, found = cache(msgspec.json.Decoder(facts.Claim).decode), []
    columns = "node", "key", "claim_json", "work__namespace", "work__job", "work__name"
    for node, key, text, *work in placed.filter(reduce(or_, wanted)).exclude(key=need.replaces).values_list(*columns):
        allocation = PlacedAllocation(facts.WorkKey(*work), claim_of(text))
        if need.distinct or need.peers or any(peers.selects_need(rule, need) for rule in allocation.claim.repels):
            found.append((node, key, allocation))
    # A spread also counts the domains that have no allocation.
    is_spread = any(rule.relation is PeerRelation.SPREAD for rule in need.peers)
    nodes = nodes.only("key", "name", "stated_at", "pool", "state", "shape_json")
    records = nodes.in_bulk(None if is_spread else {node for node, _, _ in found})
    machines = {pk: machine_of(node) for pk, node in records.items()}
    for node, key, allocation in found:
        if node in machines:
            machines[node].add(key, allocation)
    return fit.spread_of(need, machines.values(), dialect)


def perhaps_selected(rule: facts.PeerRule) -> Q:
    """Narrows allocations to those that a rule may select, by the text of their stored labels."""
    anchors = peers.anchors_of(rule)
    if None in anchors or len(anchors) > MOST_ANCHORS:
        return Q(work__namespace__in=rule.namespaces) if rule.namespace_labels is None else Q(pk__isnull=False)
    return reduce(or_, (Q(claim_json__contains=msgspec.json.encode(anchor).decode()) for anchor in anchors))
