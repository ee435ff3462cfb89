"""Asks Kubernetes how the newest version of a workload, or a pod, stands.

The ledger cannot say, because for a moment after `kubectl apply` it still shows the earlier version.
"""

import re
from collections.abc import Callable
from typing import TypeVar

import msgspec

from dashboard.facts import Outcome
from dashboard.sources.base import Locator, Settings, Submission, SubmissionState, Unreachable
from dashboard.sources.kubernetes import failures, names, pods, wire
from dashboard.sources.kubernetes.api import reader
from dashboard.sources.kubernetes.owners import WORKLOAD_KINDS, lineage_of
from dashboard.sources.kubernetes.workloads import JOB_ENDS, copies_wanted, job_end
from dashboard.sources.scrub import scrubbed

Listed = TypeVar("Listed", wire.Pod, wire.Workload)
VALID_NAME = re.compile(r"[a-z0-9][a-z0-9.-]{0,252}")
KINDS = ("job", "deployment", "statefulset", "daemonset", "pod")


class RawList(msgspec.Struct):
    items: list[msgspec.Raw] | None = None


def submissions(settings: Settings, wanted: Locator) -> list[Submission]:
    """Returns nothing for a custom owner or a CronJob's bare name, which leaves the answer to the ledger."""
    kind, name = names.split(wanted.job)
    if not VALID_NAME.fullmatch(name) or (wanted.namespace and not VALID_NAME.fullmatch(wanted.namespace)):
        return []
    with reader(settings) as get:
        asker = ObjectReader(get)
        if kind == "cronjob":
            return [asker.of_workload("Job", job) for job in asker.newest_launches(wanted.namespace, name)]
        for each in (each for each in KINDS if (kind or wanted.name) in ("", each)):
            if each == "pod":
                return [asker.of_pod(pod) for pod in asker.named(wire.Pod, each, wanted.namespace, name)]
            if found := asker.named(wire.Workload, each, wanted.namespace, name):
                return [asker.of_workload(names.RESOURCE_OF_KIND[each].kind, workload) for workload in found]
    return []


class ObjectReader:
    def __init__(self, get: Callable[..., bytes | None]) -> None:
        self.get = get

    def listed(self, of: type[Listed], kind: str, namespace: str, **selectors: str) -> list[Listed]:
        resource = names.RESOURCE_OF_KIND[kind.lower()]
        inside = f"/namespaces/{namespace}" if namespace else ""
        # A search of every namespace would otherwise make older servers read each such object from etcd.
        cached = {} if namespace else {"resourceVersion": "0"}
        body = self.get(f"{resource.root}{inside}/{resource.name}", **selectors, **cached)
        try:
            return [
                msgspec.json.decode(item, type=of)
                for item in msgspec.json.decode(body or b"{}", type=RawList).items or ()
            ]
        except msgspec.DecodeError:
            raise Unreachable("Kubernetes' answer about the job cannot be read.") from None

    def named(self, of: type[Listed], kind: str, namespace: str, name: str) -> list[Listed]:
        return self.listed(of, kind, namespace, fieldSelector=f"metadata.name={name}")

    def newest_launches(self, namespace: str, name: str) -> list[wire.Workload]:
        """Returns the newest Job of each CronJob with this name."""
        jobs = sorted(self.listed(wire.Workload, "job", namespace), key=pods.created_at)
        own = (job for job in jobs if lineage_of("Job", job.metadata, lambda owner: None).parent == name)
        return list({job.metadata.namespace: job for job in own}.values())

    def job_of(self, kind: str, meta: wire.ObjectMeta) -> str:
        def find(owner: wire.OwnerReference) -> wire.ObjectMeta | None:
            if owner.kind not in (*WORKLOAD_KINDS, "Pod") or not VALID_NAME.fullmatch(owner.name):
                return None
            where = owner.kind, meta.namespace, owner.name
            found = self.named(wire.Pod, *where) if owner.kind == "Pod" else self.named(wire.Workload, *where)
            return found[0].metadata if found else None

        return lineage_of(kind, meta, find).work.job

    def of_pod(self, pod: wire.Pod) -> Submission:
        state, detail = judge_pod(pod)
        since = pods.started_at(pod) if state == "running" else None
        return Submission(pod.metadata.namespace, self.job_of("Pod", pod.metadata), state, detail, since, failed([pod]))

    def of_workload(self, kind: str, workload: wire.Workload) -> Submission:
        meta, labels = workload.metadata, workload.spec.template.metadata.labels
        selector = ",".join(f"{key}={value}" for key, value in labels.items())
        own = self.listed(wire.Pod, "pod", meta.namespace, labelSelector=selector) if selector else []
        state, detail = judge_job(workload, own) if kind == "Job" else judge_service(kind, workload)
        since = max(filter(None, map(pods.started_at, own)), default=None) if state == "running" else None
        keys = (*((meta.uid,) if state == "failed" else ()), *failed(own))
        return Submission(meta.namespace, self.job_of(kind, meta), state, detail, since, keys)


