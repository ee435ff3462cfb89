"""Works out whether and why an allocation failed, from its task events."""

from dashboard import facts
from dashboard.sources.nomad import tasks, wire
from dashboard.sources.nomad.wire import NANO
from dashboard.sources.scrub import scrubbed

KEPT_BY_NOMAD = 10
MAX_EVENTS = 200
TIMED_OUT = "allocation exceeded max_run_duration"
# These events follow the cause of a failure, and a failure's last event is nearly always one of them.
CONSEQUENCE_EVENTS = ("Not Restarting", "Alloc Unhealthy", "Sibling Task Failed", "Killed", "Killing", "Restarting")

SeenEvents = dict[tuple[int, str, str], wire.NomadTaskEvent]


def collect_events(allocation: wire.NomadAllocation, seen: SeenEvents | None) -> SeenEvents | None:
    """Adds an allocation's task events to those seen before, once a task has the ten that Nomad keeps at most."""
    if seen is None and all(len(s.Events or ()) < KEPT_BY_NOMAD for s in (allocation.TaskStates or {}).values()):
        return None
    merged = sorted(((seen or {}) | events_of(allocation)).items(), key=lambda item: item[0])
    return dict(merged[:KEPT_BY_NOMAD] + merged[KEPT_BY_NOMAD:][KEPT_BY_NOMAD - MAX_EVENTS :])


def events_of(allocation: wire.NomadAllocation) -> SeenEvents:
    states = (allocation.TaskStates or {}).items()
    return {(event.Time, task, event.Type): event for task, state in states for event in state.Events or ()}


def failed_tasks(allocation: wire.NomadAllocation) -> list[str]:
    """Returns the names of the failed tasks, in the order in which they failed."""
    states = allocation.TaskStates or {}
    failed = [name for name, state in states.items() if state.Failed]
    return sorted(failed, key=lambda name: (wire.seconds(states[name].FinishedAt) or 0, name))


def cause_event(state: wire.TaskState) -> wire.NomadTaskEvent | None:
    events = state.Events or []
    # If Nomad fails a task itself, as it does for a template error, the task's exit is only a consequence.
    fatal = [event for event in events if event.FailsTask and event.Type != "Not Restarting"]
    causes = [event for event in events if event.Type not in CONSEQUENCE_EVENTS]
    return fatal[0] if fatal else causes[-1] if causes else None


def timed_out(allocation: wire.NomadAllocation) -> bool:
    """Says whether Nomad killed an allocation for its `max_run_duration`, which it then calls `complete`."""
    return allocation.ClientStatus == "complete" and allocation.ClientDescription == TIMED_OUT


def is_failure(allocation: wire.NomadAllocation) -> bool:
    if allocation.ClientStatus != "failed":
        return allocation.ClientStatus == "lost" or timed_out(allocation)
    if allocation.DesiredStatus == "run" or not (failed := failed_tasks(allocation)):
        return True
    # A task that is stopped or preempted in mid-download can end as failed, without having gone wrong.
    events = (allocation.TaskStates or {})[failed[0]].Events or []
    since_restart = next((i for i in reversed(range(len(events))) if events[i].Type == "Restarting"), 0)
    decisive = (e for e in events[since_restart:] if e.FailsTask or e.Type in ("Killing", "Restart Signaled"))
    first = next(decisive, None)
    return first is None or first.FailsTask or first.Type != "Killing"


def failure_of(
    work: facts.WorkKey, allocation: wire.NomadAllocation, seen: SeenEvents | None, time: float
) -> facts.Failure:
    events = sorted(((seen or {}) | events_of(allocation)).items(), key=lambda item: item[0])
    task = next(iter(failed_tasks(allocation)), "")
    state = (allocation.TaskStates or {}).get(task, wire.TaskState())
    event = cause_event(state)
    exited = event if event and event.Type == "Terminated" else None
    out_of_memory = bool(exited and exited.Details and exited.Details.oom_killed == "true")
    if allocation.ClientStatus == "lost":
        cause = f"Lost with its node: {allocation.NodeName} stopped answering."
    elif timed_out(allocation):
        cause = "Killed by Nomad: it ran for longer than its max_run_duration."
    elif restart := tasks.restart_signal_before(state, exited):
        cause = f"Killed by Nomad: {scrubbed(restart.DisplayMessage).rstrip('.')}."
    elif exited and not (exited.ExitCode or exited.Signal or out_of_memory):
        cause = "Exited with code 0, but it is meant to keep running."
    elif exited:
        signal = f" on signal {exited.Signal}" if exited.Signal else ""
        cause = f"{'Out of memory: exited' if out_of_memory else 'Exited'} with code {exited.ExitCode}{signal}."
    elif event:
        cause = scrubbed(
            event.DisplayMessage if event.Type in CONSEQUENCE_EVENTS else f"{event.Type}: {event.DisplayMessage}"
        )
    else:
        cause = "Nomad marked it failed, and no task event says why."
    return facts.Failure(
        work=work,
        allocation=allocation.ID,
        time=time,
        cause=cause,
        node=allocation.NodeID,
        task=task,
        exit_code=exited.ExitCode if exited else None,
        signal=exited.Signal or None if exited else None,
        out_of_memory=out_of_memory,
        events=tuple(
            facts.TaskEvent(at * NANO, name, kind, scrubbed(e.DisplayMessage)) for (at, name, kind), e in events
        ),
        replacement=allocation.NextAllocation,
    )
