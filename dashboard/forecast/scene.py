"""Defines what an estimate is made from: one queue at one time, with its history."""

from collections.abc import Sequence
from typing import NamedTuple

from dashboard.simulate.model import Host, Requirement, SlotLimit


class JobKey(NamedTuple):
    namespace: str
    family: str  # This is the job, or the job that it was dispatched from.
    name: str


class Waiter(NamedTuple):
    """A waiter is an open wait, with the copies that have yet to be placed or granted."""

    id: int
    job: JobKey
    requirement: Requirement
    wanted_at: float
    stalled_at: float  # None of its copies has left the queue since this time.
    copies: int = 1
    endless: bool = False  # Once placed, its copies run until someone stops them.


class Stint(NamedTuple):
    """A stint is the time for which one copy holds room or a slot."""

    work: int
    job: JobKey
    requirement: Requirement
    wanted_at: float | None
    began_at: float
    ended_at: float | None
    host: int | None = None
    started_at: float | None = None  # This is needed only where a limit counts starting copies.
    endless: bool = False  # It runs until someone stops it.
    typical: bool = True  # Its length says how long such work runs, which that of a lost copy does not.


class Spell(NamedTuple):
    """A spell is a past stretch of waiting, which ended when a copy left the queue."""

    job: JobKey
    requirement: Requirement
    since: float
    until: float


class Scene(NamedTuple):
    now: float
    waiters: Sequence[Waiter]  # These are in the order in which they are served, as far as that is known.
    spells: Sequence[Spell] = ()
    stints: Sequence[Stint] = ()  # These are the running copies and the latest that have ended.
    hosts: Sequence[Host] = ()
    limits: Sequence[SlotLimit] = ()
    older_stints: Sequence[Stint] = ()  # These give run times for jobs that run too seldom to be among the latest.
    # Sizes are not known. Work waits, so each host is taken to be full, with a slot for each copy that it holds now.
    unsized: bool = False


def spells_of(stints: Sequence[Stint]) -> list[Spell]:
    """Returns the time that each copy waited after it was wanted and its work's previous copy was placed."""
    spells, last_placed = [], dict[int, float]()
    for stint in sorted(stints, key=lambda stint: stint.began_at):
        if stint.wanted_at is not None:
            since = max(stint.wanted_at, last_placed.get(stint.work, 0))
            if stint.began_at > since:
                spells.append(Spell(stint.job, stint.requirement, since, stint.began_at))
        last_placed[stint.work] = stint.began_at
    return spells


def as_it_was(scene: Scene, time: float) -> tuple[Scene, dict[int, float | None]]:
    """Returns what was known at an earlier time, and when each of the waiters of that time was placed, if it was."""
    stints = [
        stint if stint.ended_at is None or stint.ended_at <= time else stint._replace(ended_at=None)
        for stint in scene.stints
        if stint.began_at <= time
    ]
    last_placed = {stint.work: stint.began_at for stint in sorted(stints, key=lambda stint: stint.began_at)}
    queued: dict[int, list[Stint]] = {}
    for stint in scene.stints:
        if stint.wanted_at is not None and stint.wanted_at <= time < stint.began_at:
            queued.setdefault(stint.work, []).append(stint)
    waiters, outcomes = [], dict[int, float | None]()
    for number, copies in enumerate(queued.values()):
        first = min(copies, key=lambda stint: stint.began_at)
        wanted_at = first.wanted_at or 0
        stalled_at = max(wanted_at, last_placed.get(first.work, 0))
        waiters.append(Waiter(-1 - number, first.job, first.requirement, wanted_at, stalled_at, len(copies)))
        outcomes[-1 - number] = first.began_at
    for waiter in scene.waiters:
        if waiter.stalled_at <= time:
            waiters.append(waiter)
            outcomes[waiter.id] = None
    waiters.sort(key=lambda waiter: (-waiter.requirement.priority, waiter.wanted_at))
    spells = [spell for spell in scene.spells if spell.until <= time]
    older = [stint for stint in scene.older_stints if stint.ended_at and stint.ended_at <= time]
    return scene._replace(now=time, waiters=waiters, spells=spells, stints=stints, older_stints=older), outcomes
