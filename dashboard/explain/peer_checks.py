"""Counts the allocations that peer rules select, for all domains at once. `fit` does the same node by node."""

from typing import NamedTuple

import numpy as np

from dashboard.explain import peers
from dashboard.explain.fit import count_peers
from dashboard.explain.node_tests import attribute_test, spread_nodes, value_named
from dashboard.explain.occupancy import Amounts, Measure, Occupancy
from dashboard.explain.table import Mask, NodeTable, Rows
from dashboard.facts import Need, PeerRelation, PeerRule


class Domains(NamedTuple):
    """Holds one peer rule's count for each value of its attribute."""

    rule: PeerRule
    codes: Rows  # This gives each row's index into `counts`.
    labelled: Mask  # These nodes have the attribute.
    counted: Mask  # The allocations on these nodes count.
    counts: Amounts

    @property
    def known(self) -> Mask:
        """Returns the domains that have a node that counts."""
        return np.bincount(self.codes.compress(self.counted), minlength=len(self.counts)) > 0

    def least(self, counts: Amounts) -> float:
        found = counts.compress(self.known)
        return float(found.min()) if len(found) >= max(self.rule.min_domains, 1) else 0


def measure_of(table: NodeTable, group: peers.PeerGroup) -> Measure:
    """Returns the measure of a group's allocations, with the tags that leave the fewest nodes to be read."""
    choices = (tags for rule in group for tags in peers.tag_choices(rule))
    tags = min(choices, key=lambda tags: sum(len(table.tagged.get(tag, ())) for tag in tags), default=())
    return Measure(count_peers, (group,), np.int16, tags=tags)


def domains_of(rule: PeerRule, need: Need, taken: Occupancy) -> Domains:
    table = taken.table
    values = table.column(value_named, rule.attribute)
    codes = values.codes()
    counted = labelled = table.present & ~table.cached(attribute_test, rule.attribute).failing()
    if rule.relation is PeerRelation.SPREAD:
        counted = spread_nodes(rule, need, table)
    on_node = taken.column(table.cached(measure_of, peers.group_of(rule, need)))
    rows = (counted & (on_node > 0)).nonzero()[0]
    counts = np.bincount(codes.take(rows), on_node.take(rows), len(values.values)).astype(float, copy=False)
    return Domains(rule, codes, labelled, counted, counts)


def failing_near(near: list[Domains], need: Need) -> list[Mask]:
    if not any(domains.counts.any() for domains in near) and peers.may_be_first(need):
        return [~domains.labelled for domains in near]
    return [(domains.counts == 0).take(domains.codes) for domains in near]


def failing(domains: Domains, need: Need) -> Mask:
    """Returns the nodes that fail a rule of any relation but `NEAR`."""
    rule, counts = domains.rule, domains.counts
    if rule.relation is not PeerRelation.SPREAD:
        return (counts > 0).take(domains.codes)
    skew = counts + peers.selects_need(rule, need) - domains.least(counts)
    return (skew > rule.max_skew).take(domains.codes) | ~domains.labelled


def copies_allowed(domains: Domains, need: Need, rows: Rows, held: Amounts) -> float:
    """Returns how many copies a rule lets these rows take together, if each has room for as many as `held` says."""
    rule, counts, labelled = domains.rule, domains.counts, domains.labelled.take(rows)
    room = np.bincount(domains.codes.take(rows), held * labelled, len(counts))
    own = peers.selects_need(rule, need)
    if rule.relation is PeerRelation.APART and own:
        return float(np.minimum(room, 1).sum() + held.compress(~labelled).sum())
    if rule.relation is PeerRelation.NEAR and own and not counts.any():
        return float(room.max())
    if rule.relation is PeerRelation.SPREAD and own and rule.labels:
        return float(np.minimum(room, (domains.least(counts + room) + rule.max_skew - counts).clip(0)).sum())
    if rule.relation is PeerRelation.SPREAD:
        return float(held.compress(~failing(domains, need).take(rows)).sum())
    return np.inf
