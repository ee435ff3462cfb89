"""Works out why a task group's copies are not placed."""

import math
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from dashboard import facts
from dashboard.explain import fit
from dashboard.explain.checks import Matcher
from dashboard.explain.diagnose import key_of
from dashboard.explain.node_tests import in_location
from dashboard.explain.reasons import usual
from dashboard.explain.table import NodeTable
from dashboard.explain.tracking import EACH_NODE
from dashboard.facts import Evidence, Explanation, Reason, Verdict, Wait
from dashboard.sources.nomad import evaluations, giving_up, repeats, rollouts, volumes, wire
from dashboard.sources.nomad.cluster import Cluster
from dashboard.sources.nomad.collisions import explain_collision
from dashboard.sources.nomad.dialect import NOMAD_DIALECT
from dashboard.sources.nomad.jobs import GroupState, JobState
from dashboard.sources.nomad.lookups import Lookup, Lookups
from dashboard.sources.nomad.placement_failures import COLLISION, PlacementFailure
from dashboard.sources.nomad.quotas import RECOUNT_EVERY, explain_quota
from dashboard.sources.nomad.scheduling import queued_need
from dashboard.sources.nomad.wire import NANO
from dashboard.wording import clock_time

PENDING_GRACE = 2.0  # An evaluation may be pending for this many seconds before it is reported as a wait.
OVERDUE = 60.0  # A reschedule that is this many seconds late is reported as overdue.
# During a deployment Nomad decides within this many seconds whether to replace a copy that has failed.
REPLACEMENT_GRACE = 10.0
NO_MATCH = (Reason.NO_NODES, Reason.CONSTRAINT, Reason.DRIVER, Reason.NODES_UNAVAILABLE)
DEAD_JOB_NOTE = Evidence("known", "Nomad has marked the job dead. Once a node matches, run it again.")


