"""Works out why a bound pod does not run, from what its kubelet reports."""

import math
import re
from typing import NamedTuple

from dashboard.facts import SERVICE, Evidence, Explanation, Reason, Verdict
from dashboard.sources.kubernetes import pods, wire
from dashboard.sources.kubernetes.events import PROGRESS, SETUP_FAILURES, EventNote, latest
from dashboard.sources.kubernetes.failures import Crash, describe_crash
from dashboard.sources.kubernetes.owners import kind_of, owner_of
from dashboard.sources.retries import SHORT_RUN, Repeats
from dashboard.sources.scrub import scrubbed
from dashboard.wording import clipped, clock_time, duration, listed

IMAGE_ERRORS = (
    *("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull", "ImageInspectError"),
    *("RegistryUnavailable", "SignatureValidationFailed"),
)
RESTARTING = ("CrashLoopBackOff", "RunContainerError", "PostStartHookError")
ORDINARY = ("", "ContainerCreating", "PodInitializing")
PASSING_PULL_ERROR = re.compile(r"QPS exceeded|toomanyrequests|Too Many Requests|timeout|unavailable", re.I)
MISSING = re.compile(r'(secrets?|configmaps?) "[^"]*" not found|references non-existent|hostPath type check failed')
BACK_OFF = re.compile(r"back-off (?:(\d{1,4})m)?(\d{1,4})s", re.I)
FIRST_BACK_OFF = 10
# A step is overdue after this many times the work's usual start, or after LONG_STEP if that is not known.
OVERDUE_FACTOR = 3
LONG_STEP = 600
SHORTEST_OVERDUE = 180
SILENT_AFTER = 300
LATE_RESTART = 120
UNREADY_AFTER = 120
LONGEST_QUOTE = 300


class PodWait(NamedTuple):
    """Says why a bound pod waits, if it does."""

    waiting: Explanation | None
    recheck_at: float | None = None  # The explanation may change at this time with no news of the pod.


def quoted(message: str) -> str:
    return clipped(scrubbed(message), LONGEST_QUOTE).rstrip(". ")


def kubectl(verb: str, pod: wire.Pod, more: str = "") -> str:
    return f"kubectl -n {pod.metadata.namespace} {verb} {pod.metadata.name} {more}".strip()


def running_since(status: wire.ContainerStatus) -> float:
    return (wire.seconds(status.state.running.started_at) or 0) if status.state.running else 0


