"""Counts the devices that a node can give to a need. As in Nomad, one vendor/type/model must meet each request."""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from dashboard.wording import counted


class DeviceDemand(NamedTuple):
    """A demand gathers a need's requests for one kind of device, which is `type`, `vendor/type` or a whole name."""

    kind: str
    total: int
    earlier: tuple[int, ...]  # These are the sizes of all its requests but the smallest, largest first.
    smallest: int
    wanted: str


@lru_cache(maxsize=1024)
def demands_of(requests: tuple[tuple[str, int], ...]) -> tuple[DeviceDemand, ...]:
    by_kind: dict[str, list[int]] = {}
    for kind, count in requests:
        if count > 0:
            by_kind.setdefault(kind, []).append(count)
    demands = []
    for kind, sizes in by_kind.items():
        *earlier, smallest = sorted(sizes, reverse=True)
        noun = "identical device" if smallest > 1 and not earlier and kind.count("/") < 2 else "device"
        wanted = f"{counted(sum(sizes), noun)} of kind {kind}"
        demands.append(DeviceDemand(kind, sum(sizes), tuple(earlier), smallest, wanted))
    return tuple(demands)


def counts_by_model(kind: str, devices: Mapping[str, int]) -> list[int]:
    if "/" in kind:
        return [count for device, count in devices.items() if f"{device}/".startswith(f"{kind}/")]
    return [count for device, count in devices.items() if device.split("/")[1] == kind]


def available(kind: str, earlier: tuple[int, ...], devices: Mapping[str, int]) -> int:
    """Returns what a demand's earlier requests take, plus the most that one model then has for the next request."""
    counts, taken = counts_by_model(kind, devices), 0
    for size in earlier:
        tightest = min((count for count in counts if count >= size), default=None)
        if tightest is None:
            break
        counts[counts.index(tightest)] -= size
        taken += size
    return taken + max(counts, default=0)


def usable(kind: str, smallest: int, devices: Mapping[str, int]) -> int:
    """Counts the devices that many copies could use, leaving out each model's remainder that meets no request."""
    return sum(count - count % smallest for count in counts_by_model(kind, devices))
