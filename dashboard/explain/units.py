"""Names the fields of a `Room` that a scheduler counts in, and formats their amounts."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from msgspec.structs import astuple

from dashboard.facts import Room
from dashboard.wording import counted

MIB = 2**20


class Scale(NamedTuple):
    """A scale names the fields of `Room` by which one scheduler decides whether work fits."""

    cpu: str
    memory: str
    disk: str
    names: tuple[str, ...]
    cpu_unit: str = "MHz"
    memory_unit: str = "MB"  # This is the unit of `Room.memory`, which reports add up.


CLOCK_SCALE = Scale("cpu", "memory", "disk", ("cpu", "memory", "disk", "cores"))
EXACT_SCALE = Scale(
    "millicores", "memory_bytes", "disk_bytes", ("millicores", "memory_bytes", "disk_bytes"), "millicores", "MiB"
)
RESOURCES = {
    "cpu": "CPU",
    "memory": "memory",
    "disk": "disk",
    "cores": "cores",
    "millicores": "CPU",
    "memory_bytes": "memory",
    "disk_bytes": "ephemeral storage",
}
STEPS = {"memory_bytes": MIB, "disk_bytes": MIB}  # Advice gives these amounts in multiples of this size.
SUFFIXES = {"cpu": " MHz", "memory": " MB", "disk": " MB"}


def cpu_of(room: Room) -> int:
    """Returns the CPU in its scheduler's own unit, so it must not be added up across sources."""
    return room.cpu or room.millicores


def total_room(rooms: Iterable[Room]) -> Room:
    return Room(*map(sum, zip(*map(astuple, rooms), strict=True)))


def scale_of(room: Room) -> Scale:
    return EXACT_SCALE if room.millicores or room.memory_bytes or room.disk_bytes else CLOCK_SCALE


def figure(name: object, amount: int) -> str:
    """Formats an amount for a sentence that has just named the resource. Any other subject gets a bare number."""
    if name == "millicores":
        if amount < 1000:
            return counted(amount, "millicore")
        return "1 core" if amount == 1000 else f"{without_zeros(f'{amount // 1000:,}.{amount % 1000:03}')} cores"
    if name in STEPS:
        if 0 < amount < MIB:
            return counted(amount, "byte") if amount < 1024 else f"{amount // 1024:,} KiB"
        return f"{without_zeros(f'{amount / MIB:,.1f}')} MiB"
    return f"{amount:,}{SUFFIXES.get(str(name), '')}"


def without_zeros(decimal: str) -> str:
    return decimal.rstrip("0").rstrip(".")


def in_units(name: object, amount: int) -> str:
    return counted(amount, "core") if name == "cores" else figure(name, amount)


@lru_cache(maxsize=8192)
def describe_amount(name: str, amount: int) -> str:
    return counted(amount, "whole core") if name == "cores" else f"{figure(name, amount)} of {RESOURCES[name]}"
