"""Counts how many were starting on a node together."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from django.db.models import F

from dashboard.delays.models import Sample

Reach = dict[int, tuple[float, float]]  # For each node, the time within which its starts have changed.
TOGETHER = 600  # Nodes whose changes begin in the same stretch of this many seconds are read in one query.


def reach_of(samples: Iterable[Sample]) -> Reach:
    reach: Reach = {}
    for sample in samples:
        since, until = reach.get(sample.node_id, (sample.started_at, sample.started_at))
        reach[sample.node_id] = min(since, sample.started_at - sample.starting), max(until, sample.started_at)
    return reach


def overlapping(reach: Reach) -> Iterator[Sample]:
    """Every stored sample that was starting within the reach, and perhaps a few more."""
    groups = defaultdict(list)
    for node, (since, _) in reach.items():
        groups[since // TOGETHER * TOGETHER].append(node)
    for since, nodes in groups.items():
        until = max(reach[node][1] for node in nodes)
        yield from Sample.objects.filter(node__in=nodes, started_at__gte=since, started_at__lte=F("starting") + until)


def recount(samples: Sequence[Sample], reach: Reach) -> None:
    """Sets the crowd of each sample whose halfway point is within the reach, whatever order they came in.

    Halfway, and not the peak, since a long start would see a higher peak merely by being long.
    """
    by_node = defaultdict(list)
    for sample in samples:
        by_node[sample.node_id].append(sample)
    for node, neighbours in by_node.items():
        since, until = reach[node]
        begins = sorted(sample.started_at - sample.starting for sample in neighbours)
        ends = sorted(sample.started_at for sample in neighbours)
        for sample in neighbours:
            halfway = sample.started_at - sample.starting / 2
            if since <= halfway <= until:
                instant = halfway >= sample.started_at
                sample.crowd = bisect_right(begins, halfway) - bisect_right(ends, halfway) + instant
