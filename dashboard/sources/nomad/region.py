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
from dashboard.sources.durations import BatchRuns
from dashboard.sources.nomad import failures, launches, parsing, tasks, wire
from dashboard.sources.nomad.allocations import OUTCOMES, ended_fact, unfinished_fact
from dashboard.sources.nomad.cluster import Cluster
from dashboard.sources.nomad.jobs import AllocationState, GroupState, JobState
from dashboard.sources.nomad.lookups import LookupAnswer, Lookups, TimerKey
from dashboard.sources.nomad.needs import claim_of
from dashboard.sources.nomad.nodes import node_fact
from dashboard.sources.nomad.placed import PlacedWaits
from dashboard.sources.nomad.volumes import VolumeIndex
from dashboard.sources.nomad.waits import PENDING_GRACE, WaitResolver
from dashboard.sources.nomad.wire import NANO
from dashboard.sources.timers import Timers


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
        self.launches: dict[tuple[str, str], set[JobState]] = {}  # Each periodic job maps to its unfinished launches.
        self.unsent: list[Fact] = []
        self.changed_jobs: dict[JobState, None] = {}
        self.changed_allocations: dict[str, None] = {}
        self.timers = Timers[TimerKey]()
        self.lookups = Lookups()
        self.volumes = VolumeIndex()
        self.batch_runs = BatchRuns()
        self.placed_waits = PlacedWaits(self.placed, self.cluster, self.timers, self.lookups)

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
                if evaluation.ID not in job.evaluations:
                    self.report_evaluation(evaluation)
                job.set_evaluation(evaluation, repeated=event.Type == "PlanResult")
            elif spec := payload.job:
                self.advance_clock(spec.SubmitTime)
                # Before 1.11.3 a purged job has no flag, and its Stop may be false.
                removed = payload.deleted or event.Type in ("JobDeregistered", "JobBatchDeregistered")
                job = self.job(spec.Namespace, spec.ID)
                job.set_spec(spec, removed=removed)
                if payload.deleted or (removed and not spec.Stop):
                    purged += job.unfinished
                    for group in job.groups.values():
                        group.spent.clear()
                        self.volumes.sticky.pop(group.work, None)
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

    def apply_answer(self, answer: LookupAnswer) -> None:
        self.mark_changed(self.lookups.store(answer))

    def mark_changed(self, keys: Iterable[TimerKey]) -> None:
        for key in keys:
            if isinstance(key, str):
                self.changed_allocations[key] = None
            elif key in self.jobs:
                self.changed_jobs[self.jobs[key]] = None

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
            self.volumes.set_node(node.ID, node.HostVolumes)
            if self.cluster.set_node(fact := node_fact(node, self.now)):
                self.unsent.append(fact)
                self.mark_changed(key for key, old in self.placed_waits.migrations.items() if old.NodeID == node.ID)

    def drop_node(self, key: str) -> None:
        self.node_indexes.pop(key, None)
        self.volumes.set_node(key, None)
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
        if wanted and status == "unknown" and not allocation.NextAllocation:
            group.disconnected.add(key)
        elif group.disconnected:
            group.disconnected.discard(key)
        if status in ("failed", "lost") and job.type in ("service", "system"):
            slot = allocation.NodeID if job.per_node else allocation.Name
            if (wanted or status == "lost") and not allocation.NextAllocation:
                group.spent[slot] = allocation
            elif slot in group.spent and key == group.spent[slot].ID:
                del group.spent[slot]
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
            self.placed_waits.note_successor(placed, successor)

    def place(self, allocation: wire.NomadAllocation, wanted_at: float | None) -> AllocationState:
        job = self.job(allocation.Namespace, allocation.JobID)
        group = job.group(allocation.TaskGroup)
        # An allocation that has ended was counted when it was new, and is only being written again.
        if allocation.ClientStatus not in OUTCOMES:
            group.finished.pop(allocation.Name, None)
            group.spent.pop(allocation.NodeID if job.per_node else allocation.Name, None)
            job.abandoned = False
            if allocation.CreateIndex > group.queued_index:
                group.queued, group.placed_index = max(group.queued - 1, 0), allocation.CreateIndex
            if allocation.CreateIndex == allocation.ModifyIndex:
                evaluation = job.evaluations.get(allocation.EvalID)
                wanted_at = group.take_oldest() or (job.origin(evaluation) if evaluation else wanted_at)
            if allocation.PreviousAllocation in self.placed:
                self.placed_waits.predecessors.setdefault(allocation.ID, set()).add(allocation.PreviousAllocation)
        job.unfinished[allocation.ID] = None
        self.placed[allocation.ID] = placed = AllocationState(job, group, allocation, wanted_at)
        if group.spec and group.spec.Volumes:
            self.volumes.add(placed)
        return placed

    def drop_allocation(self, key: str) -> None:
        placed = self.placed.pop(key)
        del placed.job.unfinished[key]
        placed.group.wanted.pop(key, None)
        self.cluster.remove(placed.latest.NodeID, key)
        placed.group.stuck.pop(key, None)
        placed.group.disconnected.discard(key)
        self.volumes.remove(key)
        self.batch_runs.forget(key)
        self.placed_waits.forget(key)
        if successor := placed.latest.NextAllocation or placed.latest.PreemptedByAllocation:
            self.placed_waits.predecessors.get(successor, set()).discard(key)
        self.changed_jobs[placed.job] = None

    def flush_facts(self, *, review: bool = True, final: bool = False) -> list[Fact]:
        """Returns the facts that follow from what has been applied since the last call.

        Without `review`, needs that were already waiting keep their diagnoses for now. `final` says that no more events
        will come, so no change is held back to see whether it lasts.
        """
        self.mark_changed(self.timers.pop_due(self.now))
        self.mark_changed(self.batch_runs.changed(self.now))
        if final:
            self.changed_jobs.update(dict.fromkeys(self.jobs.values()))
        for job in self.changed_jobs:
            if job.deployment and job.spec:
                self.review_health(job, (job.deployment.ID, job.deployment.Status, job.spec.JobModifyIndex))
        for key in self.changed_allocations:
            if placed := self.placed.get(key):
                self.report_allocation(placed)
            else:
                self.placed_waits.forget(key)
        self.changed_allocations.clear()
        if final or (review and self.now >= self.cluster.next_review):
            self.changed_jobs.update((cast(JobState, job), None) for job in self.cluster.review(self.now, final=final))
        periodic = {job.key: None for job in self.changed_jobs if job.spec and job.spec.Periodic}
        for job in self.changed_jobs:
            if job.key not in periodic:
                self.report_job(job, final)
            if job.parent and launches.LAUNCH in job.key[1]:
                periodic[self.track_launch(job)] = None
        for parent in periodic:
            if parent in self.jobs:
                self.report_periodic(self.jobs[parent])
        self.changed_jobs.clear()
        unsent, self.unsent, self.cluster.unsent = [*self.cluster.unsent, *self.unsent], [], []
        return unsent

    def review_health(self, job: JobState, judged_by: tuple[object, ...]) -> None:
        """Has a job's copies looked at again if the deployment or version that judges their health has changed."""
        if judged_by != job.judged_by:
            job.judged_by = judged_by
            self.mark_changed(job.unfinished)

    def track_launch(self, job: JobState) -> tuple[str, str]:
        """Notes whether a launch has ended, and returns the key of its periodic job."""
        parent = job.key[0], job.parent
        if job.evaluations or any(group.wanted or group.disconnected for group in job.groups.values()):
            self.launches.setdefault(parent, set()).add(job)
        elif parent in self.launches:
            self.launches[parent].discard(job)
            if not self.launches[parent]:
                del self.launches[parent]
        return parent

    def next_check(self, *, review: bool = True) -> float:
        """Returns the next time at which `flush_facts` may give new facts even if no event arrives."""
        due = self.cluster.next_review if review else math.inf
        return min(due if due > self.now else math.inf, self.timers.next_due)

    def report_evaluation(self, evaluation: wire.Evaluation) -> None:
        """Makes a job searchable by an evaluation's id, which is what `nomad job run` prints."""
        time = evaluation.ModifyTime * NANO
        self.unsent.append(facts.JobAlias(evaluation.Namespace, evaluation.JobID, evaluation.ID, time))

    def report_work(self, job: JobState, group: GroupState) -> None:
        if not group.work_reported and (job.parent or group.spec):
            group.work_reported = True
            self.unsent.append(facts.Work(group.work, self.now, job.parent, priority=job.priority, version=job.version))

    def report_allocation(self, placed: AllocationState) -> None:
        """Sends an allocation's fact if it has changed, and forgets an allocation that has ended."""
        allocation = placed.latest
        mains = tasks.main_tasks(allocation)
        if allocation.ClientStatus in OUTCOMES:
            fact = ended_fact(placed, mains)
        else:
            fact = unfinished_fact(placed, mains, *self.placed_waits.explain(placed, mains, self.now))
        placed.unreachable = allocation.ClientStatus == "unknown"
        self.batch_runs.update(placed, fact, self.now)
        if (allocation.ID in self.batch_runs.overdue) != placed.claim.overdue:
            placed.claim = replace(placed.claim, overdue=not placed.claim.overdue)
            fact = replace(fact, claim=placed.claim)
        self.cluster.note_waiting(allocation.ID, fact.waiting, placed.claim)
        reported = fact.waiting, fact.started_at, fact.outcome, fact.claim
        if reported != placed.reported:
            if fact.started_at and not placed.start_reported:
                self.placed_waits.start_times.add(placed, fact.started_at - fact.placed_at)
            if fact.waiting and fact.waiting.verdict is not facts.Verdict.CLEARS:
                placed.group.stuck[allocation.ID] = fact.waiting
            else:
                placed.group.stuck.pop(allocation.ID, None)
            self.changed_jobs[placed.job] = None
            placed.reported = reported
            self.report_work(placed.job, placed.group)
            self.unsent.append(fact)
        if fact.ended_at is not None:
            if failures.is_failure(allocation):
                self.unsent.append(failures.failure_of(fact.work, allocation, placed.seen, fact.ended_at))
            self.drop_allocation(allocation.ID)

    def report_job(self, job: JobState, final: bool) -> None:
        """Sends the queues of a job's groups if they have changed, and forgets a job that has nothing open."""
        if job.may_wait:
            resolver = WaitResolver(
                job, self.cluster, self.volumes, self.lookups, self.now, complete_view=self.complete_view
            )
            if (since := resolver.changing_since) and self.now < since + PENDING_GRACE and not (final or job.stopped):
                self.timers.set(job.key, since + PENDING_GRACE)
                return
            for group in job.groups.values():
                self.report_queue(job, group, resolver.waits(group))
            for need in job.needs - resolver.needs:
                self.cluster.unsubscribe(need, job)
            job.needs = resolver.needs
            self.lookups.set(job.key, resolver.lookups)
            self.timers.set(job.key, resolver.recheck_at)
            if resolver.recheck_at:
                return
        if job.forgettable:
            for need in job.needs:
                self.cluster.unsubscribe(need, job)
            self.jobs.pop(job.key, None)

    def report_periodic(self, job: JobState) -> None:
        """Sends the wait for a periodic job's skipped launches, under the name of its first group."""
        wait, recheck_at = launches.overlap_wait(job, self.launches.get(job.key, ()), self.now)
        self.timers.set(job.key, recheck_at)
        first = job.group(job.spec.TaskGroups[0].Name) if wait and job.spec and job.spec.TaskGroups else None
        for group in job.groups.values():
            self.report_queue(job, group, (wait,) if wait and group is first else ())
        if job.forgettable:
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
