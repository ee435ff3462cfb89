"""Tracks what is open in one Nomad region, and turns changes into facts.

Callers apply Nomad's objects in the order of their arrival, and then call `flush_facts`.
"""

import math
from collections.abc import Iterable
from typing import cast

from msgspec.structs import replace

from dashboard import facts
from dashboard.explain.fit import PlacedAllocation
from dashboard.facts import Fact
from dashboard.sources.nomad import failures, parsing, tasks, wire
from dashboard.sources.nomad.allocations import OUTCOMES, ended_fact, unfinished_fact
from dashboard.sources.nomad.cluster import Cluster
from dashboard.sources.nomad.jobs import AllocationState, GroupState, JobState
from dashboard.sources.nomad.needs import claim_of
from dashboard.sources.nomad.nodes import node_fact
from dashboard.sources.nomad.timers import Timers
from dashboard.sources.nomad.waits import PENDING_GRACE, WaitResolver
from dashboard.sources.nomad.wire import NANO


class RegionState:
    def __init__(self, *, complete_view: bool) -> None:
        """`complete_view` says that every node and allocation of the region is visible."""
        self.complete_view = complete_view
        self.now = 0.0  # Events have no time of their own, so this is the newest time in any payload.
        self.skipped = 0
        self.cluster = Cluster()
        self.node_indexes: dict[str, int] = {}
        self.jobs: dict[tuple[str, str], JobState] = {}
        self.placed: dict[str, AllocationState] = {}
        self.predecessors: dict[str, set[str]] = {}  # Each allocation maps to the stopping ones that it waits for.
        self.unsent: list[Fact] = []
        self.changed_jobs: dict[JobState, None] = {}
        self.changed_allocations: dict[str, None] = {}
        self.timers = Timers()

    def apply(self, events: Iterable[wire.Event]) -> None:
        """Applies stream events by their payload, because an event's `Type` names the write and not the object."""
        purged: list[str] = []
        for event in events:
            payload = event.Payload
            if payload.allocation:
                self.set_allocation(payload.allocation)
            elif evaluation := payload.evaluation:
                self.advance_clock(evaluation.ModifyTime)
                job = self.job(evaluation.Namespace, evaluation.JobID)
                job.set_evaluation(evaluation, repeated=event.Type == "PlanResult")
            elif spec := payload.job:
                self.advance_clock(spec.SubmitTime)
                # Before 1.11.3 a purged job has no flag, and its Stop may be false.
                removed = payload.deleted or event.Type in ("JobDeregistered", "JobBatchDeregistered")
                job = self.job(spec.Namespace, spec.ID)
                job.set_spec(spec, removed=removed)
                if payload.deleted or (removed and not spec.Stop):
                    purged += job.unfinished
            elif payload.deployment:
                self.set_deployment(payload.deployment, int(self.now / NANO))
            elif payload.node:
                if event.Type != "AllocationUpdated" or event.Key not in self.node_indexes:
                    self.apply_node(event)
            elif event.Topic in ("Allocation", "Evaluation", "Job", "Deployment", "Node"):
                self.skipped += 1
        for key in purged:
            self.cancel(self.placed[key].latest)

    def cancel(self, allocation: wire.NomadAllocation) -> None:
        """Ends an allocation of a purged job. Nomad deletes even running ones, and sends no event for them."""
        if allocation.ClientStatus not in OUTCOMES:
            now = int(self.now / NANO)
            self.set_allocation(replace(allocation, ClientStatus="complete", DesiredStatus="stop", ModifyTime=now))

    def apply_node(self, event: wire.Event) -> None:
        try:
            node = parsing.decode_node(event.Payload.node)
        except parsing.MALFORMED:
            self.skipped += 1
            return
        if event.Type == "NodeDeregistration":
            self.drop_node(node.ID)
        else:
            self.set_node(node)

    def advance_clock(self, nanos: int) -> None:
        self.now = max(self.now, nanos * NANO)

    def job(self, namespace: str, name: str) -> JobState:
        job = self.jobs.get((namespace, name)) or self.jobs.setdefault((namespace, name), JobState(namespace, name))
        self.changed_jobs[job] = None
        return job

    def set_node(self, node: wire.NomadNode) -> None:
        if node.ModifyIndex >= self.node_indexes.get(node.ID, 0):
            self.node_indexes[node.ID] = node.ModifyIndex
            self.now = max(self.now, node.StatusUpdatedAt)
            self.cluster.note_version((node.Attributes or {}).get("nomad.version", ""))
            if self.cluster.set_node(fact := node_fact(node, self.now)):
                self.unsent.append(fact)

    def drop_node(self, key: str) -> None:
        self.node_indexes.pop(key, None)
        if machine := self.cluster.table.get(key):
            self.unsent.append(fact := replace(machine.node, state=facts.GONE, time=self.now))
            self.cluster.set_node(fact)

    def set_deployment(self, deployment: wire.Deployment, written_at: int = 0) -> None:
        """Applies a deployment.

        Nomad clears `ModifyTime` when the status changes, so `written_at` replaces it. That is 0 if it is unknown too.
        """
        self.advance_clock(deployment.ModifyTime)
        deployment.ModifyTime = deployment.ModifyTime or written_at
        job = self.job(deployment.Namespace, deployment.JobID)
        known = job.deployment
        if not known or (deployment.CreateIndex, deployment.ModifyIndex) >= (known.CreateIndex, known.ModifyIndex):
            job.deployment = deployment

    def set_allocation(self, allocation: wire.NomadAllocation, wanted_at: float | None = None) -> None:
        """Applies an allocation. `wanted_at` dates the request for one that was placed before whywait saw it."""
        key = allocation.ID
        placed = self.placed.get(key)
        if placed is None:
            placed = self.place(allocation, wanted_at)
        elif allocation.ModifyIndex < placed.latest.ModifyIndex:
            return
        self.advance_clock(allocation.ModifyTime)
        group, status, wanted = placed.group, allocation.ClientStatus, allocation.DesiredStatus == "run"
        resized = placed.reported is None or allocation.AllocatedResources != placed.latest.AllocatedResources
        job = placed.job
        resized |= bool(job.type) and (not placed.claim.kind or placed.claim.priority != job.priority)
        if resized:
            placed.claim = claim_of(allocation.AllocatedResources, self.cluster.old_accounting, job.type, job.priority)
        if resized or allocation.DesiredStatus != placed.latest.DesiredStatus:
            holder = PlacedAllocation(group.work, placed.claim, not wanted, job.parent, placed.wanted_at)
            self.cluster.add(allocation.NodeID, key, holder)
        placed.latest, placed.seen = allocation, failures.collect_events(allocation, placed.seen)
        self.changed_jobs[placed.job] = self.changed_allocations[key] = None
        if wanted and status in ("pending", "running"):
            group.wanted[key] = allocation
        else:
            group.wanted.pop(key, None)
        if status in ("failed", "lost"):
            group.last_failure_at = max(group.last_failure_at, allocation.ModifyTime * NANO)
        if status in ("failed", "lost") and allocation.FollowupEvalID and not allocation.NextAllocation:
            group.retries[key] = allocation
        elif group.retries:
            group.retries.pop(key, None)
        if wanted and status in ("complete", "failed") and not allocation.NextAllocation:
            group.finished[allocation.NodeID if placed.job.per_node else allocation.Name] = status
        if successor := allocation.NextAllocation or allocation.PreemptedByAllocation:
            self.changed_allocations[successor] = None
            if status not in OUTCOMES:
                self.predecessors.setdefault(successor, set()).add(key)

    def place(self, allocation: wire.NomadAllocation, wanted_at: float | None) -> AllocationState:
        job = self.job(allocation.Namespace, allocation.JobID)
        group = job.group(allocation.TaskGroup)
        # An allocation that has ended was counted when it was new, and is only being written again.
        if allocation.ClientStatus not in OUTCOMES:
            group.finished.pop(allocation.Name, None)
            job.abandoned = False
            if allocation.CreateIndex > group.queued_index:
                group.queued, group.placed_index = max(group.queued - 1, 0), allocation.CreateIndex
            if allocation.CreateIndex == allocation.ModifyIndex:
                evaluation = job.evaluations.get(allocation.EvalID)
                wanted_at = group.take_oldest() or (job.origin(evaluation) if evaluation else wanted_at)
            if allocation.PreviousAllocation in self.placed:
                self.predecessors.setdefault(allocation.ID, set()).add(allocation.PreviousAllocation)
        job.unfinished[allocation.ID] = None
        self.placed[allocation.ID] = placed = AllocationState(job, group, allocation, wanted_at)
        return placed

    def drop_allocation(self, key: str) -> None:
        placed = self.placed.pop(key)
        del placed.job.unfinished[key]
        placed.group.wanted.pop(key, None)
        self.cluster.remove(placed.latest.NodeID, key)
        self.predecessors.pop(key, None)
        self.predecessors.get(placed.latest.NextAllocation or placed.latest.PreemptedByAllocation, set()).discard(key)
        self.timers.cancel(key)
        self.changed_jobs[placed.job] = None

    def flush_facts(self, *, review: bool = True, final: bool = False) -> list[Fact]:
        """Returns the facts that follow from what has been applied since the last call.

        Without `review`, needs that were already waiting keep their diagnoses for now. `final` says that no more events
        will come, so no change is held back to see whether it lasts.
        """
        for due in self.timers.pop_due(self.now):
            if isinstance(due, str):
                self.changed_allocations[due] = None
            elif due in self.jobs:
                self.changed_jobs[self.jobs[due]] = None
        if final:
            self.changed_jobs.update(dict.fromkeys(self.jobs.values()))
        for key in self.changed_allocations:
            if placed := self.placed.get(key):
                self.report_allocation(placed)
            else:
                self.predecessors.pop(key, None)
        self.changed_allocations.clear()
        if final or (review and self.now >= self.cluster.next_review):
            self.changed_jobs.update((cast(JobState, job), None) for job in self.cluster.review(self.now, final=final))
        for job in self.changed_jobs:
            self.report_job(job, final)
        self.changed_jobs.clear()
        unsent, self.unsent, self.cluster.unsent = [*self.cluster.unsent, *self.unsent], [], []
        return unsent

    def next_check(self, *, review: bool = True) -> float:
        """Returns the next time at which `flush_facts` may give new facts even if no event arrives."""
        due = self.cluster.next_review if review else math.inf
        return min(due if due > self.now else math.inf, self.timers.next_due)

    def report_work(self, job: JobState, group: GroupState) -> None:
        if not group.work_reported and (job.parent or group.spec):
            group.work_reported = True
            self.unsent.append(facts.Work(group.work, self.now, job.parent, priority=job.priority))

    def report_allocation(self, placed: AllocationState) -> None:
        """Sends an allocation's fact if it has changed, and forgets an allocation that has ended."""
        allocation = placed.latest
        mains = tasks.main_tasks(allocation)
        if allocation.ClientStatus in OUTCOMES:
            fact = ended_fact(placed, mains)
        else:
            fact = unfinished_fact(placed, mains, *self.waiting_state(allocation, mains))
        placed.unreachable = allocation.ClientStatus == "unknown"
        self.cluster.note_waiting(allocation.ID, fact.waiting)
        reported = fact.waiting, fact.started_at, fact.outcome, fact.claim
        if reported != placed.reported:
            placed.reported = reported
            self.report_work(placed.job, placed.group)
            self.unsent.append(fact)
        if fact.ended_at is not None:
            if failures.is_failure(allocation):
                self.unsent.append(failures.failure_of(fact.work, allocation, placed.seen, fact.ended_at))
            self.drop_allocation(allocation.ID)

    def waiting_state(
        self, allocation: wire.NomadAllocation, mains: dict[str, wire.TaskState]
    ) -> tuple[facts.Explanation | None, float]:
        """Returns why an unfinished allocation is not running, or None if it is not waiting, and since when."""
        written_at = allocation.ModifyTime * NANO
        if allocation.DesiredStatus != "run":
            return None, written_at
        if allocation.ClientStatus == "unknown":
            return None if allocation.NextAllocation else tasks.explain_unreachable(allocation.NodeName), written_at
        if (earlier := self.predecessors.get(allocation.ID)) is not None and tasks.setup_not_begun(allocation):
            for key in sorted(earlier):
                if (old := self.placed.get(key)) and old.latest.ClientStatus in ("pending", "running"):
                    return tasks.explain_predecessor(old.latest, allocation.NodeName), allocation.CreateTime * NANO
            written_at = self.now
        waiting, time, recheck_at = tasks.why_not_running(allocation, mains, self.now)
        self.timers.set(allocation.ID, recheck_at)
        return waiting, max(time, written_at) if earlier is not None else time

    def report_job(self, job: JobState, final: bool) -> None:
        """Sends the queues of a job's groups if they have changed, and forgets a job that has nothing open."""
        may_wait = job.evaluations or job.deployment or job.abandoned or job.needs or job.per_node
        if may_wait or any(group.reported for group in job.groups.values()):
            resolver = WaitResolver(job, self.cluster, self.now, complete_view=self.complete_view)
            if (since := resolver.changing_since) and self.now < since + PENDING_GRACE and not (final or job.stopped):
                self.timers.set(job.key, since + PENDING_GRACE)
                return
            for group in job.groups.values():
                self.report_queue(job, group, resolver.waits(group))
            for need in job.needs - resolver.needs:
                self.cluster.unsubscribe(need, job)
            job.needs = resolver.needs
            self.timers.set(job.key, resolver.recheck_at)
        if job.forgettable:
            for need in job.needs:
                self.cluster.unsubscribe(need, job)
            self.jobs.pop(job.key, None)

    def report_queue(self, job: JobState, group: GroupState, waits: tuple[facts.Wait, ...]) -> None:
        if waits or group.since:
            first = min((wait.since or self.now for wait in waits), default=self.now)
            newest = max([job.evaluated_at, *(wait.since or 0 for wait in waits)])
            group.set_waiting_count(sum(wait.count for wait in waits), newest if group.since else first)
        if waits != group.reported:
            group.reported = waits
            self.report_work(job, group)
            self.unsent.append(facts.Queue(group.work, self.now, waits))

    def census(self) -> facts.Census:
        queues = (g.work for job in self.jobs.values() for g in job.groups.values() if g.reported)
        return facts.Census(self.now, frozenset(self.cluster.table.rows), frozenset(self.placed), frozenset(queues))
