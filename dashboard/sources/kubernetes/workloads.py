"""Works out why a workload lacks pods. Such copies wait with no pod to describe them."""

import re
from typing import NamedTuple

from msgspec.structs import replace

from dashboard.facts import Evidence, Explanation, Outcome, Reason, Verdict
from dashboard.sources.kubernetes import pods, wire
from dashboard.sources.kubernetes.containers import quoted
from dashboard.sources.kubernetes.events import EventNote, latest
from dashboard.sources.kubernetes.quotas import EXCEEDED, NamespaceQuotas
from dashboard.sources.kubernetes.tracked import TrackedWorkload
from dashboard.sources.retries import Repeats
from dashboard.sources.scrub import scrubbed
from dashboard.wording import clock_time

GRACE = 2.0  # Workloads, pods and events arrive on separate watches, so for a moment any of them may be missing.
CONTROLLER_GRACE = 15.0
FIRST_BACK_OFF, LONGEST_BACK_OFF = 10, 600
# A controller's pause between refused attempts grows to this many seconds.
LONGEST_RETRY = {"Job": 60}
LONGEST_OTHER_RETRY = 1000
JOB_ENDS = {
    "Complete": Outcome.SUCCEEDED,
    "SuccessCriteriaMet": Outcome.SUCCEEDED,
    "Failed": Outcome.FAILED,
    "FailureTarget": Outcome.FAILED,
}
KUEUE_LABEL = "kueue.x-k8s.io/queue-name"
# This part of a refusal names a pod that was never made, and differs on each attempt.
PREAMBLE = re.compile(
    r'^(Error creating: |create Pod \S+ in StatefulSet \S+ failed error: )?(pods "[^"]*" is forbidden: )?'
)


class Refusal(NamedTuple):
    message: str
    time: float
    current: bool = True  # Otherwise pods were created afterwards, and a later attempt may have failed differently.


def job_end(job: wire.Workload) -> wire.KubeCondition | None:
    return next((each for each in job.status.conditions if each.type in JOB_ENDS and each.status == "True"), None)


def count_indexes(text: str) -> int:
    """Counts the indexes in a list such as `1,3-5`."""
    ranges = re.findall(r"(\d{1,9})(?:-(\d{1,9}))?", text)
    return sum(int(last or first) - int(first) + 1 for first, last in ranges)


def copies_wanted(kind: str, workload: wire.Workload, seen_succeed: int = 0) -> int:
    """Returns how many unfinished pods a workload should have. A Job's status lags behind its pods."""
    spec, status = workload.spec, workload.status
    if pods.is_deleted(workload):
        return 0
    if kind == "DaemonSet":
        return status.desired_number_scheduled
    if kind != "Job":
        return spec.replicas
    succeeded = max(status.succeeded + len(status.uncounted_terminated_pods.succeeded), seen_succeed)
    if job_end(workload) or (spec.completions is None and succeeded):
        return 0
    if spec.completions is None:
        return spec.parallelism
    return max(min(spec.parallelism, spec.completions - succeeded - count_indexes(status.failed_indexes)), 0)


def copies_missing(tracked: TrackedWorkload, workload: wire.Workload) -> int:
    wanted, spec = copies_wanted(tracked.kind, workload, tracked.succeeded), workload.spec
    if tracked.kind == "Deployment":
        status = workload.status
        if not tracked.owned or replica_set_refusal(workload):
            return wanted - status.updated_replicas
        # Its ReplicaSets account for its copies, except for the old ones that a pause keeps from being replaced.
        return min(wanted, status.replicas) - status.updated_replicas if spec.paused else 0
    if tracked.kind == "Job" and spec.managed_by not in ("", "kubernetes.io/job-controller") and not spec.suspend:
        return 0  # Its pods may be in another cluster.
    replaced_at_once = tracked.kind == "ReplicaSet" or spec.suspend
    return wanted - len(tracked.pods) + (len(tracked.stopping) if replaced_at_once else 0)


def replica_set_refusal(deployment: wire.Workload) -> wire.KubeCondition | None:
    found = wire.condition(deployment.status.conditions, "Progressing", "False")
    return found if found and found.reason == "ReplicaSetCreateError" else None


