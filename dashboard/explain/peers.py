"""Decides which allocations a peer rule counts, and names the tags under which the table finds them."""

from collections.abc import Hashable, Iterable, Iterator

from dashboard.facts import Claim, Labels, LabelTest, Need, PeerRelation, PeerRule

PeerGroup = tuple[PeerRule, ...]  # An allocation counts if every one of these rules counts it.


def passes(tests: Iterable[LabelTest], labels: Labels) -> bool:
    found = dict(labels)
    return all((key in found and (values is None or found[key] in values)) != negated for key, values, negated in tests)


def selects(rule: PeerRule, namespace: str, labels: Labels, namespace_labels: Labels = ()) -> bool:
    by_labels = rule.namespace_labels
    inside = namespace in rule.namespaces or (by_labels is not None and passes(by_labels, namespace_labels))
    return inside and rule.labels is not None and passes(rule.labels, labels)


def selects_need(rule: PeerRule, need: Need) -> bool:
    return selects(rule, need.namespace, need.labels, need.namespace_labels)


def group_of(rule: PeerRule, need: Need) -> PeerGroup:
    if rule.relation is PeerRelation.NEAR:
        return tuple(each for each in need.peers if each.relation is PeerRelation.NEAR)
    return (rule,)


def counts(group: PeerGroup, namespace: str, claim: Claim) -> bool:
    first = group[0]
    if first.relation is PeerRelation.REPELS:
        return first in claim.repels
    if first.relation is PeerRelation.SPREAD and (claim.leaving or not first.labels):
        return False
    return all(selects(rule, namespace, claim.labels) for rule in group)


def are_related(need: Need, namespace: str, claim: Claim) -> bool:
    """Says whether a rule of a need selects an allocation, or a rule of the allocation selects the need."""
    selected = any(selects(rule, namespace, claim.labels) for rule in need.peers)
    return selected or any(selects_need(rule, need) for rule in claim.repels)


def may_be_first(need: Need) -> bool:
    """Says whether a need asks to be near its own kind. The first such copy may go anywhere, or none ever could."""
    return all(selects_need(rule, need) for rule in need.peers if rule.relation is PeerRelation.NEAR)


def keeps_apart(need: Need) -> bool:
    """Says whether two copies of a need cannot share a node."""
    return any(rule.relation is PeerRelation.APART and selects_need(rule, need) for rule in need.peers)


def claim_tags(namespace: str, claim: Claim) -> Iterator[Hashable]:
    yield from claim.repels
    if claim.labels:
        yield namespace
        for label in claim.labels:
            yield LabelTest(label[0], label[1:])


def tag_choices(rule: PeerRule) -> Iterator[tuple[Hashable, ...]]:
    """Yields sets of tags. Every allocation that the rule counts has a tag from each set."""
    if rule.relation is PeerRelation.REPELS:
        yield (rule,)
        return
    required = [test for test in rule.labels or () if not test.negated]
    yield from (tuple(LabelTest(key, (value,)) for value in values) for key, values, _ in required if values)
    if required and rule.namespace_labels is None:
        yield rule.namespaces


def anchors_of(rule: PeerRule) -> list[tuple[str, str] | None]:
    """Returns labels of which all work that the rule selects has one, or only None if there are no such labels."""
    for key, values, negated in rule.labels or ():
        if values and not negated:
            return [(key, value) for value in set(values)]
    return [None]
