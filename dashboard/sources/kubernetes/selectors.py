"""Converts node selectors into rules, and label selectors into tests."""

from collections.abc import Iterable, Mapping

from dashboard.facts import LabelTest, Rule
from dashboard.sources.kubernetes import wire

NODE_NAME = "field:metadata.name"  # A node's name is among its attributes under this key, which no label can have.
Term = tuple[Rule, ...]


def node_rule(key: str, operator: str, values: Iterable[str] = ()) -> Rule:
    """Neither a label's value nor a node's name can hold a comma, so commas separate the values."""
    return Rule(f"${{{key}}}", operator, ",".join(values))


def terms_of(selector: wire.NodeSelector) -> tuple[Term, ...]:
    """Returns a selector's terms, without any empty one, which matches no node."""
    terms = (
        (
            *(node_rule(each.key, each.operator, each.values) for each in term.match_expressions),
            *(node_rule(f"field:{each.key}", each.operator, each.values) for each in term.match_fields),
        )
        for term in selector.node_selector_terms
    )
    return tuple(dict.fromkeys(filter(None, terms)))


def merged(terms: Iterable[Term]) -> tuple[Term, ...]:
    """Joins the terms that only list values of one label, as those of many local volumes do."""
    values: dict[str, set[str]] = {}
    others: dict[Term, None] = {}
    for term in terms:
        if len(term) == 1 and term[0].operator == "In":
            values.setdefault(term[0].left, set()).update(term[0].right.split(","))
        else:
            others[term] = None
    return (*((Rule(left, "In", ",".join(sorted(found))),) for left, found in values.items()), *others)


def label_tests(selector: wire.LabelSelector | None) -> tuple[LabelTest, ...] | None:
    """An absent selector selects nothing, and an empty one everything."""
    if selector is None:
        return None
    tests = [LabelTest(key, (value,)) for key, value in sorted(selector.match_labels.items())]
    for each in selector.match_expressions:
        values = each.values if each.operator in ("In", "NotIn") else None
        tests.append(LabelTest(each.key, values, each.operator in ("NotIn", "DoesNotExist")))
    return tuple(dict.fromkeys(tests))


def with_own_labels(
    tests: tuple[LabelTest, ...] | None, labels: Mapping[str, str], same: Iterable[str], different: Iterable[str] = ()
) -> tuple[LabelTest, ...] | None:
    """Applies `matchLabelKeys` and `mismatchLabelKeys`, for each key that the API server has not applied already."""
    if tests is None:
        return None
    keys = (*((key, False) for key in same), *((key, True) for key in different))
    tested = {(test.key, test.negated) for test in tests if test.values}
    own = (LabelTest(key, (labels[key],), negated) for key, negated in keys if key in labels)
    return (*tests, *(test for test in own if (test.key, test.negated) not in tested))
