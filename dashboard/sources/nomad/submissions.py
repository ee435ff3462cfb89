"""Asks Nomad how the newest version of a job stands.

The ledger cannot say, because for a moment after `nomad job run` it still shows the earlier run.
"""

import time
from collections.abc import Iterator
from typing import TypeVar
from urllib.parse import quote

import httpx

from dashboard.sources.base import Locator, Settings, Submission, SubmissionState, Unreachable
from dashboard.sources.clock import sent_at
from dashboard.sources.nomad import failures, parsing, wire
from dashboard.sources.nomad.api import connection_errors
from dashboard.sources.nomad.health import checks_of
from dashboard.sources.nomad.http import client_options
from dashboard.sources.nomad.jobs import PER_NODE, launches_others

T = TypeVar("T")
TIMEOUT = 5
ROLLING_BACK = " - rolling back to job version"
ROLLOUT_DECIDES = 20  # Within this many seconds of a copy's failure, its deployment retries it or fails itself.


def submissions(settings: Settings, wanted: Locator) -> list[Submission]:
    followed = settings.options.get("namespace", "")
    if followed not in ("", "*") and wanted.namespace not in ("", followed):
        return []
    with connection_errors(settings.address), httpx.Client(**client_options(settings, httpx.HTTPTransport)) as client:
        namespaces = [wanted.namespace]
        if not wanted.namespace:
            listed = decoded(fetch(client, "jobs", prefix=wanted.job, namespace=followed or "*"), list[wire.Job])
            namespaces = [job.Namespace for job in listed or () if wanted.job == job.ID]
        return [found for name in namespaces if (found := submission_of(client, wanted._replace(namespace=name)))]


def fetch(client: httpx.Client, path: str, **params: str) -> httpx.Response:
    reply = client.get(f"/v1/{path}", params=params, timeout=TIMEOUT)
    if not (reply.is_success or reply.status_code == 404):
        raise Unreachable(f"Nomad answered {reply.status_code} when it was asked about the job.")
    return reply


def decoded(reply: httpx.Response, kind: type[T]) -> T | None:
    try:
        return parsing.decode(reply.content, kind) if reply.is_success else None
    except parsing.MALFORMED:
        raise Unreachable("Nomad's answer about the job cannot be read.") from None


def submission_of(client: httpx.Client, wanted: Locator) -> Submission | None:
    """Returns None if Nomad no longer has the job or its allocations, which leaves the answer to the ledger."""
    path, scope = f"job/{quote(wanted.job, safe='')}", {"namespace": wanted.namespace}
    job = decoded(fetch(client, path, **scope), wire.Job)
    if job is None or wanted.job != job.ID:
        return None
    if launches_others(job):
        listed = decoded(fetch(client, "jobs", prefix=f"{job.ID}/", **scope), list[wire.Job]) or []
        launched = [child for child in listed if child.ParentID == job.ID and child.CreateIndex > job.JobModifyIndex]
        if launched:
            return submission_of(client, wanted._replace(job=max(launched, key=lambda child: child.CreateIndex).ID))
        if not job.Stop:
            return Submission(job.Namespace, job.ID, "running", "It is registered, and has launched nothing yet.")
    # Evaluations are read before allocations, so that a finished evaluation's placements are among those.
    evaluations = decoded(fetch(client, f"{path}/evaluations", **scope), list[wire.Evaluation])
    reply = fetch(client, f"{path}/allocations", **scope)
    allocations, now = decoded(reply, list[wire.NomadAllocation]), sent_at(reply) or time.time()
    if evaluations is None or allocations is None:
        return None
    deployments = []
    if job.Type not in ("batch", "sysbatch"):
        deployments = decoded(fetch(client, f"{path}/deployments", **scope), list[wire.Deployment]) or []
    groups = [group for group in job.TaskGroups or () if wanted.name in ("", group.Name)]
    return SubmittedJob(job, evaluations, allocations, deployments, now).judge(groups) if groups else None


