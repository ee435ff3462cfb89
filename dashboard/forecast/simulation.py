"""Estimates by running the queue forward many times, each with run times drawn from history."""

from bisect import bisect_left
from collections import Counter
from functools import cached_property
from itertools import accumulate
from operator import lt
from typing import NamedTuple

import numpy as np

from dashboard.forecast.run_times import EVERY_JOB, RunTimes
from dashboard.forecast.scene import JobKey, Scene
from dashboard.forecast.survival import SHARES, Floats
from dashboard.simulate.model import Copy, Requirement
from dashboard.simulate.simulator import simulate

MOST_QUEUED = 2000  # Only this many copies from the front of a queue are simulated.
MOST_ARRIVALS = 400  # A round has at most this many later arrivals.
REPLAYED_ARRIVALS = 1000  # Those are taken from among this many of the latest.
FEWEST_ROUNDS, MOST_ROUNDS = 6, 60
NEVER = 1e12
LONGEST_HANDOVER = 10  # Unless its history shows otherwise, a scheduler uses free room within this many seconds.


class Arrival(NamedTuple):
    time: float
    job: JobKey
    requirement: Requirement


class SimulatedEstimates(NamedTuple):
    remaining: Floats  # Each waiter has a row of p50 and p90 in seconds from now, which is NaN without an estimate.
    runs: int  # The run times were drawn from this many past runs.
    pace: list[float] | None = None  # These are p50 and p90 of the seconds that the queue takes for each copy.


