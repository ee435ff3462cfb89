"""Converts a Nomad allocation into an `Allocation` fact, and works out when its present state began."""

from dashboard import facts
from dashboard.client.job_parts import GATE
from dashboard.facts import Outcome
from dashboard.sources.nomad import failures, tasks, wire
from dashboard.sources.nomad.jobs import AllocationState
from dashboard.sources.nomad.wire import NANO

OUTCOMES = {"complete": Outcome.SUCCEEDED, "failed": Outcome.FAILED, "lost": Outcome.LOST}


def start_time(allocation: wire.NomadAllocation, mains: dict[str, wire.TaskState]) -> float | None:
    """Returns when the main tasks started, but never a time before the placement.

    Tasks are timed by the client's clock and placements by the server's, and the two may differ.
    """
    started = tasks.started_at(mains)
    return started and max(started, allocation.CreateTime * NANO)


def ended_fact(placed: AllocationState, mains: dict[str, wire.TaskState]) -> facts.Allocation:
    """Returns the fact for an allocation that is complete, failed or lost."""
    allocation = placed.latest
    started_at, outcome = start_time(allocation, mains), OUTCOMES[allocation.ClientStatus]
    ends = [wire.seconds(state.FinishedAt) for state in mains.values()]
    last = max(filter(None, ends)) if ends and all(ends) else allocation.ModifyTime * NANO
    time = ended_at = max(last, started_at or allocation.CreateTime * NANO)
    if failures.timed_out(allocation):
        outcome = Outcome.FAILED
    elif allocation.DesiredStatus != "run" and not failures.is_failure(allocation):
        outcome = Outcome.CANCELLED
    # An allocation that ran too briefly to be reported as running stopped waiting when it started.
    if started_at and placed.reported and not placed.start_reported:
        time = started_at
    return allocation_fact(placed, time, started_at, ended_at=ended_at, outcome=outcome)


def unfinished_fact(
    placed: AllocationState, mains: dict[str, wire.TaskState], waiting: facts.Explanation | None, time: float
) -> facts.Allocation:
    """Returns the fact for an allocation that runs or waits. It dates from `time` unless a better time is known."""
    allocation = placed.latest
    started_at = start_time(allocation, mains)
    if waiting is None and started_at and not placed.start_reported:
        time = started_at
    elif waiting and waiting.reason is facts.Reason.STARTING and placed.reported is None and not started_at:
        time = allocation.CreateTime * NANO
    elif placed.unreachable:
        # Its tasks may have kept running, in which case no task event dates its return.
        time = allocation.ModifyTime * NANO
    return allocation_fact(placed, time, started_at, waiting=waiting)


def allocation_fact(
    placed: AllocationState,
    time: float,
    started_at: float | None,
    *,
    waiting: facts.Explanation | None = None,
    ended_at: float | None = None,
    outcome: Outcome | None = None,
) -> facts.Allocation:
    allocation = placed.latest
    placed_at = allocation.CreateTime * NANO
    return facts.Allocation(
        work=placed.group.work,
        key=allocation.ID,
        node=allocation.NodeID,
        time=max(time, placed_at),
        placed_at=placed_at,
        waiting=waiting,
        wanted_at=placed.wanted_at,
        started_at=started_at,
        ended_at=ended_at,
        outcome=outcome,
        label=allocation.ID[:8],
        claim=placed.claim,
        stopping_unstarted=not (waiting or started_at or ended_at),
        gated=GATE in (allocation.TaskStates or ()),
    )