class WaitResolver:
    """Computes the waits of one job's task groups at one moment."""

    def __init__(
        self,
        job: JobState,
        cluster: Cluster,
        volume_index: volumes.VolumeIndex,
        lookups: Lookups,
        now: float,
        *,
        complete_view: bool,
    ) -> None:
        """`complete_view` is false if allocations or nodes may exist that were never seen."""
        self.job, self.cluster, self.now, self.complete_view = job, cluster, now, complete_view
        self.volume_index, self.answers = volume_index, lookups.answers
        self.lookups: set[Lookup] = set()
        self.needs: set[facts.Need] = set()
        self.recheck_at: float | None = None
        self.blocked = list(job.with_status("blocked"))
        # An evaluation with a WaitUntil is a timer, and not a sign of a backlog.
        self.pending = [e for e in job.with_status("pending") if wire.seconds(e.WaitUntil) is None]
        self.pending_since = min(e.CreateTime for e in self.pending) * NANO if self.pending else None
        self.pool = (job.spec.NodePool or "default") if job.spec else ""

    @property
    def changing_since(self) -> float | None:
        """Returns when Nomad began a change to the job that it has not finished, if there is one.

        A new version arrives just before its evaluation, whose writes then arrive one by one.
        """
        return self.pending_since or (self.job.spec.SubmitTime * NANO if self.job.spec and self.superseded else None)

    @property
    def superseded(self) -> bool:
        """Says whether all the blocked evaluations belong to an earlier version of the job."""
        newest = max((evaluation.CreateIndex for evaluation in self.blocked), default=None)
        return newest is not None and self.job.spec is not None and newest < self.job.spec.JobModifyIndex

    def waits(self, group: GroupState) -> tuple[Wait, ...]:
        job = self.job
        if job.stopped or (job.spec and group.spec is None):
            return ()
        waits = list(self.per_node_waits(group) if job.per_node else self.blocked_waits(group))
        waits += self.reschedule_waits(group, sum(wait.count for wait in waits))
        if group.spec and job.spec:
            explained = sum(wait.count for wait in waits)
            missing = self.missing(group, group.spec) - explained
            if unprocessed := self.unprocessed(group, group.spec, missing, explained):
                same = [wait for wait in waits if wait.explanation.reason is Reason.SCHEDULER and not wait.node]
                waits = [wait for wait in waits if wait not in same]
                waits.append(replace(unprocessed, count=unprocessed.count + sum(wait.count for wait in same)))
            elif job.deployment and job.rollout(group):
                most = self.updatable(group) if job.per_node else group.spec.Count
                waits += tuple(rollouts.held_waits(job, job.deployment, group, waits, self.pool, most))
            elif job.abandoned:
                waits += tuple(rollouts.abandoned_waits(job, group, waits, self.pool))
            if not self.pending:
                waits += tuple(self.given_up_waits(group, group.spec, waits))
        return tuple(waits)

    def recheck(self, time: float) -> None:
        self.recheck_at = min(time, self.recheck_at or time)

    def given_up_waits(self, group: GroupState, spec: wire.Group, others: list[Wait]) -> Iterator[Wait]:
        job = self.job
        if not (job.spec and (group.spent or job.unattended)):
            return
        deploying = job.deployment is not None and job.deployment.Status not in rollouts.ENDED
        if deploying and not group.spent:
            return
        # The evaluation that replaces a failed copy arrives just after the failure.
        grace = REPLACEMENT_GRACE if deploying else PENDING_GRACE * (job.per_node or giving_up.may_reschedule(spec))
        if self.now < (due := group.last_failure_at + grace):
            self.recheck(due)
            # Copies that were given up before this failure still are.
            yield from (wait for wait in group.reported if wait.explanation.reason is Reason.GAVE_UP)
            return
        if job.type == "system":
            taken = {allocation.NodeID for allocation in group.wanted.values()} | {wait.node for wait in others}
            current = (key for key, failed in group.spent.items() if failed.CreateIndex > job.spec.JobModifyIndex)
            machines = (self.cluster.table.get(key) for key in current if key not in taken)
            nodes = [machine.node.key for machine in machines if machine and machine.node.state == facts.READY]
            yield from giving_up.system_waits(job, group, nodes, self.pool)
        elif job.type == "service":
            missing = spec.Count - len(group.wanted) - len(group.disconnected) - sum(wait.count for wait in others)
            if (count := missing if job.unattended else min(missing, len(group.spent))) > 0:
                yield giving_up.service_wait(job, group, spec, count, self.pool)

    def blocked_waits(self, group: GroupState) -> Iterator[Wait]:
        if not (self.blocked and group.queued):
            return
        newest = max(self.blocked, key=lambda evaluation: evaluation.CreateIndex)
        since = min(self.job.origin(newest), self.job.evaluated_at or self.now)
        if newest.TriggeredBy == "max-plan-attempts" and not newest.FailedTGAllocs:
            advice = "Nomad tries again by itself. If it goes on, the servers' log names the node that rejects them."
            explanation = usual(Reason.SCHEDULER, "its plans were rejected too many times", advice)
            yield Wait(explanation, group.queued, self.pool, since=since, last_attempt_at=newest.CreateTime * NANO)
        else:
            need = self.job.need(group, self.cluster.old_accounting)
            if need and (old := self.job.next_to_replace(group)):
                need = replace(need, replaces=old)
            need = need and queued_need(need, self.job, group, group.queued, self.cluster.preemption)
            if need and volumes.requests_of(group):
                wait = self.wait_with_volumes(group, need, since)
            else:
                wait = self.diagnosed_wait(need, group.placement_failure, group.queued, since)
            # Nomad's report on an earlier version does not explain a version that it has yet to evaluate.
            if wait.diagnosis or not (self.pending and self.superseded):
                yield wait

    def wait_with_volumes(self, group: GroupState, need: facts.Need, since: float) -> Wait:
        resolver = volumes.VolumeResolver(self.job, group, self.volume_index, self.answers)
        claim = resolver.sticky_claim()
        need = replace(need, rules=(*need.rules, claim.rule)) if claim else need
        wait = self.diagnosed_wait(need, group.placement_failure, group.queued, since)
        evidence = wait.explanation.evidence
        if not wait.diagnosis and (found := resolver.explanation()):
            evidence = (group.placement_failure.evidence,) if group.placement_failure else ()
            wait = replace(wait, explanation=replace(found, evidence=evidence), holders=resolver.holders)
        elif claim and wait.diagnosis:
            nodes = [machine.node for key in claim.nodes if (machine := self.cluster.table.get(key))]
            explanation = wait.explanation
            if explanation.reason is Reason.NODES_UNAVAILABLE:
                # The shared diagnosis would count this as a reason to add a node, which would have no claim either.
                explanation = claim.explanation({node.name: node.state for node in nodes})
                shared = self.cluster.needs[need].diagnosis
                key = f"{shared.key}-{key_of(facts.Need(refusal=repr(group.work)))}"
                self.cluster.unsent.append(replace(shared, key=key, explanation=explanation, relievable=False))
                wait = replace(wait, diagnosis=key)
            evidence = claim.evidence([node.name for node in nodes]), *evidence
            wait = replace(wait, explanation=replace(explanation, evidence=evidence))
        self.lookups.update(resolver.lookups)
        return wait

    def per_node_waits(self, group: GroupState) -> Iterator[Wait]:
        """Yields a system job's wait for each node.

        Nomad blocks such a job on only the first of its full nodes, and not at all if no node matches.
        """
        need = self.job.need(group, self.cluster.old_accounting)
        taken = {allocation.NodeID for allocation in group.wanted.values()}
        if need is None:
            return
        need = queued_need(need, self.job, group, 1, self.cluster.preemption)
        blocked = {e.NodeID: e for e in self.blocked if group.work.name in (e.FailedTGAllocs or ())}
        since = min(map(self.job.origin, blocked.values()), default=self.now)
        found = False
        for key in self.matching_nodes(need) if blocked else ():
            if key not in taken and key not in group.finished:
                wait = self.diagnosed_wait(replace(need, node=key), group.placement_failure, 1, since)
                if wait.diagnosis or key in blocked:
                    found = True
                    yield wait
        # An update that matches no node can leave old copies running, under a deployment that never ends.
        rollout = self.job.rollout(group)
        runs = taken and not (rollout and rollout.DesiredTotal and not rollout.PlacedAllocs)
        if not (found or runs or group.finished or self.pending) and (group.placement_failure or not self.job.dead):
            since = max(group.placement_failure.time if group.placement_failure else 0, self.job.evaluated_at)
            wait = self.diagnosed_wait(replace(need, node=EACH_NODE), group.placement_failure, 1, since or self.now)
            if wait.diagnosis and wait.explanation.reason in NO_MATCH:
                evidence = wait.explanation.evidence + ((DEAD_JOB_NOTE,) if self.job.dead else ())
                yield replace(
                    wait, explanation=replace(wait.explanation, evidence=evidence), node="", at_least=not since
                )

    def matching_nodes(self, need: facts.Need) -> list[str]:
        """Returns the keys of the nodes that a system job is meant to run on, even those that are too small."""
        table = self.cluster.table
        mask = table.present
        for check in Matcher(need, table).empty_node_checks():
            if check.kind is not fit.ObstacleKind.SIZE:
                mask = mask & ~check.failing
        return [table.keys[row] for row in mask.nonzero()[0].tolist()]

    def updatable(self, group: GroupState) -> int:
        """Counts the old copies that a system job can update.

        Nomad's deployment also counts those on nodes that the new version does not match.
        """
        need = self.job.need(group, self.cluster.old_accounting)
        machines = (self.cluster.table.get(allocation.NodeID) for allocation in self.job.outdated(group))
        return sum(
            not (need and machine and any(fit.requirement_obstacles(need, machine.node, NOMAD_DIALECT)))
            for machine in machines
        )

    def diagnosed_wait(
        self, need: facts.Need | None, placement_failure: PlacementFailure | None, count: int, since: float
    ) -> Wait:
        diagnosis = self.own_diagnosis(need, placement_failure, since)
        evidence: tuple[Evidence, ...] = (placement_failure.evidence,) if placement_failure else ()
        if diagnosis:
            explanation = diagnosis.explanation
        elif placement_failure and placement_failure.over_quota:
            self.cluster.namespace_use.refresh(self.now)
            self.recheck_at = min(self.now + RECOUNT_EVERY, self.recheck_at or math.inf)
            explanation = explain_quota(placement_failure, need, self.job.key[0], self.cluster.namespace_use)
        elif need and placement_failure and placement_failure.cause is COLLISION and (found := self.collision(need)):
            explanation = found
        else:
            explanation = (
                placement_failure.as_explanation()
                if placement_failure
                else usual(Reason.UNKNOWN, "Nomad has it blocked")
            )
            evidence += (Evidence("known", "whywait cannot confirm this against the nodes as they are now."),)
        return Wait(
            replace(explanation, evidence=evidence),
            count,
            self.pool,
            node=need.node if need else "",
            diagnosis=diagnosis.key if diagnosis else "",
            since=since,
            last_attempt_at=placement_failure.time if placement_failure else None,
        )

    def collision(self, need: facts.Need) -> Explanation | None:
        machine = self.cluster.table.get(need.node)
        table = NodeTable(NOMAD_DIALECT, [machine]) if machine else self.cluster.table
        return explain_collision(table, Matcher(need, table).usable()[0])

    def own_diagnosis(
        self, need: facts.Need | None, placement_failure: PlacementFailure | None, since: float
    ) -> facts.Diagnosis | None:
        """Returns whywait's own diagnosis, or None if Nomad's report is more reliable."""
        if need is None or (not self.complete_view and self.nodes_unseen(need, placement_failure)):
            return None
        self.needs.add(need)
        waiting = self.cluster.subscribe(need, self.job, self.now, since)
        explanation = waiting.diagnosis.explanation
        if explanation.reason is Reason.SCHEDULER:
            sure = (
                self.complete_view
                and waiting.left_unused
                and not need.inferred
                and (placement_failure is None or placement_failure.checkable)
            )
            return waiting.diagnosis if sure and not (placement_failure and placement_failure.over_quota) else None
        if placement_failure and explanation.reason is Reason.CAPACITY:
            hidden_rule = (
                need.inferred and not placement_failure.metric.NodesExhausted and not placement_failure.checkable
            )
            return None if placement_failure.over_quota or hidden_rule else waiting.diagnosis
        return waiting.diagnosis

    def nodes_unseen(self, need: facts.Need, placement_failure: PlacementFailure | None) -> bool:
        """Says whether Nomad considered nodes that whywait has not seen."""
        table = self.cluster.table
        return not table or (
            placement_failure is not None
            and placement_failure.nodes_seen > int(np.count_nonzero(in_location(need, table)))
        )

    def reschedule_waits(self, group: GroupState, explained: int) -> Iterator[Wait]:
        """Yields the wait for failed or lost copies that Nomad will reschedule after a delay."""
        timers = [
            (due, timer.CreateTime * NANO, allocation)
            for allocation in group.retries.values()
            if (timer := self.job.evaluations.get(allocation.FollowupEvalID))
            and timer.TriggeredBy != "max-disconnect-timeout"
            and (due := wire.seconds(timer.WaitUntil))
        ]
        # A timer keeps running even if its copy is scaled away or replaced by a new version.
        count = len(timers)
        if group.spec:
            count = min(count, group.spec.Count + self.job.canaries(group) - len(group.wanted) - explained)
        if count <= 0:
            return
        due, _, first = min(timers, key=lambda timer: timer[0])
        fate = "was lost with its node" if first.ClientStatus == "lost" else "failed"
        tries = repeats.reschedules(first)
        if self.now < due + OVERDUE:
            self.recheck(due + OVERDUE)
            verdict = tries.verdict
            summary = f"Waiting to be rescheduled: it {fate}, and the next try is at {clock_time(due)}.{tries.sentence}"
            hope = "Clears at that time." if verdict is Verdict.CLEARS else "Another try is likely to fail too."
            advice = f"{hope} The failure says what went wrong."
        else:
            verdict = Verdict.UNKNOWN
            summary = (
                f"Waiting to be rescheduled: it {fate}, and the next try was due at {clock_time(due)}.{tries.sentence}"
            )
            advice = "Nomad has not made it. Check that the evaluation broker is not paused."
        since = min(made_at for _, made_at, _ in timers)
        yield Wait(Explanation(Reason.RETRY_DELAY, verdict, summary, advice, due_at=due), count, self.pool, since=since)

    def missing(self, group: GroupState, spec: wire.Group) -> int:
        """Returns how many copies the group lacks while an evaluation is pending."""
        if not self.pending:
            return 0
        retried = any(e.TriggeredBy in ("alloc-failure", "alloc-reschedule") for e in self.pending)
        finished = sum(not (retried and status == "failed") for status in group.finished.values())
        if self.job.per_node and (need := self.job.need(group, self.cluster.old_accounting)):
            usable, _ = Matcher(need, self.cluster.table).usable()
            return int(np.count_nonzero(usable)) - len(group.wanted) - len(group.finished)
        return spec.Count - len(group.wanted) - finished

    def unprocessed(self, group: GroupState, spec: wire.Group, missing: int, explained: int) -> Wait | None:
        """Returns the wait for copies whose evaluation the scheduler has not yet processed."""
        failed = sorted(self.job.failed_evaluations.values(), key=lambda evaluation: evaluation.CreateIndex)
        triggers = [evaluation.TriggeredBy for evaluation in (*self.pending, *failed)]
        new_version = self.pending and not explained and "job-register" in triggers
        count = missing if missing > 0 else len(group.wanted) if new_version and spec.Count else 0
        if not count:
            return None
        if not failed:
            explanation = evaluations.explain_pending(min(self.pending, key=lambda evaluation: evaluation.CreateTime))
            return Wait(explanation, count, self.pool, since=self.pending_since)
        sticky = (request.Source for request in volumes.requests_of(group) if request.Sticky)
        static = next((name for name in sticky if "" in self.volume_index.nodes.get(name, {}).values()), "")
        since, last = failed[0].CreateTime * NANO, failed[-1].ModifyTime * NANO
        return Wait(evaluations.explain_failed(failed, static), count, self.pool, since=since, last_attempt_at=last)