class Simulations:
    """Holds what the simulations of one scene share."""

    def __init__(self, scene: Scene) -> None:
        self.scene = scene
        # A fixed seed keeps an estimate from jumping when it is made again and nothing has changed.
        self.random = np.random.default_rng(0)
        unfinished = (stint for stint in scene.stints if stint.ended_at is None)
        self.running = [stint for stint in unfinished if stint.host is not None or not stint.requirement.room]
        self.hosts = scene.hosts
        if scene.unsized:
            held = Counter(stint.host for stint in self.running)
            self.hosts = [host._replace(room=(held[n] or host.room[0],)) for n, host in enumerate(scene.hosts)]
        history = [stint for stint in (*scene.stints, *scene.older_stints) if stint.typical]
        self.run_times = RunTimes(
            (stint.job, stint.requirement, stint.ended_at - stint.began_at)
            for stint in history
            if stint.ended_at is not None
        )
        self.start_times = RunTimes(
            (stint.job, stint.requirement, stint.started_at - stint.began_at) for stint in history if stint.started_at
        )
        self.queued: list[Arrival] = []
        self.firsts: list[int] = []  # This is the position of each simulated waiter's first copy.
        for waiter in scene.waiters:
            if room := MOST_QUEUED - len(self.queued):
                self.firsts.append(len(self.queued))
                self.queued += [Arrival(0, waiter.job, waiter.requirement)] * min(waiter.copies, room)

    @cached_property
    def borrows_run_times(self) -> bool:
        """Says whether the run time of any copy that runs or waits is drawn from those of other jobs."""
        copies = {(copy.job, copy.requirement) for copy in self.queued[:-1]}
        copies |= {(stint.job, stint.requirement) for stint in self.running if not stint.endless}
        return any(self.run_times.kind_for(*copy) == EVERY_JOB for copy in copies)

    def remaining(self, effort: int, *, in_order: bool = False) -> SimulatedEstimates:
        """Simulates about `effort` copies in all, over as many rounds as that allows."""
        scene, running, queued = self.scene, self.running, self.queued
        remaining = np.full((len(scene.waiters), 2), np.nan)
        if not queued or not (self.run_times or self.start_times):
            return SimulatedEstimates(remaining, 0)
        past, period = self.overtakers(in_order=in_order)
        present = len(running) + len(queued)
        arriving = min(MOST_ARRIVALS, 20 * present) if past and period > 0 else 0
        rounds = int(np.clip(effort // (present + arriving), FEWEST_ROUNDS, MOST_ROUNDS))
        subjects = [(stint.job, stint.requirement, scene.now - stint.began_at) for stint in running]
        subjects += [(arrival.job, arrival.requirement, 0) for arrival in (*queued, *past)]
        holds = self.run_times.draw(subjects, rounds, self.random)
        holds[:, [column for column, stint in enumerate(running) if stint.endless]] = np.inf
        handovers = self.handovers()
        holds += self.random.choice(handovers, holds.shape)
        starts = np.zeros(holds.shape)
        if any(limit.until_started for limit in scene.limits):
            starts = self.start_times.draw(subjects, rounds, self.random)
            starts[:, [column for column, stint in enumerate(running) if stint.started_at]] = 0
            holds = np.maximum(holds - np.minimum(starts, NEVER), 0)
        times = np.empty((rounds, len(queued)))
        for number in range(rounds):
            hold, start = holds[number].tolist(), starts[number].tolist()
            copies = [Copy(s.requirement, 0, hold[n], start[n], s.host, True) for n, s in enumerate(running)]
            copies += [Copy(a.requirement, 0, hold[n], start[n]) for n, a in enumerate(queued, len(running))]
            copies += [
                Copy(past[n].requirement, time, hold[present + n], start[present + n])
                for n, time in self.replay(past, period, arriving)
            ]
            timetable = simulate(self.hosts, copies, scene.limits, in_order=in_order, first=present)
            times[number] = timetable.granted_at[len(running) : present]
        bounds = np.quantile(np.minimum(times, NEVER), SHARES, axis=0, method="weibull").T
        bounds[bounds[:, 1] > NEVER / 1000] = np.nan
        remaining[: len(self.firsts)] = bounds[self.firsts]
        started = bounds[~np.isnan(bounds[:, 0])]
        pace = (started.max(axis=0) / len(started)).tolist() if started.any() else None
        if pace:
            places = [*accumulate((waiter.copies for waiter in scene.waiters), initial=1)][len(self.firsts) : -1]
            remaining[len(self.firsts) :] = np.outer(places, pace)
        # Work that has long had room and still waits is held by something that the simulation does not know of.
        last_end = max((stint.ended_at or 0 for stint in scene.stints), default=0)
        idle = scene.now - np.maximum([waiter.stalled_at for waiter in scene.waiters], last_end)
        remaining[(remaining[:, 1] == 0) & (idle > max(3 * handovers.max(), LONGEST_HANDOVER))] = np.nan
        runs = max(len(self.run_times), len(self.start_times))
        return SimulatedEstimates(remaining, runs, pace)

    def overtakers(self, *, in_order: bool) -> tuple[list[Arrival], float]:
        """Returns the latest arrivals that could pass something that waits now, and the seconds that they cover."""
        scene = self.scene
        waiting = {waiter.requirement for waiter in scene.waiters}
        lowest = min(requirement.priority for requirement in waiting)
        fair = any(limit.fair for limit in scene.limits)
        rooms = {requirement.room for requirement in waiting}
        largest = [max(amounts) for amounts in zip(*rooms, strict=True)]
        arrivals = [
            Arrival(stint.began_at if stint.wanted_at is None else stint.wanted_at, stint.job, stint.requirement)
            for stint in scene.stints
            if not stint.endless
        ]
        for waiter in scene.waiters:
            arrivals += [Arrival(waiter.wanted_at, waiter.job, waiter.requirement)] * min(waiter.copies, 20)
        passing = {
            requirement
            for requirement in {arrival.requirement for arrival in arrivals}
            if requirement.priority > lowest
            or (fair and requirement.limits)
            or (not in_order and any(map(lt, requirement.room, largest)))
        }
        latest = sorted(arrivals, key=lambda arrival: arrival.time)[-REPLAYED_ARRIVALS:]
        return [arrival for arrival in latest if arrival.requirement in passing], scene.now - latest[0].time

    def replay(self, past: list[Arrival], period: float, count: int) -> list[tuple[int, float]]:
        """Plays past arrivals again from a random moment, in a loop. Returns each one's position and time from now."""
        moment = self.scene.now - self.random.random() * period
        first = bisect_left(past, moment, key=lambda arrival: arrival.time)
        laps_and_positions = (divmod(n, len(past)) for n in range(first, first + count))
        return [(n, min(past[n].time, self.scene.now) + lap * period - moment) for lap, n in laps_and_positions]

    def handovers(self) -> Floats:
        """Returns the seconds that the scheduler has taken to start a waiting copy after another ended."""
        stints = self.scene.stints
        ends = np.sort([stint.ended_at for stint in stints if stint.ended_at is not None])
        waited = np.array([(s.wanted_at, s.began_at) for s in stints if s.wanted_at is not None]).reshape(-1, 2)
        previous = np.concatenate([[-np.inf], ends])[np.searchsorted(ends, waited[:, 1], "right")]
        gaps = np.sort((waited[:, 1] - previous)[previous > waited[:, 0]])
        # The longest gaps have other causes, such as a node that joined.
        return gaps[: len(gaps) * 3 // 4] if len(gaps) >= 4 else np.zeros(1)
