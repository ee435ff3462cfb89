"""Works out what an allocation is doing from the states of its tasks.

`ClientStatus` does not say: it is `running` while only a prestart task runs, and `pending` during a restart's back-off.
"""

import shlex
from itertools import pairwise

from dashboard.client.job_parts import GATE
from dashboard.facts import Evidence, Explanation, Reason, Verdict
from dashboard.sources.nomad import repeats, wire
from dashboard.sources.nomad.wire import NANO
from dashboard.sources.scrub import scrubbed
from dashboard.wording import clock_time, duration, listed

STUCK_AFTER = 300  # An allocation in setup counts as stuck after this many seconds without a task event.
# Any other step is overdue after this many times the job's usual start, or after LONG_STEP if that is not known.
OVERDUE_FACTOR = 3
LONG_STEP = 600
SHORTEST_OVERDUE = 180  # Docker reports a pull's progress only every two minutes.
SETTING_UP = {"Received": "its node has received it", "Task Setup": "setting up its task"}
STEPS = SETTING_UP | {"Downloading Artifacts": "downloading artifacts"}
LIKELY_TO_FAIL = "Another try is likely to fail too. Read the task's log, and mend the cause."
NO_EVENT = wire.NomadTaskEvent()
MAIN = wire.Lifecycle()


def lifecycle_of(allocation: wire.NomadAllocation, task: str) -> wire.Lifecycle:
    resources = allocation.AllocatedResources
    return (resources.TaskLifecycles.get(task) if resources and resources.TaskLifecycles else None) or MAIN


def main_tasks(allocation: wire.NomadAllocation) -> dict[str, wire.TaskState]:
    return {
        name: state for name, state in (allocation.TaskStates or {}).items() if not lifecycle_of(allocation, name).Hook
    }


def last_event(state: wire.TaskState) -> wire.NomadTaskEvent:
    return state.Events[-1] if state.Events else NO_EVENT


def restart_signal_before(state: wire.TaskState, event: wire.NomadTaskEvent | None) -> wire.NomadTaskEvent | None:
    """Returns the restart signal that caused this exit, such as one from a failing health check, if there was one."""
    pairs = pairwise(state.Events or ())
    before = next((earlier for earlier, later in pairs if later is event and later.Type == "Terminated"), NO_EVENT)
    return before if before.Type == "Restart Signaled" else None


def started_at(mains: dict[str, wire.TaskState]) -> float | None:
    """Returns when the last of the main tasks first ran. A restart overwrites `StartedAt`, so events are preferred."""
    latest = None
    for state in mains.values():
        first = next((event.Time * NANO for event in state.Events or () if event.Type == "Started"), None)
        if (first := first or wire.seconds(state.StartedAt)) is None:
            return None
        latest = max(first, latest or first)
    return latest


def setup_not_begun(allocation: wire.NomadAllocation) -> bool:
    return all(last_event(state).Type in ("", "Received") for state in (allocation.TaskStates or {}).values())


def delays_main_tasks(allocation: wire.NomadAllocation, task: str, state: wire.TaskState) -> bool:
    """Says whether a task delays the main tasks, which wait for a prestart task to end or for a sidecar to start."""
    lifecycle = lifecycle_of(allocation, task)
    return (
        lifecycle.Hook == "prestart" and state.State != "dead" and not (lifecycle.Sidecar and state.State == "running")
    )


def why_not_running(
    allocation: wire.NomadAllocation, mains: dict[str, wire.TaskState], now: float, usual: float | None
) -> tuple[Explanation | None, float, float | None]:
    """Returns the explanation, the time from which it applies, and when to check again if no event arrives.

    `usual` is how long the job's recent starts took.
    """
    placed_at, node = allocation.CreateTime * NANO, allocation.NodeName
    pending = {name: state for name, state in mains.items() if state.State == "pending"}
    if mains and not pending:
        return None, max(last_event(state).Time for state in mains.values()) * NANO, None
    first_start = not any(state.StartedAt for state in pending.values()) or started_at(pending) is None
    states = allocation.TaskStates or {}
    before = {
        name: state for name, state in states.items() if first_start and delays_main_tasks(allocation, name, state)
    }
    latest, task = NO_EVENT, ""
    for name, state in (before | pending).items():
        event = last_event(state)
        if state.Paused in ("scheduled_pause", "force_pause"):
            return explain_pause(allocation, name, state), event.Time * NANO, None
        if event.Type == "Restarting" and state.State == "pending":
            return explain_restart_delay(name, state, node), event.Time * NANO, None
        if event.Type == "Template" and event.DisplayMessage.startswith("Missing"):
            return explain_template(name, event, node), event.Time * NANO, None
        if event.Time >= latest.Time:
            latest, task = event, name
    last_event_at = latest.Time * NANO or placed_at
    evidence = (Evidence("scheduler", f"{task}: {scrubbed(latest.DisplayMessage)}", last_event_at),) if task else ()
    running = [name for name, state in before.items() if state.State == "running"]
    recheck_at: float | None = last_event_at + (
        LONG_STEP if usual is None else max(OVERDUE_FACTOR * usual, SHORTEST_OVERDUE)
    )
    if running and latest.Type in ("Started", "Received"):
        step = f"waiting for prestart task {listed(running)}"
        recheck_at = None if GATE in running else recheck_at  # The gate's own wait says why it is held.
    elif latest.Type in SETTING_UP or not task:
        if now >= last_event_at + STUCK_AFTER:
            return explain_silence(node, evidence), last_event_at, None
        step, recheck_at = (
            SETTING_UP.get(latest.Type, "its node has not reported on it yet"),
            last_event_at + STUCK_AFTER,
        )
    else:
        step = STEPS.get(latest.Type) or scrubbed(latest.DisplayMessage or latest.Type)[:200].rstrip(".")
    # A main task that has run before may well start again, however often it has failed afterwards.
    unproven = [*before.values(), *(state for state in pending.values() if not wire.seconds(state.StartedAt))]
    tries = max((repeats.restarts(state) for state in unproven if state.Restarts), default=None)
    if tries and tries.verdict is not Verdict.CLEARS:
        summary = f"Starting on {node}: {step}.{tries.sentence}"
        return Explanation(Reason.STARTING, tries.verdict, summary, LIKELY_TO_FAIL, evidence), last_event_at, None
    if recheck_at and now >= recheck_at:
        compared = "" if usual is None else f", and its recent starts took about {duration(usual)}"
        summary = f"Starting on {node}: {step}. Nothing has happened since {clock_time(last_event_at)}{compared}."
        advice = "Read that task's log." if running else f"Read the Nomad client's log on {node}."
        return Explanation(Reason.STARTING, Verdict.UNKNOWN, summary, advice, evidence), last_event_at, None
    advice = "Clears when its main tasks run. Many starting at once on a node slow each other down."
    return (
        Explanation(Reason.STARTING, Verdict.CLEARS, f"Starting on {node}: {step}.", advice, evidence),
        last_event_at,
        recheck_at,
    )


