"""Reads a snapshot of Nomad's lists, and merges it into a region's state to correct what the stream missed."""

import asyncio
from collections.abc import Awaitable, Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeVar
from urllib.parse import quote

from dashboard.sources.nomad import wire
from dashboard.sources.nomad.allocations import OUTCOMES
from dashboard.sources.nomad.api import NomadApi
from dashboard.sources.nomad.jobs import OPEN, AllocationState
from dashboard.sources.nomad.region import RegionState
from dashboard.sources.nomad.wire import NANO

T = TypeVar("T")
JobKey = tuple[str, str]
CONCURRENT_FETCHES = 4


@dataclass
class Snapshot:
    """A snapshot holds Nomad's lists. They are not read atomically, so each topic has its own index."""

    indexes: dict[str, int]
    node_ids: set[str]
    nodes: list[wire.NomadNode]  # Only the nodes that have changed are here, each with all its fields.
    jobs: list[wire.Job]
    specs: dict[JobKey, wire.Job]
    allocations: list[wire.NomadAllocation]
    evaluations: list[wire.Evaluation]
    deployments: list[wire.Deployment]
    time: float = 0.0  # The last list had been read by this time on Nomad's clock.
    preemption: dict[str, bool] = field(default_factory=dict)


async def fetch_each(keys: Iterable[T], fetch: Callable[[T], Awaitable[None]]) -> None:
    """Calls `fetch` for every key, a few at a time."""
    remaining = iter(keys)

    async def work() -> None:
        for key in remaining:
            await fetch(key)

    async with asyncio.TaskGroup() as group:
        for _ in range(CONCURRENT_FETCHES):
            group.create_task(work())


async def take(
    api: NomadApi,
    node_indexes: dict[str, int],
    known: dict[JobKey, wire.Job],
    placed: Mapping[str, AllocationState] | None = None,
) -> Snapshot:
    """Reads the lists. Their rows lack a job's groups and a node's attributes, so unknown ones are fetched singly."""

    def reuse(row: wire.NomadAllocation) -> wire.NomadAllocation:
        held = same.latest if placed and (same := placed.get(row.ID)) else row
        return held if held == row else row

    stubs, node_index = await api.list_all("nodes", wire.NomadNode)
    jobs, job_index = await api.list_all("jobs", wire.Job)
    evaluations, evaluation_index = await api.list_all("evaluations", wire.Evaluation)
    allocations, allocation_index = await api.list_all(
        "allocations", wire.NomadAllocation, reuse=reuse, resources="true"
    )
    deployments, deployment_index = await api.list_all("deployments", wire.Deployment)
    nodes, specs = [], {}

    async def fetch_node(key: str) -> None:
        if node := await api.get_object(f"node/{quote(key, safe='')}", wire.NomadNode):
            nodes.append(node)

    async def fetch_job(job: wire.Job) -> None:
        spec = known.get((job.Namespace, job.ID))
        if not spec or (spec.ModifyIndex, spec.SubmitTime) != (job.ModifyIndex, job.SubmitTime):
            spec = await api.get_object(f"job/{quote(job.ID, safe='')}", wire.Job, namespace=job.Namespace)
        if spec:
            specs[job.Namespace, job.ID] = spec

    unplaced = {(e.Namespace, e.JobID) for e in evaluations if e.Status in OPEN or e.FailedTGAllocs}
    last_placed = {(a.Namespace, a.JobID): a.CreateIndex for a in sorted(allocations, key=lambda a: a.CreateIndex)}
    await fetch_each((stub.ID for stub in stubs if stub.ModifyIndex != node_indexes.get(stub.ID)), fetch_node)
    await fetch_each((job for job in jobs if may_wait(job, unplaced, last_placed)), fetch_job)
    indexes = {"Node": node_index, "Job": job_index, "Evaluation": evaluation_index}
    indexes |= {"Allocation": allocation_index, "Deployment": deployment_index}
    node_ids = {stub.ID for stub in stubs}
    preemption = await api.preemption()
    return Snapshot(indexes, node_ids, nodes, jobs, specs, allocations, evaluations, deployments, api.now, preemption)


