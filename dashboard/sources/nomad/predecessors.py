"""Explains a copy that is placed, and waits for the allocation that it replaces or preempts."""

from dashboard import facts
from dashboard.facts import Evidence, Explanation, Reason, Verdict
from dashboard.sources.nomad import tasks, wire
from dashboard.sources.nomad.jobs import AllocationState
from dashboard.sources.nomad.wire import NANO
from dashboard.wording import clock_time, duration, listed

STOP_SLACK = 60  # An old copy is overdue this many seconds after its shutdown_delay and kill_timeout have run out.
CONNECT_TIMEOUT = 60  # A client that cannot connect to the old node gives up on the disk within this many seconds.
UNREACHABLE = ("down", "disconnected")


def time_to_stop(old: AllocationState) -> float:
    """Returns the longest that Nomad lets a copy take to stop. Its events outlast a change to the job's settings."""
    events = (event for state in (old.latest.TaskStates or {}).values() for event in state.Events or ())
    longest = max((event.KillTimeout for event in events), default=0)
    if spec := old.group.spec:
        of_tasks = (task.ShutdownDelay + max(task.KillTimeout, longest) for task in spec.Tasks or ())
        longest = (spec.ShutdownDelay or 0) + max(of_tasks, default=0)
    return longest * NANO


def explain_stopping(new: wire.NomadAllocation, old: AllocationState, now: float) -> tuple[Explanation, float | None]:
    """Returns the explanation, and when to check again."""
    before = old.latest
    name = before.Name if before.Namespace == new.Namespace else "the work that it preempts"
    summary = (
        f"Waiting for the copy it replaces: placed on {new.NodeName}, but {name} has not stopped on {before.NodeName}."
    )
    evidence = (Evidence("inferred", f"Allocation {before.ID[:8]} is to stop and still reads {before.ClientStatus}."),)
    due = new.CreateTime * NANO + time_to_stop(old) + STOP_SLACK
    if now < due:
        advice = "Clears when the old copy stops, at the latest after its shutdown_delay and kill_timeout."
        return Explanation(Reason.PREDECESSOR, Verdict.CLEARS, summary, advice, evidence), due
    summary += f" It should have by {clock_time(due - STOP_SLACK)}."
    advice = f"Read the Nomad client's log on {before.NodeName}, and end the old copy's processes there."
    running = [task for task, state in (before.TaskStates or {}).items() if state.State == "running"]
    if cleaning := [task for task in running if tasks.lifecycle_of(before, task).Hook == "poststop"]:
        which = f"task {listed(cleaning)}" if before.Namespace == new.Namespace else "task"
        advice = f"The old copy's poststop {which} still runs, and Nomad gives it no deadline. If it hangs, end it."
    return Explanation(Reason.PREDECESSOR, Verdict.UNKNOWN, summary, advice, evidence), None


def explain_migration(
    new: wire.NomadAllocation, old: wire.NomadAllocation, node: facts.Node | None, now: float
) -> tuple[Explanation, float | None]:
    """Explains a copy that fetches its ephemeral disk from `old` on `node`, and returns when to check again.

    Nomad sends no task event for the transfer, and puts no deadline on it.
    """
    summary = f"Waiting for the copy it replaces: placed on {new.NodeName}, it must copy its disk from {old.NodeName}"
    reasoning = f"The group's ephemeral_disk has migrate = true, and {old.ID[:8]} was on another node."
    skip = "To start with an empty disk, stop the job and run it again. Stopping only the allocation does not help."
    lost = node is not None and node.state in UNREACHABLE
    due = max(new.CreateTime, old.ModifyTime) * NANO + (CONNECT_TIMEOUT if lost else tasks.STUCK_AFTER)
    if node and lost:
        verdict = Verdict.UNKNOWN if now < due else Verdict.NEEDS_ACTION
        summary, advice = f"{summary}, which is {node.state}.", f"Bring {old.NodeName} back. {skip}"
    elif now < due:
        verdict, summary, advice = Verdict.CLEARS, f"{summary}.", "Clears when the disk has been copied."
    else:
        verdict, summary = Verdict.UNKNOWN, f"{summary}, which has taken over {duration(tasks.STUCK_AFTER)}."
        advice = f"Read the Nomad client's log on {new.NodeName}. {skip}"
    explanation = Explanation(Reason.PREDECESSOR, verdict, summary, advice, (Evidence("inferred", reasoning),))
    return explanation, due if now < due else None
