"""Keeps how many copies a wait had over time, in its column `counts_json`.

The column is a list of [until, copies], which runs from the wait's `since` to its `counted_at`. A whole number of
copies is exact, and a float is a mean. An empty column stands for one such item, which `lost` gives. Most waits keep
one count throughout and so need nothing more, and the first release stored no more than that for any wait.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import msgspec

# The column is rewritten with each change. Past this length, about 10,000 changes, its older part is merged into means.
LONGEST = 250_000
MERGED_STEPS = 2000
SHORTEST_WAIT = 0.001  # Dividing by fewer seconds than this would magnify the rounding of Unix times.
COLUMNS = ("since", "counted_at", "ended_at", "count", "lost", "counts_json")

Step = tuple[float, int | float]
decode = msgspec.json.Decoder(list[Step]).decode


def steps_of(wait: Any) -> list[Step]:
    """Takes anything that has `COLUMNS` as attributes."""
    if wait.counts_json:
        return decode(wait.counts_json)
    if (length := wait.counted_at - wait.since) <= 0:
        return []
    steady = length < SHORTEST_WAIT or abs(wait.lost / length - wait.count) < 1e-6
    return [(wait.counted_at, wait.count if steady else wait.lost / length)]


def spans_of(wait: Any, since: float, until: float) -> Iterator[tuple[float, float, int | float]]:
    """Yields the start, end and copies of each span with one count, cut to the time from `since` to `until`."""
    start, steps = wait.since, steps_of(wait)
    if wait.ended_at is None:
        steps.append((until, wait.count))
    for end, copies in steps:
        if (first := max(start, since)) < (last := min(end, until)):
            yield first, last, copies
        start = end


def with_step(wait: Any, until: float) -> str:
    """Returns the column as it is once the wait's present count has lasted from `counted_at` to `until`."""
    earlier = wait.counts_json or msgspec.json.encode(steps_of(wait)).decode()
    text = f"{earlier[:-1]}{',' if len(earlier) > 2 else ''}[{float(until)!r},{wait.count}]]"
    return text if len(text) <= LONGEST else msgspec.json.encode(merged(wait.since, decode(text))).decode()


def merged(since: float, steps: list[Step]) -> list[Step]:
    """Replaces all but the newest steps with means over equal lengths of time. The time lost stays the same."""
    older, newer = steps[:-MERGED_STEPS], steps[-MERGED_STEPS:]
    width = (older[-1][0] - since) / MERGED_STEPS
    result: list[Step] = []
    for _, group in groupby(older, key=lambda step: (step[0] - since) // width):
        start = end = result[-1][0] if result else since
        lost, members = 0.0, list(group)
        for until, copies in members:
            lost, end = lost + copies * (until - end), until
        result.append((end, lost / (end - start) if len(members) > 1 else members[0][1]))
    return result + newer
