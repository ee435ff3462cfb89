"""Counts how many allocations were starting on a node at the same time, which is stored as `Sample.crowd`."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from math import inf

from django.db import connection

from dashboard.delays.models import CROWD_CLASSES, SLOW, Sample
from dashboard.ledger.bulk import batches

# This maps a node's id to the disjoint time spans in which its starts have changed.
NodeSpans = dict[int, list[tuple[float, float]]]
Start = tuple[float, float]  # The parts are a sample's `started_at` and `starting`.
CLASS_VALUES = (*CROWD_CLASSES, CROWD_CLASSES[-1] + 1)
# CROSS JOIN makes SQLite keep this join order. The second SELECT is written so that only the index of slow starts suits
# it.
OVERLAPPING = f"""
    SELECT id, node_id, started_at, starting, crowd FROM reach CROSS JOIN {Sample._meta.db_table}
    WHERE node_id = node AND started_at >= since AND started_at <= until + {SLOW} AND started_at - starting <= until
    UNION
    SELECT id, node_id, started_at, starting, crowd FROM reach CROSS JOIN {Sample._meta.db_table}
    WHERE node_id = node AND starting > {SLOW} AND started_at - until > 0 AND started_at - starting <= until
"""


def spans_of(samples: Iterable[Sample]) -> NodeSpans:
    """Returns the spans in which these samples were starting. Close spans are merged, so few rows are read twice."""
    node_spans: NodeSpans = defaultdict(list)
    for node, since, until in sorted((s.node_id, s.started_at - s.starting, s.started_at) for s in samples):
        spans = node_spans[node]
        if spans and since <= spans[-1][1] + SLOW:
            spans[-1] = spans[-1][0], max(spans[-1][1], until)
        else:
            spans.append((since, until))
    return node_spans


def overlapping(node_spans: NodeSpans) -> set[tuple[int, int, float, float, int]]:
    """Returns the id, node, `started_at`, `starting` and `crowd` of each sample that was starting in these spans."""
    found = set()
    with connection.cursor() as cursor:
        for batch in batches([(node, *span) for node, spans in node_spans.items() for span in spans]):
            placeholders = ", ".join(["(%s, %s, %s)"] * len(batch))
            cursor.execute(
                f"WITH reach (node, since, until) AS (VALUES {placeholders}) {OVERLAPPING}", list(chain(*batch))
            )
            found.update(cursor.fetchall())
    return found


class NodeStarts:
    """Holds the times at which one node's allocations began and finished starting."""

    def __init__(self, starts: Sequence[Start]) -> None:
        self.begins = sorted(started_at - starting for started_at, starting in starts)
        self.ends = sorted(started_at for started_at, _ in starts)

    def crowd(self, started_at: float, starting: float) -> int:
        """Returns how many allocations were starting halfway through this start, rounded up to a class.

        The peak is not used, because a long start would see a higher peak merely by being long.
        """
        halfway = started_at - starting / 2
        instant = halfway >= started_at
        crowd = bisect_right(self.begins, halfway) - bisect_right(self.ends, halfway) + instant
        return CLASS_VALUES[bisect_left(CROWD_CLASSES, crowd)]


def recount(withdrawn: Sequence[Sample], new: Sequence[Sample]) -> dict[int, int]:
    """Sets `crowd` on each new sample, and returns the new `crowd` of each stored sample that must change, by id.

    Neither the withdrawn nor the new samples are in the database at this point. The result does not depend on the order
    in which samples arrive.
    """
    node_spans = spans_of([*withdrawn, *new])
    stored = overlapping(node_spans)
    by_node = defaultdict(list)
    for _, node, started_at, starting, _ in stored:
        by_node[node].append((started_at, starting))
    for sample in new:
        by_node[sample.node_id].append((sample.started_at, sample.starting))
    nodes = {node: NodeStarts(starts) for node, starts in by_node.items()}
    for sample in new:
        sample.crowd = nodes[sample.node_id].crowd(sample.started_at, sample.starting)
    changed = {}
    for pk, node, started_at, starting, before in stored:
        halfway = started_at - starting / 2
        begun = bisect_right(node_spans[node], (halfway, inf))
        if begun and halfway <= node_spans[node][begun - 1][1]:
            changed[pk] = before, nodes[node].crowd(started_at, starting)
    return {pk: crowd for pk, (before, crowd) in changed.items() if crowd != before}
