"""Makes up days of work for a cluster, with bursts, priorities and long-tailed run times, and schedules them."""

import heapq
import math
import random
from typing import NamedTuple

from dashboard.forecast.scene import JobKey, Scene, Stint, spells_of
from dashboard.simulate.model import Host, Requirement

DAY = 86_400


class Submission(NamedTuple):
    time: float
    job: JobKey
    requirement: Requirement
    runs_for: float


def submissions(seed, days, hosts, *, load, jobs, typical, spread, sizes, priorities):
    """Each job has a size, a priority and a usual run time. A fifth of the submissions are bursts of up to 15 runs."""
    draw = random.Random(seed)
    kinds = [
        (
            JobKey("default", f"job-{number}", "main"),
            Requirement(draw.choice(sizes), draw.choice(priorities)),
            typical * draw.lognormvariate(0, 0.8),
            spread * draw.uniform(0.3, 1.5),
        )
        for number in range(jobs)
    ]
    weights = [1 / (number + 2) for number in range(jobs)]
    capacity = [sum(column) for column in zip(*(host.room for host in hosts), strict=True)]
    busy = max(
        sum(w * r.room[d] * usual * math.exp(s * s / 2) for w, (_, r, usual, s) in zip(weights, kinds, strict=True))
        / (sum(weights) * capacity[d])
        for d in range(len(capacity))
    )
    rate, time, made = load / busy / (0.8 + 0.2 * 8.5), 0.0, []
    while time < days * DAY:
        time += draw.expovariate(rate * (1 + 0.3 * math.sin(2 * math.pi * time / DAY)))
        job, requirement, usual, its_spread = draw.choices(kinds, weights)[0]
        for number in range(draw.randint(2, 15) if draw.random() < 0.2 else 1):
            made.append(Submission(time + number, job, requirement, usual * draw.lognormvariate(0, its_spread)))
    return sorted(made, key=lambda submission: submission.time)


def schedule(hosts, submitted, choose, *, delay):
    """Runs a scheduler that shares no code with the simulator, and returns a stint for each submission.

    After each arrival and end, `choose` yields the waiting submissions to place, each with its host.
    """
    free, waiting, running, stints = [list(host.room) for host in hosts], [], {}, []
    events = [(submission.time, number, True) for number, submission in enumerate(submitted)]
    while events:
        now, number, arrives = heapq.heappop(events)
        if arrives:
            waiting.append(number)
        else:
            host = running.pop(number).host
            free[host] = [a + b for a, b in zip(free[host], submitted[number].requirement.room, strict=True)]
        for chosen, host in choose(now, submitted, list(waiting), running, free):
            time, job, requirement, runs_for = submitted[chosen]
            waiting.remove(chosen)
            free[host] = [a - b for a, b in zip(free[host], requirement.room, strict=True)]
            running[chosen] = Stint(chosen, job, requirement, time, now + delay, now + delay + runs_for, host)
            stints.append(running[chosen])
            heapq.heappush(events, (running[chosen].ended_at, chosen, False))
    return stints


def like_nomad(now, submitted, waiting, running, free):
    """Goes by priority and then age, and puts whatever fits on the host with the least room left."""
    refused = set()
    for number in sorted(waiting, key=lambda number: -submitted[number].requirement.priority):
        if (room := submitted[number].requirement.room) not in refused:
            fitting = [host for host, left in enumerate(free) if all(a >= b for a, b in zip(left, room, strict=True))]
            if fitting:
                yield number, min(fitting, key=lambda host: free[host][0] + free[host][1])
            else:
                refused.add(room)


def first_come_first_served(now, submitted, waiting, running, free):
    for number in waiting:
        if submitted[number].requirement.room[0] > free[0][0]:
            return
        yield number, 0


def like_slurm(now, submitted, waiting, running, free):
    """Backfills on one machine. It goes by what no event tells: fair share, a cap for each job, and requested times."""

    def requested(number):
        return submitted[number].runs_for * (1.2 + number * 7919 % 40 / 10)

    def share(number):
        return sum(stint.job == submitted[number].job for stint in running.values())

    reserved_at = spare = None
    for number in sorted(waiting, key=lambda n: submitted[n].time + 1800 * share(n) + requested(n) / 4):
        size = submitted[number].requirement.room[0]
        if share(number) >= 8:
            continue
        if size <= free[0][0] and (reserved_at is None or now + requested(number) <= reserved_at or size <= spare):
            if reserved_at is not None and now + requested(number) > reserved_at:
                spare -= size
            yield number, 0
        elif reserved_at is None:
            spare = free[0][0] - size
            for end, room in sorted((s.began_at + requested(n), s.requirement.room[0]) for n, s in running.items()):
                if spare < 0:
                    reserved_at, spare = end, spare + room


def whole_history(hosts, stints):
    """Returns a scene that knows everything. `as_it_was` turns it into what was known at one time."""
    return Scene(math.inf, [], spells_of(stints), stints, hosts)


def build_cluster(seed, days):
    hosts = [Host((16_000.0, 32_000.0))] * 3 + [Host((8000.0, 16_000.0))] * 3
    sizes = [(1000.0, 2000.0), (2000.0, 2000.0), (2000.0, 8000.0), (4000.0, 8000.0), (8000.0, 12_000.0)]
    submitted = submissions(
        seed, days, hosts, load=0.78, jobs=12, typical=400, spread=0.6, sizes=sizes, priorities=(30, 50, 50, 50, 70)
    )
    return whole_history(hosts, schedule(hosts, submitted, like_nomad, delay=0.3))


def supercomputer(seed, days, scheduler=like_slurm, load=0.75):
    hosts, sizes = [Host((128.0,))], [(float(size),) for size in (1, 1, 2, 4, 8, 8, 16, 16, 32, 64)]
    submitted = submissions(
        seed, days, hosts, load=load, jobs=40, typical=1200, spread=1.2, sizes=sizes, priorities=(0,)
    )
    return whole_history(hosts, schedule(hosts, submitted, scheduler, delay=5))
