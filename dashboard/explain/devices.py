"""Counts the devices that a node can give to a need. One model must meet the whole of each request."""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from dashboard.explain.dialect import Dialect


class DeviceDemand(NamedTuple):
    """A demand gathers a need's requests for one kind of device. Several models may be of that kind."""

    kind: str
    total: int
    earlier: tuple[int, ...]  # These are the sizes of all its requests but the smallest, largest first.
    smallest: int
    wanted: str


@lru_cache(maxsize=1024)
def demands_of(requests: tuple[tuple[str, int], ...], dialect: Dialect) -> tuple[DeviceDemand, ...]:
    by_kind: dict[str, list[int]] = {}
    for kind, count in requests:
        if count > 0:
            by_kind.setdefault(kind, []).append(count)
    demands = []
    for kind, sizes in by_kind.items():
        *earlier, smallest = sorted(sizes, reverse=True)
        wanted = dialect.describe_devices(kind, tuple(sizes))
        demands.append(DeviceDemand(kind, sum(sizes), tuple(earlier), smallest, wanted))
    return tuple(demands)


def counts_by_model(kind: str, devices: Mapping[str, int], dialect: Dialect) -> list[int]:
    return [count for model, count in devices.items() if dialect.is_model_of(model, kind)]


def available(kind: str, earlier: tuple[int, ...], devices: Mapping[str, int], dialect: Dialect) -> int:
    """Returns what a demand's earlier requests take, plus the most that one model then has for the next request."""
    counts, taken = counts_by_model(kind, devices, dialect), 0
    for size in earlier:
        tightest = min((count for count in counts if count >= size), default=None)
        if tightest is None:
            break
        counts[counts.index(tightest)] -= size
        taken += size
    return taken + max(counts, default=0)


def usable(kind: str, smallest: int, devices: Mapping[str, int], dialect: Dialect) -> int:
    """Counts the devices that many copies could use, leaving out each model's remainder that meets no request."""
    return sum(count - count % smallest for count in counts_by_model(kind, devices, dialect))
