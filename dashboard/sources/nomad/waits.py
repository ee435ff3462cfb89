"""Why a task group's copies are not placed."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from dashboard import facts
from dashboard.explain import fit
from dashboard.explain.checks import Matcher, in_place
from dashboard.explain.reasons import usual
from dashboard.facts import Evidence, Explanation, Reason, Verdict, Wait
from dashboard.sources.nomad import rollouts, wire
from dashboard.sources.nomad.cluster import EACH_NODE, Cluster
from dashboard.sources.nomad.jobs import GroupState, JobState
from dashboard.sources.nomad.placement_failures import PlacementFailure
from dashboard.sources.nomad.wire import NANO
from dashboard.wording import clock_time

GRACE = 2.0  # Seconds for which an evaluation may be pending before that is news.
OVERDUE = 60.0
NO_MATCH = (Reason.NO_NODES, Reason.CONSTRAINT, Reason.DRIVER, Reason.NODES_UNAVAILABLE)
GIVEN_UP = Evidence("known", "Nomad has marked the job dead. Once a node matches, run it again.")


class WaitResolver:
    """One look at a job's queue."""

    def __init__(self, job: JobState, cluster: Cluster, now: float, *, whole: bool) -> None:
        """`whole` is false when allocations or nodes may exist that were never seen."""
        self.job, self.cluster, self.now, self.whole = job, cluster, now, whole
        self.needs: set[facts.Need] = set()
        self.look_again: float | None = None
        self.blocked = list(job.with_status("blocked"))
        # One with a WaitUntil is a timer, not a backlog.
        self.pending = [e for e in job.with_status("pending") if wire.seconds(e.WaitUntil) is None]
        self.pending_since = min(e.CreateTime for e in self.pending) * NANO if self.pending else None
        self.pool = (job.spec.NodePool or "default") if job.spec else ""

    @property
    def unsettled_since(self) -> float | None:
        """A new version comes just before its evaluation, whose writes then arrive one by one."""
        return self.pending_since or (self.job.spec.SubmitTime * NANO if self.job.spec and self.superseded else None)

    @property
    def superseded(self) -> bool:
        """It is blocked, but only as an earlier version."""
        newest = max((evaluation.CreateIndex for evaluation in self.blocked), default=None)
        return newest is not None and self.job.spec is not None and newest < self.job.spec.JobModifyIndex

    def waits(self, group: GroupState) -> tuple[Wait, ...]:
        job = self.job
        if job.stopped or (job.spec and group.spec is None):
            return ()
        waits = list(self.on_each_node(group) if job.per_node else self.unplaced(group))
        waits += self.delayed(group, sum(wait.count for wait in waits))
        if group.spec and job.spec:
            told = sum(wait.count for wait in waits)
            missing = self.missing(group, group.spec) - told
            if unprocessed := self.unprocessed(group, group.spec, missing, told):
                same = [wait for wait in waits if wait.explanation.reason is Reason.SCHEDULER and not wait.node]
                waits = [wait for wait in waits if wait not in same]
                waits.append(replace(unprocessed, count=unprocessed.count + sum(wait.count for wait in same)))
            elif job.deployment and job.rollout(group):
                most = self.updatable(group) if job.per_node else group.spec.Count
                waits += tuple(rollouts.held(job, job.deployment, group, waits, self.pool, most))
            elif job.abandoned:
                waits += tuple(rollouts.abandoned(job, group, waits, self.pool))
        return tuple(waits)

    def unplaced(self, group: GroupState) -> Iterator[Wait]:
        if not (self.blocked and group.queued):
            return
        newest = max(self.blocked, key=lambda evaluation: evaluation.CreateIndex)
        since = min(self.job.origin(newest), self.job.asked_at or self.now)
        if newest.TriggeredBy == "max-plan-attempts" and not newest.FailedTGAllocs:
            advice = "Nomad tries again by itself. If it goes on, the servers' log names the node that rejects them."
            words = usual(Reason.SCHEDULER, "its plans were rejected too many times", advice)
            yield Wait(words, group.queued, self.pool, since=since, last_attempt_at=newest.CreateTime * NANO)
        else:
            need = self.job.need(group)
            if need and (old := self.job.making_way(group)):
                need = replace(need, replaces=old)
            wait = self.diagnosed(need, group.refusal, group.queued, since)
            # What Nomad said of an earlier version is no account of one that it has yet to look at.
            if wait.diagnosis or not (self.pending and self.superseded):
                yield wait

    def on_each_node(self, group: GroupState) -> Iterator[Wait]:
        """A system job is blocked on only the first of its full nodes, and not at all if no node matches."""
        need, taken = self.job.need(group), {allocation.NodeID for allocation in group.wanted.values()}
        if need is None:
            return
        blocked = {e.NodeID: e for e in self.blocked if group.work.name in (e.FailedTGAllocs or ())}
        since = min(map(self.job.origin, blocked.values()), default=self.now)
        found = False
        for key in self.matching_nodes(need) if blocked else ():
            if key not in taken and key not in group.settled:
                wait = self.diagnosed(replace(need, node=key), group.refusal, 1, since)
                if wait.diagnosis or key in blocked:
                    found = True
                    yield wait
        # An update that matches no node can leave old copies running, under a deployment that never ends.
        rollout = self.job.rollout(group)
        runs = taken and not (rollout and rollout.DesiredTotal and not rollout.PlacedAllocs)
        if not (found or runs or group.settled or self.pending) and (group.refusal or not self.job.dead):
            since = max(group.refusal.time if group.refusal else 0, self.job.asked_at)
            wait = self.diagnosed(replace(need, node=EACH_NODE), group.refusal, 1, since or self.now)
            if wait.diagnosis and wait.explanation.reason in NO_MATCH:
                evidence = wait.explanation.evidence + ((GIVEN_UP,) if self.job.dead else ())
                yield replace(
                    wait, explanation=replace(wait.explanation, evidence=evidence), node="", at_least=not since
                )

    def matching_nodes(self, need: facts.Need) -> list[str]:
        """Returns the keys of the nodes that a system job is meant to run on, even those that are too small."""
        table = self.cluster.table
        mask = table.present
        for check in Matcher(need, table).lasting_checks():
            if check.kind is not fit.ObstacleKind.SIZE:
                mask = mask & ~check.failing
        return [table.keys[row] for row in mask.nonzero()[0].tolist()]

    def updatable(self, group: GroupState) -> int:
        """A system job's deployment also counts old copies on nodes that the new version does not match."""
        need = self.job.need(group)
        homes = (self.cluster.table.get(allocation.NodeID) for allocation in self.job.outdated(group))
        return sum(not (need and home and any(fit.unmet(need, home.node.shape))) for home in homes)

    def diagnosed(self, need: facts.Need | None, refusal: PlacementFailure | None, count: int, since: float) -> Wait:
        diagnosis = self.own_diagnosis(need, refusal)
        evidence: tuple[Evidence, ...] = (refusal.evidence,) if refusal else ()
        if diagnosis:
            words = diagnosis.explanation
        else:
            words = refusal.repeated() if refusal else usual(Reason.UNKNOWN, "Nomad has it blocked")
            evidence += (Evidence("known", "whywait cannot confirm this against the nodes as they are now."),)
        return Wait(
            replace(words, evidence=evidence),
            count,
            self.pool,
            node=need.node if need else "",
            diagnosis=diagnosis.key if diagnosis else "",
            since=since,
            last_attempt_at=refusal.time if refusal else None,
        )

    def own_diagnosis(self, need: facts.Need | None, refusal: PlacementFailure | None) -> facts.Diagnosis | None:
        """None where Nomad's word is worth more than whywait's."""
        if need is None or (not self.whole and self.nodes_unseen(need, refusal)):
            return None
        self.needs.add(need)
        waiting = self.cluster.join(need, self.job, self.now)
        words = waiting.diagnosis.explanation
        if words.reason is Reason.SCHEDULER:
            sure = self.whole and waiting.overlooked and not need.inferred and (refusal is None or refusal.checkable)
            return waiting.diagnosis if sure and not (refusal and refusal.over_quota) else None
        if refusal and words.reason is Reason.CAPACITY:
            hidden_rule = need.inferred and not refusal.metric.NodesExhausted and not refusal.checkable
            return None if refusal.over_quota or hidden_rule else waiting.diagnosis
        return waiting.diagnosis

    def nodes_unseen(self, need: facts.Need, refusal: PlacementFailure | None) -> bool:
        table = self.cluster.table
        return not table or (refusal is not None and refusal.nodes_seen > int(np.count_nonzero(in_place(need, table))))

    def delayed(self, group: GroupState, told: int) -> Iterator[Wait]:
        timers = [
            (due, timer.CreateTime * NANO, allocation.ClientStatus)
            for allocation in group.retries.values()
            if (timer := self.job.evaluations.get(allocation.FollowupEvalID))
            and timer.TriggeredBy != "max-disconnect-timeout"
            and (due := wire.seconds(timer.WaitUntil))
        ]
        # A timer runs on when its copy is scaled away, or is replaced by a new version.
        count = len(timers)
        if group.spec:
            count = min(count, group.spec.Count + self.job.canaries(group) - len(group.wanted) - told)
        if count <= 0:
            return
        due, _, status = min(timers)
        fate = "was lost with its node" if status == "lost" else "failed"
        if self.now < due + OVERDUE:
            self.look_again = min(due + OVERDUE, self.look_again or due + OVERDUE)
            verdict = Verdict.CLEARS
            summary = f"Waiting to be rescheduled: it {fate}, and the next try is at {clock_time(due)}."
            advice = "Clears at that time. The failure says what went wrong."
        else:
            verdict = Verdict.UNKNOWN
            summary = f"Waiting to be rescheduled: it {fate}, and the next try was due at {clock_time(due)}."
            advice = "Nomad has not made it. Check that the evaluation broker is not paused."
        since = min(made_at for _, made_at, _ in timers)
        yield Wait(Explanation(Reason.RETRY_DELAY, verdict, summary, advice), count, self.pool, since=since)

    def missing(self, group: GroupState, spec: wire.Group) -> int:
        if not self.pending:
            return 0
        retried = any(e.TriggeredBy in ("alloc-failure", "alloc-reschedule") for e in self.pending)
        settled = sum(not (retried and status == "failed") for status in group.settled.values())
        if self.job.per_node and (need := self.job.need(group)):
            usable, _ = Matcher(need, self.cluster.table).usable()
            return int(np.count_nonzero(usable)) - len(group.wanted) - len(group.settled)
        return spec.Count - len(group.wanted) - settled

    def unprocessed(self, group: GroupState, spec: wire.Group, missing: int, told: int) -> Wait | None:
        new_version = not told and any(evaluation.TriggeredBy == "job-register" for evaluation in self.pending)
        count = missing if missing > 0 else len(group.wanted) if new_version and spec.Count else 0
        if not count:
            return None
        oldest = min(self.pending, key=lambda evaluation: evaluation.CreateTime)
        advice = "Check that Nomad has a leader, and that its evaluation broker is neither paused nor backed up."
        words = usual(Reason.SCHEDULER, "its evaluation is still pending", advice)
        evidence = Evidence(
            "known", f"Evaluation {oldest.ID[:8]} ({oldest.TriggeredBy}) is pending.", self.pending_since
        )
        return Wait(replace(words, evidence=(evidence,)), count, self.pool, since=self.pending_since)