class SubmittedJob:
    """Holds what Nomad says of a job, and judges its newest version."""

    def __init__(
        self,
        job: wire.Job,
        evaluations: list[wire.Evaluation],
        allocations: list[wire.NomadAllocation],
        deployments: list[wire.Deployment],
        now: float,
    ) -> None:
        self.job, self.allocations = job, allocations
        self.now = now  # This is on Nomad's clock.
        self.evaluations = [each for each in evaluations if each.CreateIndex >= job.CreateIndex]
        self.deployments = {each.JobVersion: each for each in sorted(deployments, key=lambda each: each.CreateIndex)}
        self.undecided = any(e.Status == "pending" and wire.seconds(e.WaitUntil) is None for e in self.evaluations)

    def judge(self, groups: list[wire.Group]) -> Submission | None:
        job, version = self.job, self.job.Version
        if job.Stop:
            return self.result("stopped", "It was stopped.")
        if (previous := self.deployments.get(version - 1)) and self.is_automatic_revert(previous):
            return self.failed_rollout(previous)
        if self.undecided:
            return self.result("waiting", f"Nomad has yet to evaluate version {version}.")
        states = {group.Name: self.state_of(group) for group in groups}
        if failed := [name for name, state in states.items() if state == "failed"]:
            return self.result("failed", f"Group {failed[0]} failed, and Nomad will not try it again.")
        if (deployment := self.deployments.get(version)) and self.has_failed(deployment):
            return self.failed_rollout(deployment)
        if "waiting" in states.values():
            if job.Status == "dead" and not self.allocations and job.Type not in PER_NODE:
                return None
            return self.result("waiting", f"Not all copies of version {version} run yet.")
        if "running" in states.values():
            return self.result("running", f"Version {version} is running.")
        if "succeeded" in states.values():
            return self.result("succeeded", f"Version {version} has succeeded.")
        return self.result("running", f"Version {version} asks for no copies.")

    def has_failed(self, deployment: wire.Deployment) -> bool:
        """Says whether a deployment failed, and the job has not been run again since."""
        return deployment.Status == "failed" and not self.run_again_after(deployment.ModifyIndex)

    def is_automatic_revert(self, previous: wire.Deployment) -> bool:
        """Says whether Nomad made this version itself, by going back to a stable one when `previous` failed."""
        reverted = previous.Status == "failed" and ROLLING_BACK in previous.StatusDescription
        return reverted and not self.run_again_after(self.job.JobModifyIndex)

    def run_again_after(self, index: int) -> bool:
        # Running an unchanged job makes an evaluation and no version.
        return any(each.TriggeredBy == "job-register" and each.CreateIndex > index for each in self.evaluations)

    def failed_rollout(self, deployment: wire.Deployment) -> Submission:
        detail = f"The deployment of version {deployment.JobVersion} failed: {deployment.StatusDescription}."
        return self.result("failed", detail, deployment.JobVersion)

    def result(self, state: SubmissionState, detail: str, version: int | None = None) -> Submission:
        version = self.job.Version if version is None else version
        own = sorted((a for a in self.allocations if a.JobVersion == version), key=lambda a: -a.ModifyIndex)
        starts = (wire.seconds(task.StartedAt) for a in own for task in (a.TaskStates or {}).values())
        failed = tuple(a.ID for a in own if failures.is_failure(a))
        since = max(filter(None, starts), default=None) if state == "running" else None
        return Submission(self.job.Namespace, self.job.ID, state, detail, since, failed)

    def state_of(self, group: wire.Group) -> SubmissionState | None:
        """Returns None for a group that asks for no copies."""
        if not group.Count:
            return None
        of_group = [each for each in self.allocations if each.TaskGroup == group.Name]
        wanted = [each for each in of_group if each.DesiredStatus == "run" and not each.NextAllocation]
        per_node = self.job.Type in PER_NODE
        # Each copy is judged by its latest allocation. Names repeat across nodes in a system job.
        latest = {
            each.NodeID if per_node else each.Name: each
            for each in sorted(of_group, key=lambda each: each.CreateIndex)
            if each.JobVersion == self.job.Version and (each.DesiredStatus == "run" or self.has_succeeded(each))
        }
        blocked = any(e.Status == "blocked" and group.Name in (e.FailedTGAllocs or ()) for e in self.evaluations)
        states = list(self.copy_states(group, list(latest.values()), blocked))
        if "failed" in states:
            return "failed"
        outdated = any(a.JobVersion != self.job.Version and a.ClientStatus in ("pending", "running") for a in wanted)
        short = (blocked or not states) if per_node else len(states) < group.Count
        return (
            "waiting" if short or outdated or "waiting" in states else "running" if "running" in states else "succeeded"
        )

    def has_succeeded(self, allocation: wire.NomadAllocation) -> bool:
        """Says whether a batch copy ran to its end. One that was stopped is `complete` too, and was told to end."""
        events = (event.Type for task in (allocation.TaskStates or {}).values() for event in task.Events or ())
        complete = allocation.ClientStatus == "complete" and not failures.timed_out(allocation)
        undisturbed = allocation.DesiredStatus == "run" or "Killing" not in events
        return complete and undisturbed and self.job.Type in ("batch", "sysbatch")

    def copy_states(
        self, group: wire.Group, copies: list[wire.NomadAllocation], blocked: bool
    ) -> Iterator[SubmissionState]:
        mains = [task.Name for task in group.Tasks or () if not (task.lifecycle and task.lifecycle.Hook)]
        deployment = self.deployments.get(self.job.Version)
        rollout = (
            (deployment.TaskGroups or {}).get(group.Name) if deployment and deployment.Status == "running" else None
        )
        unproven = rollout is not None and has_checks(group) and rollout.HealthyAllocs < rollout.DesiredTotal
        for copy in copies:
            tasks = [(copy.TaskStates or {}).get(name) or wire.TaskState() for name in mains]
            if self.has_succeeded(copy):
                yield "succeeded"
            elif copy.ClientStatus == "failed" or failures.timed_out(copy):
                retried = copy.FollowupEvalID or copy.NextAllocation or (blocked and self.job.Type not in PER_NODE)
                undecided = rollout is not None and self.now < copy.ModifyTime * wire.NANO + ROLLOUT_DECIDES
                yield "waiting" if retried or undecided else "failed"
            elif copy.ClientStatus == "running" and not unproven and all(map(is_up, tasks)):
                yield "running"
            else:
                yield "waiting"


def has_checks(group: wire.Group) -> bool:
    return group.Update is not None and group.Update.HealthCheck == "checks" and any(checks_of(group))


def is_up(task: wire.TaskState) -> bool:
    return task.State == "running" or (task.State == "dead" and not task.Failed)