def failed(own: list[wire.Pod]) -> tuple[str, ...]:
    bad = (pod for pod in own if pod.status.phase == "Failed" or failures.last_crash(pod))
    return tuple(pod.metadata.uid for pod in sorted(bad, key=pods.created_at, reverse=True))


def is_up(pod: wire.Pod) -> bool:
    states = (status.state for status in pod.status.container_statuses)
    down = (state.waiting or (state.terminated and state.terminated.exit_code) for state in states)
    return pod.status.phase == "Running" and not pods.is_deleted(pod) and not any(down)


def judge_pod(pod: wire.Pod) -> tuple[SubmissionState, str]:
    outcome = failures.outcome_of(pod) if pods.has_ended(pod) or pods.is_deleted(pod) else None
    if outcome is Outcome.SUCCEEDED:
        return "succeeded", "It has succeeded."
    if outcome:
        return ("stopped", "It was deleted.") if outcome is Outcome.CANCELLED else ("failed", "It failed.")
    return ("running", "It is running.") if is_up(pod) else ("waiting", "It does not run yet.")


def judge_job(job: wire.Workload, own: list[wire.Pod]) -> tuple[SubmissionState, str]:
    if end := job_end(job):
        if JOB_ENDS[end.type] is Outcome.SUCCEEDED:
            return "succeeded", "It has succeeded."
        return "failed", f"It failed: {scrubbed(end.message or end.reason).rstrip('.')}."
    if pods.is_deleted(job):
        return "stopped", "It was deleted."
    if not job.spec.suspend and sum(map(is_up, own)) >= max(copies_wanted("Job", job), 1):
        return "running", "It is running."
    return "waiting", "Not all of its pods run yet."


def judge_service(kind: str, workload: wire.Workload) -> tuple[SubmissionState, str]:
    """Follows `kubectl rollout status`, except that one whose pods are updated only on deletion need not be."""
    status, wanted = workload.status, copies_wanted(kind, workload)
    if pods.is_deleted(workload):
        return "stopped", "It was deleted."
    if status.observed_generation < workload.metadata.generation:
        return "waiting", "Its controller has yet to see its newest version."
    stalled = wire.condition(status.conditions, "Progressing", "False")
    if stalled and stalled.reason == "ProgressDeadlineExceeded":
        return "failed", "Its rollout has passed its progress deadline."
    strategy = workload.spec.update_strategy
    to_update = 0 if strategy.type == "OnDelete" else wanted - strategy.rolling_update.partition
    if kind == "DaemonSet":
        updated, available, old = status.updated_number_scheduled, status.number_available, 0
    else:
        updated, available = status.updated_replicas, status.available_replicas
        old = status.replicas - updated if kind == "Deployment" else 0
    if updated < to_update or available < wanted or old > 0:
        return "waiting", "Not all pods of its newest version are available yet."
    return "running", "Its newest version is running." if wanted else "It asks for no pods."
