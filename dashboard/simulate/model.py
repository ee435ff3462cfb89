"""Defines what the simulator takes and returns. Hosts and limits are named by their positions in their lists."""

from math import inf
from typing import NamedTuple

from msgspec import Struct


class Host(NamedTuple):
    """A host is a node that accepts work from `since` to `until`. What it holds at that end runs on."""

    room: tuple[float, ...]  # The dimensions are the caller's choice, and all hosts and requirements share them.
    since: float = -inf
    until: float = inf
    pauses: tuple[tuple[float, float], ...] = ()  # In each of these spans it accepts nothing, and keeps what it holds.


class SlotLimit(NamedTuple):
    """A slot limit holds placed copies at the gate while `most` others have a slot.

    Of a copy's limits that have an order, a fair one overrules one by priority, and else a later one an earlier one.
    """

    most: int
    until_started: bool = False  # A copy frees its slot when it has started, rather than when it ends.
    per_host: bool = False
    hosts: frozenset[int] | None = None  # If this is set, the limit covers only copies on these hosts.
    by_priority: bool = False  # Otherwise the copy that reached the gate first is granted first.
    fair: bool = False  # The namespace that holds the fewest of its slots goes first, and then the highest priority.
    per_namespace: bool = False
    per_job: bool = False


class Requirement(Struct, frozen=True, cache_hash=True):
    """A requirement says what a copy needs in order to start. Copies should share one instance where they can."""

    room: tuple[float, ...] = ()  # A copy that needs no room is given no host, and goes straight to the gate.
    priority: int = 0  # Higher goes first.
    hosts: frozenset[int] | None = None  # None allows any host.
    limits: tuple[int, ...] = ()  # A limit with a filter is listed only by the copies that it matches.
    namespace: str = ""
    job: str = ""


class Copy(NamedTuple):
    """A copy is placed, then granted its slots, then starts for `starts_in` seconds, and then runs for `runs_for`."""

    requirement: Requirement
    arrives_at: float
    runs_for: float  # This is infinite for work that does not end.
    starts_in: float = 0
    host: int | None = None  # If this is set, the copy is put there on arrival whether it fits or not.
    granted: bool = False  # It takes its slots on arrival whether they are free or not.
    preferred: int | None = None  # If the copy need not wait, it takes this host rather than the fullest.


class Timetable(NamedTuple):
    """A timetable has an entry for each copy. A time is infinite if the simulation never reached it."""

    placed_at: list[float]
    granted_at: list[float]
    hosts: list[int | None]