def may_wait(job: wire.Job, unplaced: Container[JobKey], last_placed: Mapping[JobKey, int]) -> bool:
    """Says whether a listed job could have waiting copies.

    A dead job can, if it is a sysbatch job that no node matches or a service whose failed deployment left nothing.
    """
    key = job.Namespace, job.ID
    unmatched = job.Type == "sysbatch" and key in unplaced and last_placed.get(key, 0) < job.JobModifyIndex
    return not job.Stop and (job.Status != "dead" or job.Type == "service" or unmatched)


def subject_of(event: wire.Event) -> str | JobKey:
    job = event.Payload.job
    return (job.Namespace, job.ID) if job else event.Key


def merge(region: RegionState, snapshot: Snapshot, newer: Container[str | JobKey], ended_before: int) -> None:
    """Merges a snapshot into a region's state.

    `newer` holds the objects that the stream has changed since the snapshot began, for which the snapshot is ignored.
    Allocations that ended by the index `ended_before` have been reported already.
    """
    region.cluster.preemption = snapshot.preemption
    for node in snapshot.nodes:
        if node.ID not in newer:
            region.set_node(node)
    for key in region.node_indexes.keys() - snapshot.node_ids:
        if key not in newer:
            region.drop_node(key)
    merge_jobs(region, snapshot, newer)
    origins = dict(origins_of(snapshot.evaluations, snapshot.jobs))
    merge_evaluations(region, snapshot, newer, origins)
    for evaluation in snapshot.evaluations:
        if evaluation.ModifyIndex > ended_before and (evaluation.Namespace, evaluation.JobID) in region.jobs:
            region.report_evaluation(evaluation)
    # The write that fails a deployment also makes an evaluation.
    written_at = {evaluation.CreateIndex: evaluation.CreateTime for evaluation in snapshot.evaluations}
    for deployment in snapshot.deployments:
        if deployment.ID not in newer and (deployment.Namespace, deployment.JobID) in region.jobs:
            region.set_deployment(deployment, written_at.get(deployment.ModifyIndex, 0))
    parents = {(job.Namespace, job.ID): job.ParentID for job in snapshot.jobs if job.ParentID}
    made_at = {evaluation.ID: evaluation.CreateTime for evaluation in snapshot.evaluations}
    for allocation in sorted(snapshot.allocations, key=lambda allocation: allocation.CreateIndex):
        reported = allocation.ClientStatus in OUTCOMES and allocation.ModifyIndex <= ended_before
        known = region.placed.get(allocation.ID)
        if allocation.ID in newer or (known.latest == allocation if known else reported):
            continue
        # The stream reports a purge only for the job, and not for its allocations.
        is_new = allocation.ClientStatus not in OUTCOMES and not known
        if is_new and (allocation.Namespace, allocation.JobID) in newer:
            continue
        job = region.job(allocation.Namespace, allocation.JobID)
        job.parent = job.parent or parents.get(job.key, "")
        # An update in place gives an allocation a later evaluation, which says nothing of when it was wanted.
        made = made_at.get(allocation.EvalID)
        wanted_at = origins.get(allocation.EvalID, made * NANO) if made and made <= allocation.CreateTime else None
        region.set_allocation(allocation, wanted_at)
    for key in region.placed.keys() - {allocation.ID for allocation in snapshot.allocations}:
        if key not in newer:
            region.drop_allocation(key)
    for job_key in abandoned(snapshot):
        if job_key not in newer:
            region.job(*job_key).abandoned = True
    mark_unattended(region, snapshot, newer)


def mark_unattended(region: RegionState, snapshot: Snapshot, newer: Container[str | JobKey]) -> None:
    """Marks the services that lack copies and have no open evaluation. Nomad may have collected those that failed."""
    busy = {(e.Namespace, e.JobID) for e in snapshot.evaluations if e.Status in OPEN}
    for key, spec in snapshot.specs.items():
        listed = spec.ModifyIndex <= snapshot.indexes["Job"] and key not in newer
        job = region.jobs.get(key)
        if job and listed and spec.Type == "service" and key not in busy and not job.evaluations:
            job.unattended = any(group.spec and len(group.wanted) < group.spec.Count for group in job.groups.values())