class MissingPods:
    """Explains one workload's lack of pods at one moment."""

    def __init__(
        self,
        tracked: TrackedWorkload,
        workload: wire.Workload,
        notes: list[EventNote],
        quotas: NamespaceQuotas,
        now: float,
    ) -> None:
        self.tracked, self.workload, self.notes, self.quotas, self.now = tracked, workload, notes, quotas, now
        self.since = tracked.short_since or now
        self.refusal = self.last_refusal()
        self.recheck_at: float | None = None

    def before(self, time: float) -> bool:
        """Says whether that time is yet to come, and if so has the workload looked at again then."""
        if self.now < time:
            self.recheck_at = min(time, self.recheck_at or time)
        return self.now < time

    def explanation(self, count: int) -> Explanation | None:
        if paused := self.pause():
            return paused
        if self.before(self.since + GRACE):
            return None
        found = self.predecessor() or self.back_off() or self.quota(count) or self.rejection()
        if found or self.before(max(self.since, self.tracked.newest_pod_at) + CONTROLLER_GRACE) or self.has_given_up():
            return found
        summary = (
            f"Its controller has not got to it: no pod has been created, and the {self.tracked.kind} shows no refusal."
        )
        advice = f"Check that kube-controller-manager runs, and see: {self.command('describe')}"
        return Explanation(Reason.SCHEDULER, Verdict.UNKNOWN, summary, advice)

    def command(self, verb: str) -> str:
        meta = self.workload.metadata
        return f"kubectl -n {meta.namespace} {verb} {self.tracked.kind.lower()} {meta.name}"

    def next_attempt(self) -> str:
        """Any change to a workload has its controller try at once, and an annotation replaces no pod."""
        minutes = round(LONGEST_RETRY.get(self.tracked.kind, LONGEST_OTHER_RETRY) / 60)
        hurry = f" To have it try now, run: {self.command('annotate')} --overwrite retry=$(date +%s)"
        return f"its controller tries again, which can take {minutes} min.{hurry if minutes > 1 else ''}"

    def pause(self) -> Explanation | None:
        spec = self.workload.spec
        if spec.paused:
            advice = f"To resume it, run: {self.command('rollout resume')}"
            return Explanation(Reason.PAUSED, Verdict.NEEDS_ACTION, "Paused: the Deployment is paused.", advice)
        if not spec.suspend:
            return None
        if queue := self.workload.metadata.labels.get(KUEUE_LABEL):
            summary = f"Paused: the Job is suspended until Kueue admits it from the queue {queue}."
            advice = f"Kueue's Workload says why: kubectl -n {self.workload.metadata.namespace} describe workloads"
            return Explanation(Reason.PAUSED, Verdict.UNKNOWN, summary, advice)
        advice = f"""To resume it, run: {self.command("patch")} -p '{{"spec":{{"suspend":false}}}}'"""
        return Explanation(Reason.PAUSED, Verdict.NEEDS_ACTION, "Paused: the Job is suspended.", advice)

    def predecessor(self) -> Explanation | None:
        """A StatefulSet creates each pod only when those before it are ready, so it is no better off than they are."""
        if self.tracked.kind != "StatefulSet" or self.workload.spec.pod_management_policy == "Parallel":
            return None
        unready = (pod for pod in self.tracked.pods.values() if not pods.is_ready(pod.latest))
        if (first := min(unready, key=lambda pod: pods.created_at(pod.latest), default=None)) is None:
            return None
        name, verdict = first.latest.metadata.name, first.waiting.verdict if first.waiting else Verdict.CLEARS
        summary = f"Held by its rollout: the StatefulSet creates its pods in order, and {name} is not ready."
        advice = f"Clears when {name} is ready." if verdict is Verdict.CLEARS else f"See why {name} waits."
        return Explanation(Reason.ROLLOUT, verdict, summary, advice)

    def failures_in_a_row(self) -> list[tuple[float, str]]:
        ends = self.tracked.ends if self.tracked.kind == "Job" else []
        return ends[max((place + 1 for place, (_, cause) in enumerate(ends) if not cause), default=0) :]

    def has_given_up(self) -> bool:
        return len(self.failures_in_a_row()) > self.workload.spec.backoff_limit

    def back_off(self) -> Explanation | None:
        if not (failures := self.failures_in_a_row()) or self.has_given_up():
            return None
        failed_at, cause = failures[-1]
        due = failed_at + min(FIRST_BACK_OFF * 2 ** (len(failures) - 1), LONGEST_BACK_OFF)
        if (self.refusal and self.refusal.time >= due) or not self.before(due + CONTROLLER_GRACE):
            return None
        alike = next((count for count, (_, each) in enumerate(reversed(failures)) if each != cause), len(failures))
        tries = Repeats(len(failures), alike)
        summary = (
            f"Waiting to try again: its last pod failed ({quoted(cause)}), and the Job makes another at "
            f"{clock_time(due)}.{tries.sentence}"
        )
        hope = "Clears at that time." if tries.verdict is Verdict.CLEARS else "Another try is likely to fail too."
        advice = f"{hope} The failure says what went wrong."
        return Explanation(Reason.RETRY_DELAY, tries.verdict, summary, advice, due_at=due)

    def last_refusal(self) -> Refusal | None:
        """An event counts if it belongs to this lack of pods. A condition goes on success, but is never updated."""
        conditions = self.workload.status.conditions
        condition = wire.condition(conditions, "ReplicaFailure") or replica_set_refusal(self.workload)
        condition = None if condition and condition.reason == "FailedDelete" else condition
        stated_at = (wire.seconds(condition.last_transition_time) or 0) if condition else 0
        note, current_from = latest(self.notes, "FailedCreate"), self.tracked.newest_pod_at - GRACE
        if note and note.time >= max(stated_at, 0 if condition else self.since) - GRACE:
            return Refusal(note.message, note.time, note.time >= current_from)
        return Refusal(scrubbed(condition.message), stated_at, stated_at >= current_from) if condition else None

    def quota(self, count: int) -> Explanation | None:
        refusal, spec = self.refusal, self.workload.spec.template.spec
        named = EXCEEDED.search(refusal.message) if refusal else None
        if refusal and refusal.current and not named:
            return None
        pod_spec = None if self.tracked.kind == "Deployment" else spec
        shortages = list(self.quotas.shortages(pod_spec, refusal.message if refusal else ""))
        if shortages or named:
            self.before(self.quotas.schedule_recount(self.now))
        evidence = (Evidence("scheduler", refusal.message, refusal.time),) if refusal and named else ()
        if shortages:
            found = self.quotas.explain(shortages, spec, count)
            return replace(found, evidence=(*found.evidence, *evidence))
        if not named:
            return None
        summary = f"Its quota was used up: ResourceQuota {named[1]} refused its last pod, and would take one now."
        advice = f"Clears when {self.next_attempt()}"
        return Explanation(Reason.QUOTA, Verdict.CLEARS, summary, advice, evidence)

    def rejection(self) -> Explanation | None:
        refusal = self.refusal
        if refusal is None or (not refusal.current and self.before(self.tracked.newest_pod_at + CONTROLLER_GRACE)):
            return None
        said = quoted(PREAMBLE.sub("", refusal.message))
        verdict, advice = Verdict.NEEDS_ACTION, "Correct what it objects to."
        if "service account" in said:
            advice = "Create that service account, or correct serviceAccountName."
        elif "PriorityClass" in said:
            advice = "Create that PriorityClass, or correct priorityClassName."
        elif "must specify" in said:
            advice = "The quota needs those amounts on every container. Set them, or add a LimitRange with defaults."
        elif "failed calling webhook" in said or "status unknown for quota" in said:
            verdict, advice = Verdict.UNKNOWN, "That part of the control plane did not answer: check that it runs."
        evidence = (Evidence("scheduler", refusal.message, refusal.time),)
        advice += f" This is the answer to its attempt at {clock_time(refusal.time)}, and stands until "
        advice += self.next_attempt()
        return Explanation(
            Reason.REJECTED, verdict, f"Kubernetes refuses to create its pods: {said}.", advice, evidence
        )
