"""Counts how often in a row a task or a copy has failed."""

from itertools import pairwise

from dashboard.sources.nomad import wire
from dashboard.sources.nomad.wire import NANO
from dashboard.sources.retries import SHORT_RUN, Repeats


def restarts(state: wire.TaskState) -> Repeats:
    """Counts a task's latest failures. A restart with no delay was asked for, and is not one of them."""
    causes: list[str] = []
    started, cause, total = None, wire.NomadTaskEvent(), state.Restarts
    for event in state.Events or ():
        if event.Type == "Started":
            started = event.Time
        elif event.Type in ("Restarting", "Not Restarting"):
            asked_for = event.Type == "Restarting" and not event.StartDelay
            if asked_for or (started and (event.Time - started) * NANO > SHORT_RUN):
                causes, total = [], 0
            if cause.Type and not asked_for:  # The cause of the oldest restart may no longer be listed.
                causes.append(cause.DisplayMessage)
            started = None
        elif event.Type != "Alloc Unhealthy":
            cause = event
    alike = next((count for count, text in enumerate(reversed(causes)) if text != causes[-1]), len(causes))
    # Nomad keeps only ten events, which show three tries, but it counts every restart.
    return Repeats(max(total, alike), max(total, alike)) if alike == len(causes) >= 3 else Repeats(len(causes), alike)


def reschedules(failed: wire.NomadAllocation) -> Repeats:
    """Counts the latest failures of a copy, across the allocations that it has had."""
    own = max((restarts(state) for state in (failed.TaskStates or {}).values() if state.Failed), default=Repeats(1, 1))
    times = max(own.times, 1)
    moves = (failed.RescheduleTracker and failed.RescheduleTracker.Events) or []
    for later, earlier in pairwise([wire.Reschedule(failed.ModifyTime), *reversed(moves)]):
        if (later.RescheduleTime - later.Delay - earlier.RescheduleTime) * NANO > SHORT_RUN:
            break
        times += 1
    return Repeats(times, own.alike)