class KubeletReport:
    """Reads one bound pod's status and events at one moment."""

    def __init__(self, pod: wire.Pod, notes: list[EventNote], now: float, usual: float | None, alike: int) -> None:
        """`usual` is how long the work's recent starts took, and `alike` counts the pod's latest equal crashes."""
        self.pod, self.notes, self.now, self.usual, self.alike = pod, notes, now, usual, alike
        self.node = pod.spec.node_name

    def pod_wait(self) -> PodWait:
        pod, mains = self.pod, self.pod.status.container_statuses
        if not mains and pod.status.phase == "Running":
            return PodWait(None)
        if mains and not any(self.is_down("container", status) for status in mains):
            return self.readiness()
        for role, status in pods.statuses_of(pod):
            if self.is_down(role, status) and (found := self.trouble(role, status)):
                return found
        return self.setup_failure() or self.step()

    def is_down(self, role: str, status: wire.ContainerStatus) -> bool:
        ending = status.state.terminated
        return pods.will_restart(self.pod, role, ending) if ending else status.state.running is None

    def trouble(self, role: str, status: wire.ContainerStatus) -> PodWait | None:
        waiting, who = status.state.waiting or wire.ContainerWaiting(), f"{role} {status.name} on {self.node}"
        if status.state.terminated or waiting.reason in RESTARTING:
            return self.restart(role, status, waiting)
        if waiting.reason in ORDINARY:
            return None
        if waiting.reason in IMAGE_ERRORS:
            return PodWait(self.image(who, status, waiting))
        said = quoted(waiting.message or waiting.reason)
        evidence = (Evidence("scheduler", f"{waiting.reason}: {scrubbed(waiting.message)}"),)
        if waiting.reason == "CreateContainerConfigError":
            return PodWait(self.configuration(who, said, evidence))
        summary = f"Starting on {self.node}: {role} {status.name} cannot be created: {said}."
        advice = "The kubelet keeps trying. Correct what it objects to."
        return PodWait(Explanation(Reason.STARTING, Verdict.UNKNOWN, summary, advice, evidence))

    def image(self, who: str, status: wire.ContainerStatus, waiting: wire.ContainerWaiting) -> Explanation:
        failed = latest([note for note in self.notes if note.container in ("", status.name)], "Failed")
        cause = failed.message if failed and waiting.reason == "ImagePullBackOff" else waiting.message
        summary = f"Its image cannot be pulled: {who} needs {status.image}: {quoted(cause or waiting.reason)}."
        evidence = (Evidence("scheduler", f"{waiting.reason}: {scrubbed(cause)}"),)
        verdict, advice = Verdict.NEEDS_ACTION, "Correct the image's name or tag, or the pod's imagePullSecrets."
        if waiting.reason == "ErrImageNeverPull":
            advice = f"Load the image on {self.node}, or change its imagePullPolicy from Never."
        elif PASSING_PULL_ERROR.search(cause.replace(status.image, "")):
            verdict = Verdict.UNKNOWN if self.now < pods.placed_at(self.pod) + LONG_STEP else verdict
            advice = f"The kubelet keeps trying. Check the registry, its rate limit, and that {self.node} can reach it."
        return Explanation(Reason.IMAGE, verdict, summary, advice, evidence)

    def configuration(self, who: str, said: str, evidence: tuple[Evidence, ...]) -> Explanation:
        advice = "Correct the pod's spec, or what it refers to."
        if "hostPath" in said:
            advice = f"Create that path on {self.node}, or correct the volume."
        elif MISSING.search(said) or "find key" in said:
            advice = f"Create it in namespace {self.pod.metadata.namespace}, or correct its name. The kubelet retries."
        summary = f"Its configuration is missing or wrong: {who}: {said}."
        return Explanation(Reason.CONFIG, Verdict.NEEDS_ACTION, summary, advice, evidence)

    def tries(self, status: wire.ContainerStatus, ending: wire.ContainerTerminated, back_off: int) -> Repeats:
        """Counts a container's failures in a row. Its restart count also has those that it got over long ago."""
        began, ended = wire.seconds(ending.started_at), wire.seconds(ending.finished_at)
        if began and ended and ended - began > SHORT_RUN:
            return Repeats(1, 1)
        times = status.restart_count + (status.state.running is None)
        if self.now - pods.placed_at(self.pod) > times * SHORT_RUN:
            # The first restart comes at once, and each later one doubles the back-off.
            doublings = 2 + int(math.log2(back_off / FIRST_BACK_OFF)) if back_off >= FIRST_BACK_OFF else 1
            times = min(times, max(doublings, self.alike))
        return Repeats(times, min(self.alike, times))

    def restart(self, role: str, status: wire.ContainerStatus, waiting: wire.ContainerWaiting) -> PodWait:
        ending = status.state.terminated or status.last_state.terminated
        found = BACK_OFF.search(waiting.message)
        back_off = int(found[1] or 0) * 60 + int(found[2]) if found else 0
        ended = wire.seconds(ending.finished_at) if ending else None
        due = ended + back_off if ended and back_off else None
        tries = self.tries(status, ending or wire.ContainerTerminated(), back_off)
        cause = describe_crash(Crash(role, status.name, ending, True), self.notes) if ending else waiting.reason
        when = f"at {clock_time(due)}" if due else "after a back-off"
        summary = f"Waiting to restart: {role} {status.name} stopped ({quoted(cause)}), and starts again on {self.node}"
        read = kubectl("logs", self.pod, f"-c {status.name} --previous")
        late_at = ended and (due or ended + 300) + LATE_RESTART
        # The first back-off follows the second failure, because the first restart has none.
        verdict, advice = Verdict.CLEARS, f"Clears when it restarts. If it keeps happening, read its log: {read}"
        if tries.times > 2:
            verdict, advice = tries.verdict, f"Another try is likely to fail too. Read its log: {read}"
        elif late_at and self.now >= late_at:
            verdict, advice = Verdict.UNKNOWN, f"That restart is overdue. Read the kubelet's log on {self.node}."
        if ending and ending.reason == "OOMKilled":
            advice = f"Raise its memory limit, or make it use less. {advice}"
        evidence = (Evidence("scheduler", f"{waiting.reason}: {scrubbed(waiting.message)}"),) if found else ()
        summary = f"{summary} {when}.{tries.sentence}"
        explanation = Explanation(Reason.RETRY_DELAY, verdict, summary, advice, evidence, due_at=due)
        return PodWait(explanation, late_at if verdict is Verdict.CLEARS else None)

    def setup_failure(self) -> PodWait | None:
        """Explains a volume or a network that cannot be set up. No event says when that succeeds after all."""
        note = latest(self.notes, *SETUP_FAILURES, *PROGRESS)
        begun = any(status.state.waiting is None for _, status in pods.statuses_of(self.pod))
        if note is None or note.reason in PROGRESS or begun or self.has_sandbox():
            return None
        if MISSING.search(note.message):
            who = f"pod {self.pod.metadata.name} on {self.node}"
            return PodWait(self.configuration(who, quoted(note.message), (note.evidence,)))
        verdict = Verdict.NEEDS_ACTION if note.time - pods.placed_at(self.pod) > LONG_STEP else Verdict.UNKNOWN
        step = "mounting its volumes" if "Volume" in note.reason or "Mount" in note.reason else "setting up the pod"
        summary = f"Starting on {self.node}: {step} has failed: {quoted(note.message)}."
        advice = f"The kubelet keeps trying. If it goes on failing, read its log on {self.node}."
        return PodWait(Explanation(Reason.STARTING, verdict, summary, advice, (note.evidence,)))

    def has_sandbox(self) -> bool:
        return wire.condition(self.pod.status.conditions, "PodReadyToStartContainers") is not None

    def step(self) -> PodWait:
        pod, note = self.pod, latest(self.notes, *PROGRESS)
        statuses = list(pods.statuses_of(pod))
        since = max(pods.placed_at(pod), note.time if note else 0)
        allowed = LONG_STEP if self.usual is None else max(OVERDUE_FACTOR * self.usual, SHORTEST_OVERDUE)
        evidence, check = (note.evidence,) if note else (), f"Read the kubelet's log on {self.node}."
        awaited = [
            (role, status)
            for role, status in statuses
            if status.state.running and (role == "init container" or (role == "sidecar" and status.started is False))
        ]
        if awaited:
            role, status = awaited[0]
            step = f"waiting for {role} {status.name}"
            since = max(since, running_since(status))
            check = f"Read its log: {kubectl('logs', pod, f'-c {status.name}')}"
            if (last := status.last_state.terminated) and (tries := self.tries(status, last, 0)).times > 1:
                summary = f"Starting on {self.node}: {step}.{tries.sentence}"
                return PodWait(Explanation(Reason.STARTING, tries.verdict, summary, check, evidence))
        elif note and note.reason == "Pulling":
            step = quoted(note.message[:1].lower() + note.message[1:])
        elif not (statuses or note):
            step, allowed = "its kubelet has not reported on it yet", SILENT_AFTER
        elif note or self.has_sandbox():
            step = "creating its containers"
        else:
            step = "mounting its volumes, setting up its network or pulling its images"
        summary = f"Starting on {self.node}: {step}."
        if self.now >= since + allowed:
            compared = f", and its recent starts took about {duration(self.usual)}" if self.usual else ""
            summary += f" Nothing has happened since {clock_time(since)}{compared}."
            return PodWait(Explanation(Reason.STARTING, Verdict.UNKNOWN, summary, check, evidence))
        advice = "Clears when its containers run. Many starting at once on a node slow each other down."
        return PodWait(Explanation(Reason.STARTING, Verdict.CLEARS, summary, advice, evidence), since + allowed)

    def readiness(self) -> PodWait:
        """Explains a workload's running pod that stays unready, which holds up its rollout and gets no traffic."""
        pod = self.pod
        since = pods.changed_at(pod, "Ready", "False")
        if since is None or kind_of(pod.spec) != SERVICE or owner_of(pod.metadata) is None:
            return PodWait(None)
        unready = [status for _, status in pods.statuses_of(pod) if status.state.running and not status.ready]
        since = max([since, *map(running_since, unready)])
        if self.now < since + UNREADY_AFTER:
            return PodWait(None, since + UNREADY_AFTER)
        note = latest(self.notes, "Unhealthy")
        probe = "startup" if any(status.started is False for status in unready) else "readiness"
        what = f"container {listed([status.name for status in unready])} has not passed its {probe} probe"
        what = what if unready else "the pod has not been ready"
        summary = f"Running on {self.node}, but not ready: {what} since {clock_time(since)}."
        advice = f"See why: {kubectl('describe pod', pod)}"
        return PodWait(
            Explanation(Reason.UNHEALTHY, Verdict.UNKNOWN, summary, advice, (note.evidence,) if note else ())
        )


