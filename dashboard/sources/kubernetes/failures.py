"""Works out whether and why a pod or one of its containers failed, and how a pod ended."""

from typing import NamedTuple

from dashboard.facts import BATCH, Failure, Outcome, TaskEvent, WorkKey
from dashboard.sources.kubernetes import pods, wire
from dashboard.sources.kubernetes.events import EventNote, latest
from dashboard.sources.kubernetes.owners import kind_of
from dashboard.sources.scrub import scrubbed

NODE_LOST = ("DeletionByTaintManager", "DeletionByPodGC")
DISRUPTIONS = {
    "PreemptionByScheduler": "Preempted",
    "EvictionByEvictionAPI": "Evicted",
    "TerminationByKubelet": "Stopped by its kubelet",
    **dict.fromkeys(NODE_LOST, "Lost with its node"),
}
POD_REASONS = {"DeadlineExceeded": "It passed its deadline", "NodeLost": "Lost with its node"}
PROBE_KILLS = ("failed liveness probe", "failed startup probe")
KILL_WITHIN = 120  # A container that is told to stop is taken to have obeyed if it ends within this many seconds.


class LogRequest(NamedTuple):
    allocation: str
    namespace: str
    pod: str
    container: str
    previous: bool


class Crash(NamedTuple):
    """Describes one run of a container that ended badly."""

    role: str
    container: str
    ending: wire.ContainerTerminated
    previous: bool  # The container has been restarted since, or waits to be.

    @property
    def time(self) -> float:
        return wire.seconds(self.ending.finished_at) or 0.0


def last_crash(pod: wire.Pod) -> Crash | None:
    """Returns the latest crash, or the first if nothing is restarted. Exits after the pod's deletion do not count."""
    found, deleted_at = [], pods.deleted_at(pod)
    for role, status in pods.statuses_of(pod):
        # A sidecar is killed when the main containers end.
        current = None if role == "sidecar" else status.state.terminated
        for ending, previous in ((current, False), (status.last_state.terminated, True)):
            if ending and is_crash(pod, role, ending):
                found.append(Crash(role, status.name, ending, previous))
    found = [crash for crash in found if deleted_at is None or 0 < crash.time < deleted_at]
    if pod.spec.restart_policy == "Never" and (final := [crash for crash in found if not crash.previous]):
        return min(final, key=lambda crash: crash.time)
    return max(found, key=lambda crash: crash.time, default=None)


def is_crash(pod: wire.Pod, role: str, ending: wire.ContainerTerminated) -> bool:
    # The kubelet makes up this ending for a container that it can no longer find.
    if ending.reason == "ContainerStatusUnknown":
        return False
    return ending.exit_code != 0 or (not pods.has_ended(pod) and pods.will_restart(pod, role, ending))


def disruption_of(pod: wire.Pod) -> wire.KubeCondition | None:
    return wire.condition(pod.status.conditions, "DisruptionTarget")


def outcome_of(pod: wire.Pod) -> Outcome:
    """Takes a pod that has ended or been removed. One that is deleted ends as `Failed` too, if it is killed."""
    disruption, deleted_at, ended_at = disruption_of(pod), pods.deleted_at(pod), pods.ended_at(pod)
    on_its_own = pods.has_ended(pod) and (deleted_at is None or (ended_at is not None and ended_at < deleted_at))
    if on_its_own and pod.status.phase == "Succeeded":
        return Outcome.SUCCEEDED
    if pod.status.reason == "NodeLost" or (disruption and disruption.reason in NODE_LOST):
        return Outcome.LOST
    # A drain or a preemption only moves a service, but it costs a batch pod its work.
    cut_short = disruption is not None and kind_of(pod.spec) == BATCH and pod.status.phase != "Succeeded"
    return Outcome.FAILED if on_its_own or cut_short else Outcome.CANCELLED


def describe_ending(ending: wire.ContainerTerminated) -> str:
    if ending.reason == "OOMKilled":
        return f"Out of memory: OOMKilled with code {ending.exit_code}"
    if not pods.has_run(ending):
        return f"Could not be started: {scrubbed(ending.message or ending.reason).rstrip('.')}"
    if not ending.exit_code:
        return "Exited with code 0, but it is meant to keep running"
    return f"Exited with code {ending.exit_code}" + (f" on signal {ending.signal}" if ending.signal else "")


def describe_crash(crash: Crash, notes: list[EventNote]) -> str:
    killing = latest([note for note in notes if note.container == crash.container], "Killing")
    just_before = killing and 0 <= crash.time - killing.time < KILL_WITHIN
    if killing and just_before and any(words in killing.message for words in PROBE_KILLS):
        return f"Killed by its kubelet: {killing.message.partition(',')[0]}"
    return describe_ending(crash.ending)


def pod_cause(pod: wire.Pod) -> str:
    """Returns why Kubernetes ended the whole pod, if it did. Its containers' exits are then only a consequence."""
    status = pod.status
    if status.reason:
        headline, message = POD_REASONS.get(status.reason, status.reason), status.message
    elif disruption := disruption_of(pod):
        headline, message = DISRUPTIONS.get(disruption.reason, disruption.reason), disruption.message
    else:
        return ""
    return ": ".join(filter(None, (headline, scrubbed(message).rstrip(". "))))


def failure_of(
    work: WorkKey, pod: wire.Pod, notes: list[EventNote], crash: Crash | None, failed_at: float | None
) -> Failure:
    """Describes a pod that ended as a failure at `failed_at`, or else the crash of a container in one that has not."""
    cause = (pod_cause(pod) if failed_at else "") or (describe_crash(crash, notes) if crash else "")
    events = [TaskEvent(note.time, note.container, note.reason, note.message) for note in notes]
    if crash and crash.time:
        events.append(TaskEvent(crash.time, crash.container, "Terminated", f"{describe_ending(crash.ending)}."))
    ending = crash.ending if crash else None
    return Failure(
        work=work,
        allocation=pod.metadata.uid,
        time=failed_at or (crash.time if crash else 0) or pods.placed_at(pod),
        cause=f"{cause or 'Kubernetes marked it failed, and no container says why'}.",
        node=pod.spec.node_name,
        task=crash.container if crash else "",
        exit_code=ending.exit_code if ending else None,
        signal=(ending.signal or None) if ending else None,
        out_of_memory=ending is not None and ending.reason == "OOMKilled",
        events=tuple(events),
    )


def log_requests(key: str, pod: wire.Pod, crash: Crash | None) -> list[LogRequest]:
    """Asks for the log of the container that crashed, or else for those of all the main containers that ran."""
    meta = pod.metadata
    if crash:
        return [LogRequest(key, meta.namespace, meta.name, crash.container, crash.previous)]
    ran = (status for status in pod.status.container_statuses if pods.first_start(pod, status) is not None)
    return [LogRequest(key, meta.namespace, meta.name, status.name, False) for status in ran]
