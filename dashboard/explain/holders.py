"""Sums the allocations that are in a need's way by job, as the data from which a summary names them."""

from collections.abc import Collection, Iterable

from dashboard.explain.fit import Lifetime, PlacedAllocation
from dashboard.facts import OtherWork, Room

MOST_NAMED = 3


def largest_holders(
    allocations: Iterable[PlacedAllocation], lacking: Collection[str] = (), decisive: Lifetime | None = None
) -> tuple[OtherWork, ...]:
    """Returns the jobs that hold most of the `lacking` resources, largest first, and then one entry for the rest.

    After the largest, jobs of the `decisive` lifetime are named first, because the verdict depends on them.
    """
    by_job: dict[tuple[str, str, Lifetime], list[PlacedAllocation]] = {}
    for each in allocations:
        by_job.setdefault((each.work.namespace, each.parent or each.work.job, each.lifetime), []).append(each)
    totals = {key: total_of(key[0], key[1], copies, lacking) for key, copies in by_job.items()}
    order = sorted(
        totals, key=lambda key: (*(-getattr(totals[key].room, n) for n in lacking), -totals[key].copies, key)
    )
    named = set(sorted(order, key=lambda key: key != order[0] and key[2] is not decisive)[:MOST_NAMED])
    rest = [each for key in order if key not in named for each in by_job[key]]
    unnamed = [OtherWork("", "", len(rest), room_of(rest, lacking))] if rest else []
    return (*(totals[key] for key in order if key in named), *unnamed)


def total_of(namespace: str, job: str, copies: list[PlacedAllocation], lacking: Collection[str]) -> OtherWork:
    stuck = copies[0].stuck[0] if copies[0].stuck and all(each.stuck for each in copies) else None
    overdue = all(each.claim.overdue and not each.stopping for each in copies)
    return OtherWork(namespace, job, len(copies), room_of(copies, lacking), copies[0].claim.kind, stuck, overdue)


def room_of(copies: list[PlacedAllocation], lacking: Collection[str]) -> Room:
    return Room(**{name: sum(getattr(each.claim.room, name) for each in copies) for name in lacking})
