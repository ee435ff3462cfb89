"""Counts how many were starting on a node together."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from math import inf

from django.db import connection

from dashboard.delays.models import CROWDS, SLOW, Sample
from dashboard.ledger.bulk import batches

Reach = dict[int, list[tuple[float, float]]]  # For each node, the separate spans within which its starts have changed.
Start = tuple[float, float]  # started_at, starting
ROUNDED = (*CROWDS, CROWDS[-1] + 1)
# CROSS JOIN keeps SQLite to this order. The second half is worded so that only the index of slow starts suits it.
OVERLAPPING = f"""
    SELECT id, node_id, started_at, starting, crowd FROM reach CROSS JOIN {Sample._meta.db_table}
    WHERE node_id = node AND started_at >= since AND started_at <= until + {SLOW} AND started_at - starting <= until
    UNION
    SELECT id, node_id, started_at, starting, crowd FROM reach CROSS JOIN {Sample._meta.db_table}
    WHERE node_id = node AND starting > {SLOW} AND started_at - until > 0 AND started_at - starting <= until
"""


def reach_of(samples: Iterable[Sample]) -> Reach:
    """Spans that are close are joined, so that few samples are read for more than one."""
    reach: Reach = defaultdict(list)
    for node, since, until in sorted((s.node_id, s.started_at - s.starting, s.started_at) for s in samples):
        spans = reach[node]
        if spans and since <= spans[-1][1] + SLOW:
            spans[-1] = spans[-1][0], max(spans[-1][1], until)
        else:
            spans.append((since, until))
    return reach


def overlapping(reach: Reach) -> set[tuple[int, int, float, float, int]]:
    """Every stored sample that was starting within the reach."""
    found = set()
    with connection.cursor() as cursor:
        for some in batches([(node, *span) for node, spans in reach.items() for span in spans]):
            marks = ", ".join(["(%s, %s, %s)"] * len(some))
            cursor.execute(f"WITH reach (node, since, until) AS (VALUES {marks}) {OVERLAPPING}", list(chain(*some)))
            found.update(cursor.fetchall())
    return found


class NodeStarts:
    """One node's."""

    def __init__(self, starts: Sequence[Start]) -> None:
        self.begins = sorted(started_at - starting for started_at, starting in starts)
        self.ends = sorted(started_at for started_at, _ in starts)

    def crowd(self, started_at: float, starting: float) -> int:
        """Halfway, and not the peak, since a long start would see a higher peak merely by being long."""
        halfway = started_at - starting / 2
        instant = halfway >= started_at
        crowd = bisect_right(self.begins, halfway) - bisect_right(self.ends, halfway) + instant
        return ROUNDED[bisect_left(CROWDS, crowd)]


def recount(withdrawn: Sequence[Sample], new: Sequence[Sample]) -> dict[int, int]:
    """Sets the crowd of each new sample, and returns those of stored ones that must change, by id.

    Neither kind is stored at this point. The result does not depend on the order in which samples came.
    """
    reach = reach_of([*withdrawn, *new])
    stored = overlapping(reach)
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
        begun = bisect_right(reach[node], (halfway, inf))
        if begun and halfway <= reach[node][begun - 1][1]:
            changed[pk] = before, nodes[node].crowd(started_at, starting)
    return {pk: crowd for pk, (before, crowd) in changed.items() if crowd != before}
