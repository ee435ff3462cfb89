"""Tracks what is open in one Nomad region, and turns changes into facts.

Callers apply Nomad's objects in the order of their arrival, and then call `flush_facts`.
"""

import heapq
import math
from collections.abc import Iterable
from itertools import count
from typing import cast

from msgspec.structs import replace

from dashboard import facts
from dashboard.explain.fit import PlacedAllocation
from dashboard.facts import Fact, Outcome
from dashboard.sources.nomad import failures, tasks, wire
from dashboard.sources.nomad.cluster import Cluster
from dashboard.sources.nomad.jobs import AllocationState, GroupState, JobState
from dashboard.sources.nomad.needs import claim_of
from dashboard.sources.nomad.nodes import node_fact
from dashboard.sources.nomad.waits import PENDING_GRACE, WaitResolver
from dashboard.sources.nomad.wire import NANO

OUTCOMES = {"complete": Outcome.SUCCEEDED, "failed": Outcome.FAILED, "lost": Outcome.LOST}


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
        # A timer has a job or an allocation checked again even if no event mentions it.
        self.alarms: dict[str | tuple[str, str], float] = {}
        self.alarm_order: list[tuple[float, int, str | tuple[str, str]]] = []
        self.serial = count()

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
            node = wire.decode_node(event.Payload.node)
        except wire.MALFORMED:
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
        if resized:
            placed.claim = claim_of(allocation.AllocatedResources)
        if resized or allocation.DesiredStatus != placed.latest.DesiredStatus:
            self.cluster.add(allocation.NodeID, key, PlacedAllocation(group.work, placed.claim, stopping=not wanted))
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
        self.alarms.pop(key, None)
        self.changed_jobs[placed.job] = None

    def flush_facts(self, *, review: bool = True, final: bool = False) -> list[Fact]:
        """Returns the facts that follow from what has been applied since the last call.

        Without `review`, needs that were already waiting keep their diagnoses for now. `final` says that no more events
        will come, so no change is held back to see whether it lasts.
        """
        while self.alarm_order and self.alarm_order[0][0] <= self.now:
            time, _, subject = heapq.heappop(self.alarm_order)
            if self.alarms.get(subject) == time:
                self.ring(subject)
        if final:
            self.changed_jobs.update(dict.fromkeys(self.jobs.values()))
        for key in self.changed_allocations:
            if placed := self.placed.get(key):
                self.report_allocation(placed)
            else:
                self.predecessors.pop(key, None)
        self.changed_allocations.clear()
        if final or (review and self.now >= self.cluster.next_review):
            self.changed_jobs.update(
                (cast(JobState, job), None) for job in self.cluster.review(self.now, final=final)
            )
        for job in self.changed_jobs:
            self.report_job(job, final)
        self.changed_jobs.clear()
        unsent, self.unsent, self.cluster.unsent = [*self.cluster.unsent, *self.unsent], [], []
        return unsent

    def next_check(self, *, review: bool = True) -> float:
        """Returns the next time at which `flush_facts` may give new facts even if no event arrives."""
        due = self.cluster.next_review if review else math.inf
        return min(due if due > self.now else math.inf, self.alarm_order[0][0] if self.alarm_order else math.inf)

    def set_alarm(self, subject: str | tuple[str, str], time: float | None) -> None:
        if time is not None and time < self.alarms.get(subject, math.inf):
            self.alarms[subject] = time
            heapq.heappush(self.alarm_order, (time, next(self.serial), subject))

    def ring(self, subject: str | tuple[str, str]) -> None:
        del self.alarms[subject]
        if isinstance(subject, str):
            self.changed_allocations[subject] = None
        elif subject in self.jobs:
            self.changed_jobs[self.jobs[subject]] = None

    def report_work(self, job: JobState, group: GroupState) -> None:
        if not group.work_reported and (job.parent or group.spec):
            group.work_reported = True
            self.unsent.append(facts.Work(group.work, self.now, job.parent))

    def report_allocation(self, placed: AllocationState) -> None:
        allocation, work = placed.latest, placed.group.work
        placed_at, mains = allocation.CreateTime * NANO, tasks.main_tasks(allocation)
        # Tasks are timed by the client's clock, and placements by the server's.
        started_at = (started := tasks.started_at(mains)) and max(started, placed_at)
        waiting = ended_at = None
        if outcome := OUTCOMES.get(allocation.ClientStatus):
            ends = [wire.seconds(state.FinishedAt) for state in mains.values()]
            last = max(filter(None, ends)) if ends and all(ends) else allocation.ModifyTime * NANO
            time = ended_at = max(last, started_at or placed_at)
            failed = failures.is_failure(allocation)
            if not failed and allocation.DesiredStatus != "run":
                outcome = Outcome.CANCELLED
            # An allocation that ran too briefly to be reported as running stopped waiting when it started.
            if started_at and placed.reported and placed.reported[1] is None:
                time = started_at
        else:
            waiting, time = self.waiting_state(allocation, mains)
            if waiting is None and started_at and not (placed.reported and placed.reported[1]):
                time = started_at
            elif waiting and waiting.reason is facts.Reason.STARTING and placed.reported is None and not started_at:
                time = placed_at
            elif placed.unreachable:
                # Its tasks may have kept running, in which case no task event dates its return.
                time = allocation.ModifyTime * NANO
        placed.unreachable = allocation.ClientStatus == "unknown"
        reported = waiting, started_at, outcome, placed.claim
        if reported != placed.reported:
            placed.reported = reported
            self.report_work(placed.job, placed.group)
            self.unsent.append(
                facts.Allocation(
                    *(work, allocation.ID, allocation.NodeID, max(time, placed_at), placed_at, waiting),
                    *(placed.wanted_at, started_at, ended_at, outcome, allocation.ID[:8], placed.claim),
                )
            )
        if ended_at is not None:
            if failed:
                self.unsent.append(failures.failure_of(work, allocation, placed.seen, ended_at))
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
        self.set_alarm(allocation.ID, recheck_at)
        return waiting, max(time, written_at) if earlier is not None else time

    def report_job(self, job: JobState, final: bool) -> None:
        may_wait = job.evaluations or job.deployment or job.abandoned or job.needs or job.per_node
        if may_wait or any(group.reported for group in job.groups.values()):
            resolver = WaitResolver(job, self.cluster, self.now, complete_view=self.complete_view)
            if (since := resolver.changing_since) and self.now < since + PENDING_GRACE and not (final or job.stopped):
                self.set_alarm(job.key, since + PENDING_GRACE)
                return
            for group in job.groups.values():
                self.report_queue(job, group, resolver.waits(group))
            for need in job.needs - resolver.needs:
                self.cluster.unsubscribe(need, job)
            job.needs = resolver.needs
            self.set_alarm(job.key, resolver.recheck_at)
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
