"""Finds the largest request with which a need that lacks room would be placed."""

from bisect import bisect_left

import numpy as np
from msgspec.structs import replace

from dashboard.explain.assessment import Assessment
from dashboard.explain.fit import Lifetime, Machine, ObstacleKind
from dashboard.explain.occupancy import FREE, Occupancy, as_float
from dashboard.explain.table import Rows
from dashboard.explain.units import RESOURCES, STEPS, Scale, describe_amount
from dashboard.facts import Room
from dashboard.wording import listed


def resizing_advice(assessment: Assessment, *, later: bool) -> str:
    """Says with what request it starts now, and if `later` is set, with what it starts once running work has ended."""
    matcher, asked = assessment.matcher, assessment.need.room
    now = largest_request(assessment, matcher.current_occupancy())
    then = largest_request(assessment, matcher.current_occupancy(after=Lifetime.ENDS)) if later else None
    starts = "should start" if assessment.need.inferred else "starts"
    clauses = [f"{describe_request(now, asked)} it {starts} now"] if now and now != asked else []
    if then and then not in (now, asked):
        clauses.append(f"{describe_request(then, asked)} it {starts} once running work ends")
    return f"With {', and with '.join(clauses)}." if clauses else ""


def describe_request(room: Room, asked: Room) -> str:
    changed = [name for name in RESOURCES if 0 != getattr(room, name) != getattr(asked, name)]
    amounts = listed([describe_amount(name, getattr(room, name)) for name in changed], len(changed))
    return f"{amounts} or less" + (" in place of whole cores" if asked.cores and not room.cores else "")


def largest_request(assessment: Assessment, taken: Occupancy) -> Room | None:
    """Returns the request that is closest to the need's own and has room, or None if no smaller request has."""
    need, matcher, dialect = assessment.need, assessment.matcher, assessment.dialect
    rows = rows_lacking_only_room(assessment, taken)
    kept = np.ones(len(rows))  # This is the share of the request that each node has room for.
    for name in dialect.scale.names:
        if amount := getattr(need.room, name) or (name == "cpu" and need.room.cores):
            free = taken.column(FREE[name]).take(rows)
            asked = matcher.cpu_with_cores(need.room).take(rows) if name == "cpu" else as_float(amount)
            share = np.clip(free / np.maximum(asked, 1), 0.01 * (name == "cores"), 1)
            kept *= share * (free >= min(amount, getattr(dialect.least, name)))
    if not kept.any():
        return None
    room = request_fitting(need.room, taken.machine(int(rows[kept.argmax()])), dialect.scale)
    return shared_request(assessment, rows, taken, room) if room and need.service_copies > 1 else room


def rows_lacking_only_room(assessment: Assessment, taken: Occupancy) -> Rows:
    nodes = assessment.table.present
    for check in (*assessment.when_empty[0], *assessment.matcher.lasting_checks(taken)):
        if not (check.kind in (ObstacleKind.SIZE, ObstacleKind.ROOM) and check.subject):
            nodes = nodes & ~check.failing
    return nodes.nonzero()[0]


def request_fitting(asked: Room, machine: Machine, scale: Scale) -> Room | None:
    shape = machine.node.shape
    free = Room(**{name: max(getattr(shape.room, name) - machine.used[name], 0) for name in scale.names})
    lacking = {name: has for name in scale.names if (has := getattr(free, name)) < getattr(asked, name)}
    room = replace(asked, **{name: has - has % STEPS.get(name, 1) for name, has in lacking.items()})
    if room.cores and shape.core_speed:
        room = replace(room, cores=min(room.cores, (free.cpu - room.cpu) // shape.core_speed))
    if asked.cores and not room.cores:
        cpu = min(free.cpu, asked.cpu + asked.cores * shape.core_speed)
        return replace(room, cpu=cpu) if cpu > asked.cpu else None
    return room


def shared_request(assessment: Assessment, rows: Rows, taken: Occupancy, room: Room) -> Room | None:
    """Lowers one resource of a request that one copy has room for, until all of a service's waiting copies have."""
    wanted, copies = assessment.need.service_copies, assessment.matcher.copies_fitting
    if copies(rows, taken, room) >= wanted:
        return room
    scale, least = assessment.dialect.scale, assessment.dialect.least
    for name in dict.fromkeys((scale.memory, *scale.names)):
        step = STEPS.get(name, 1)
        amounts = range(max(getattr(least, name), step), min(getattr(room, name), 2**31 * step), step)

        def too_much(amount: int, name: str = name) -> bool:
            return copies(rows, taken, replace(room, **{name: amount})) < wanted

        if amounts and not too_much(amounts[0]):
            return replace(room, **{name: amounts[bisect_left(amounts, True, key=too_much) - 1]})
    return None