def explain_silence(node: str, evidence: tuple[Evidence, ...]) -> Explanation:
    summary = (
        f"Placed on {node}, then silent: no task event for over {duration(STUCK_AFTER)}, and Nomad does not say why."
    )
    advice = f"Read the Nomad client's log on {node}. Stopping the allocation has it placed again."
    return Explanation(Reason.STARTING, Verdict.UNKNOWN, summary, advice, evidence)


def explain_restart_delay(task: str, state: wire.TaskState, node: str) -> Explanation:
    *earlier, restart = state.Events or [NO_EVENT]
    due = (restart.Time + restart.StartDelay) * NANO
    causes = [restart_signal_before(state, event) or event for event in earlier[-1:]]
    evidence = tuple(Evidence("scheduler", f"{task}: {scrubbed(e.DisplayMessage)}", e.Time * NANO) for e in causes)
    cause = f" ({scrubbed(causes[0].DisplayMessage)[:160]})" if causes else ""
    summary = f"Waiting to restart: task {task} stopped{cause}, and starts again on {node} at {clock_time(due)}."
    advice = "Clears at that time. If it keeps happening, read the task's log."
    if (tries := repeats.restarts(state)).verdict is not Verdict.CLEARS:
        advice = LIKELY_TO_FAIL
    return Explanation(Reason.RETRY_DELAY, tries.verdict, summary + tries.sentence, advice, evidence, due_at=due)


def explain_pause(allocation: wire.NomadAllocation, task: str, state: wire.TaskState) -> Explanation:
    where, target = f"task {task} on {allocation.NodeName}", shlex.join([allocation.ID[:8], task])
    if state.Paused == "force_pause":
        advice = f"To return it to its schedule, run: nomad alloc pause -state=scheduled {target}"
        return Explanation(Reason.PAUSED, Verdict.NEEDS_ACTION, f"Paused: someone has paused {where}.", advice)
    advice = f"Clears when its schedule next starts it. To start it now, run: nomad alloc pause -state=run {target}"
    return Explanation(Reason.PAUSED, Verdict.CLEARS, f"Paused: {where} is outside the hours of its schedule.", advice)


def explain_template(task: str, event: wire.NomadTaskEvent, node: str) -> Explanation:
    message = scrubbed(event.DisplayMessage)
    summary = f"A template is blocked: task {task} on {node} waits for {message.removeprefix('Missing:').strip()}."
    advice = "Create that variable, key or secret, or let the job's policy read it."
    evidence = (Evidence("scheduler", message, event.Time * NANO),)
    return Explanation(Reason.TEMPLATE, Verdict.NEEDS_ACTION, summary, advice, evidence)


def explain_unreachable(node: str, group: wire.Group | None) -> Explanation:
    summary = f"Its node is unreachable: {node} is disconnected, and the copy there has not been replaced."
    advice = "It may still be running. Bring the node back, or stop the allocation to have it replaced."
    if group and (group.PreventRescheduleOnLost or (group.Disconnect and group.Disconnect.Replace is False)):
        setting = "disconnect.replace = false" if group.Disconnect else "prevent_reschedule_on_lost"
        summary = f"Its node is unreachable: {node} is disconnected, and {setting} holds the copy until it is back."
        advice = (
            "It may still be running. Bring the node back, or raise the group's count to start another copy. "
            "Stopping the allocation does nothing."
        )
    return Explanation(Reason.NODE_UNREACHABLE, Verdict.UNKNOWN, summary, advice)
