import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dashboard.ledger.models import Source
from dashboard.retention.models import FailureRecord, RetentionRule
from dashboard.retention.rules import MOST_RULES, RetentionPolicy
from tests.retention.support import DAY

CHILD = FailureRecord(namespace="prod", job="nightly/periodic-1", parent="nightly", failed_at=0)


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ([], 14 * DAY),
        ([{"job": "other"}, {"namespace": "other"}, {"source_id": 2}, {"job": "night"}], 14 * DAY),
        ([{"source_id": 1}, {}], 1),
        ([{"namespace": "prod"}, {"source_id": 1}], 1),
        ([{"job": "nightly"}, {"source_id": 1, "namespace": "prod"}], 1),
        ([{"job": "nightly", "source_id": 1}, {"job": "nightly"}], 1),
        ([{"job": "nightly/periodic-1"}, {"job": "nightly", "namespace": "prod"}], 1),
        ([{"job": "nightly"}, {"job": "nightly"}], 2),
        ([{}, {}], 2),
    ],
)
def test_the_most_specific_rule_wins_and_then_the_longest(rules, expected):
    rules = [RetentionRule(keep_failed_for=place, **fields) for place, fields in enumerate(rules, 1)]
    for order in (rules, rules[::-1]):
        assert RetentionPolicy(Source(pk=1), order).expiry_of(CHILD) == expected


names = st.sampled_from(["", "a", "b"])


@settings(max_examples=40)
@given(st.lists(st.tuples(st.booleans(), names, names, st.integers(0, 4)), max_size=6))
def test_the_sweep_takes_just_those_whose_shown_expiry_has_passed(source, stated):
    if not FailureRecord.objects.exists():
        FailureRecord.objects.bulk_create(
            FailureRecord(source=source, allocation=f"{n}{j}{p}{t}", namespace=n, job=j, parent=p, failed_at=t)
            for n in "ab"
            for j in "ab"
            for p in ("", "a", "b")
            for t in range(5)
        )
    rules = [
        RetentionRule(source=source if own else None, namespace=n, job=j, keep_failed_for=k) for own, n, j, k in stated
    ]
    policy = RetentionPolicy(source, rules)
    assert set(policy.expired(4.0)) == {row for row in FailureRecord.objects.all() if policy.expiry_of(row) <= 4}


def test_the_greatest_number_of_rules_fits_in_a_query(source):
    FailureRecord.objects.create(source=source, namespace="n", job="7", failed_at=0)
    rules = [
        RetentionRule(namespace="n", job=str(n), keep_failed_for=36500 * DAY if n != 7 else 1)
        for n in range(MOST_RULES)
    ]
    assert RetentionPolicy(source, rules).expired(5.0).count() == 1
