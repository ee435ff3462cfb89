import itertools
import re

from dashboard.common import patterns
from dashboard.ledger.models import WorkRecord

NAMES = ["", "a", "A", "ab", "aba", "abab", "a-b", "a%", "a_", "a?", "a[b]", "a\\b", "a*", "é", "a\nb"]
PARTS = ["", "*", "a", "A", "b", "ab", "%", "_", "?", "[b]", "\\", "é"]


def test_python_and_sql_agree_that_only_a_star_is_special(source):
    WorkRecord.objects.bulk_create(
        WorkRecord(source=source, digest=n, namespace=name, seen_at=0) for n, name in enumerate(NAMES)
    )
    for pattern in {a + b + c for a, b, c in itertools.product(["", "*", "a", "a*"], PARTS, ["", "*", "*b", "*a"])}:
        expression = ".*".join(map(re.escape, pattern.split("*")))
        expected = {name for name in NAMES if re.fullmatch(expression, name, re.DOTALL)}
        assert {name for name in NAMES if patterns.matches(pattern, name)} == expected, pattern
        found = WorkRecord.objects.filter(patterns.matching("namespace", pattern))
        assert {work.namespace for work in found} == expected, pattern