def abandoned(snapshot: Snapshot) -> Iterator[JobKey]:
    """Yields the services whose current version seems to have had a failed deployment that Nomad garbage-collected.

    A deployment that succeeds marks its version stable, and one is collected only when none of its copies is left.
    """
    busy = {(e.Namespace, e.JobID) for e in snapshot.evaluations if e.Status in (*OPEN, "failed")}
    deployed = {(d.Namespace, d.JobID, d.JobVersion) for d in snapshot.deployments}
    placed = {(a.Namespace, a.JobID, a.JobVersion) for a in snapshot.allocations if a.ClientStatus not in OUTCOMES}
    for key, spec in snapshot.specs.items():
        # A job is fetched after the lists, so its version may be newer than they are.
        listed = spec.ModifyIndex <= snapshot.indexes["Job"]
        unproven = spec.Type == "service" and spec.Status != "pending" and not spec.Stable
        version = (*key, spec.Version)
        if listed and unproven and key not in busy and version not in deployed and version not in placed:
            yield key


def merge_jobs(region: RegionState, snapshot: Snapshot, newer: Container[str | JobKey]) -> None:
    listed = {(row.Namespace, row.ID): row for row in snapshot.jobs}
    for key in [*snapshot.specs, *region.jobs.keys() - snapshot.specs.keys()]:
        row = listed.get(key)
        if key not in newer:
            job = region.job(*key)
            if key in snapshot.specs:
                job.set_spec(snapshot.specs[key])
            job.dead = row is None or row.Status == "dead"
            job.stopped = job.stopped or row is None or row.Stop


def merge_evaluations(
    region: RegionState, snapshot: Snapshot, newer: Container[str | JobKey], origins: dict[str, float]
) -> None:
    still_open = {evaluation.ID for evaluation in snapshot.evaluations if evaluation.Status in OPEN}
    for job in region.jobs.values():
        for key in [key for key in job.evaluations if key not in still_open and key not in newer]:
            del job.evaluations[key]
    for evaluation in sorted(snapshot.evaluations, key=lambda evaluation: evaluation.ModifyIndex):
        followed = evaluation.Status in OPEN or (evaluation.Namespace, evaluation.JobID) in region.jobs
        if evaluation.ID not in newer and followed:
            job = region.job(evaluation.Namespace, evaluation.JobID)
            job.set_evaluation(evaluation)
            if evaluation.Status == "blocked":
                job.origins[evaluation.ID] = origins[evaluation.ID]
    # Only the job summary says how many of a blocked evaluation's copies are still unplaced.
    for row in snapshot.jobs:
        if row.JobSummary and (known := region.jobs.get((row.Namespace, row.ID))):
            for name, summary in (row.JobSummary.Summary or {}).items():
                if (group := known.groups.get(name)) and group.spec:
                    index = max(row.JobSummary.ModifyIndex, snapshot.indexes["Job"])
                    known.set_queued(name, min(summary.Queued, group.spec.Count), index)


def origins_of(evaluations: list[wire.Evaluation], jobs: list[wire.Job]) -> Iterator[tuple[str, float]]:
    """Yields each blocked evaluation's id with the time at which its wait began.

    A newer blocked evaluation cancels the older without linking to it, so its own age understates the wait.
    """
    job_create_indexes = {(job.Namespace, job.ID): job.CreateIndex for job in jobs}  # Evaluations outlive a purge.
    latest: dict[tuple[str, str, str], tuple[wire.Evaluation, float]] = {}
    for evaluation in sorted(evaluations, key=lambda evaluation: evaluation.CreateIndex):
        if evaluation.Status == "blocked" or evaluation.TriggeredBy in ("queued-allocs", "max-plan-attempts"):
            key, origin = (evaluation.Namespace, evaluation.JobID, evaluation.NodeID), evaluation.CreateTime * NANO
            earlier, began = latest.get(key, (None, origin))
            overlaps = earlier and (earlier.Status == "blocked" or earlier.ModifyIndex >= evaluation.CreateIndex)
            if earlier and overlaps and earlier.CreateIndex >= job_create_indexes.get(key[:2], 0):
                origin = began
            latest[key] = evaluation, origin
            yield evaluation.ID, origin