class NodeTrouble(NamedTuple):
    """Describes a node that is not ready."""

    state: str
    evidence: tuple[Evidence, ...] = ()
    taints: tuple[wire.Taint, ...] = ()  # These evict the pods that do not tolerate them.


NO_SUCH_NODE = NodeTrouble("not in the cluster")


def trouble_of(node: wire.KubeNode) -> NodeTrouble | None:
    ready = next((each for each in node.status.conditions if each.type == "Ready"), None)
    if ready is None or ready.status == "True":
        return None
    evidence = Evidence("scheduler", scrubbed(ready.message), wire.seconds(ready.last_transition_time))
    taints = tuple(taint for taint in node.spec.taints if taint.effect == "NoExecute")
    return NodeTrouble(
        "not ready" if ready.status == "False" else "unreachable", (evidence,) * bool(ready.message), taints
    )


def explain_node(pod: wire.Pod, trouble: NodeTrouble) -> Explanation:
    node = pod.spec.node_name
    summary = f"Its node is unreachable: {node} is {trouble.state}, and pod {pod.metadata.name} is bound to it."
    if trouble.state == "not ready":
        summary = f"Its node is not ready: {node} reports a fault, and pod {pod.metadata.name} is bound to it."
    advice = "It may still be running. Bring the node back, or delete the pod."
    evictions = [
        added + max(toleration.toleration_seconds, 0)
        for taint in trouble.taints
        for toleration in pod.spec.tolerations
        if toleration.key == taint.key and toleration.toleration_seconds and (added := wire.seconds(taint.time_added))
    ]
    if trouble is NO_SUCH_NODE:
        advice = "Delete the pod, and correct its nodeName if it sets one."
    elif pods.is_deleted(pod):
        advice = (
            "It is not replaced until its kubelet confirms that it has stopped. Bring the node back or, once you are "
            f"sure that the node is off, run: {kubectl('delete pod', pod, '--force')}"
        )
    elif evictions and min(evictions) < 2**34:
        advice = f"It may still be running. Unless the node is back, it is evicted at {clock_time(min(evictions))}."
    return Explanation(Reason.NODE_UNREACHABLE, Verdict.UNKNOWN, summary, advice, trouble.evidence)
