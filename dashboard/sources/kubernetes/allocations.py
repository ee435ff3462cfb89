"""Reports bound pods as allocations, with their failures, and keeps their room on the nodes up to date."""

from msgspec.structs import replace

from dashboard import facts
from dashboard.facts import Fact, Outcome
from dashboard.sources.durations import BatchRuns, RecentDurations
from dashboard.sources.kubernetes import failures, pods, wire
from dashboard.sources.kubernetes.containers import NO_SUCH_NODE, KubeletReport, NodeTrouble, PodWait, explain_node
from dashboard.sources.kubernetes.failures import Crash, LogRequest
from dashboard.sources.kubernetes.owners import kind_of
from dashboard.sources.kubernetes.tracked import TrackedPod, TrackedWork
from dashboard.sources.kubernetes.waits import WaitContext
from dashboard.sources.timers import Timers

LATE_STOP = 60  # A pod that outlasts its grace period by this many seconds cannot be expected to go.
NODE_GRACE = 5.0  # Nodes and pods arrive on separate watches.
OLDEST_LOG = 86400  # The log of a crash is fetched only for this many seconds, if its container has run on since.


class BoundPods:
    def __init__(self, context: WaitContext, timers: Timers[str], unsent: list[Fact]) -> None:
        self.context, self.timers, self.unsent = context, timers, unsent
        self.node_troubles: dict[str, NodeTrouble] = {}
        self.batch_runs, self.start_times = BatchRuns(), RecentDurations()
        self.log_requests: list[LogRequest] = []

    def report(self, tracked: TrackedPod, work: TrackedWork, now: float) -> None:
        """Reports a pod that has not ended, if anything about it has changed."""
        pod, first = tracked.latest, tracked.reported is None
        key, placed_at, started_before = pod.metadata.uid, pods.placed_at(pod), tracked.started_at
        tracked.started_at = started_at = started_before or pods.started_at(pod)
        crash = failures.last_crash(pod)
        crashed = crash is not None and crash.ending != tracked.crash
        if crash and crashed:
            old = tracked.crash
            same = old and (old.exit_code, old.reason) == (crash.ending.exit_code, crash.ending.reason)
            tracked.alike = tracked.alike + 1 if same else 1
        deadline = wire.seconds(pod.metadata.deletion_timestamp)
        tracked.stopping = deadline is not None and now < deadline + LATE_STOP
        waiting, recheck_at = self.pod_wait(tracked, now)
        tracked.waiting = waiting
        self.timers.set(key, deadline + LATE_STOP if deadline and tracked.stopping else recheck_at)
        if first or (waiting is None and started_at and not started_before):
            time = started_at or placed_at
            if waiting and started_at:
                time = crash.time if crash and waiting.reason is facts.Reason.RETRY_DELAY else now
        else:
            time = now
        fact = self.fact(tracked, work, time, self.context.needs.claim_of(pod, kind_of(pod.spec)))
        fact = replace(fact, waiting=waiting, stopping_unstarted=not (waiting or started_at))
        self.batch_runs.update(tracked, fact, now)
        if key in self.batch_runs.overdue or (deadline and not tracked.stopping):
            fact = replace(fact, claim=replace(fact.claim, overdue=True))
        if started_at and not started_before:
            self.start_times.add(tracked, started_at - placed_at)
        reported = waiting, started_at, fact.claim, tracked.stopping
        if reported != tracked.reported:
            self.hold_room(tracked, work, fact.claim)
            tracked.reported = reported
            self.unsent.append(fact)
        if crash and crashed:
            self.report_failure(tracked, work, crash, None, with_log=bool(waiting) or crash.time > now - OLDEST_LOG)

    def pod_wait(self, tracked: TrackedPod, now: float) -> PodWait:
        pod, trouble = tracked.latest, self.node_troubles.get(tracked.latest.spec.node_name)
        if pod.spec.node_name not in self.context.tracker.table.rows:
            if now < (due := pods.placed_at(pod) + NODE_GRACE):
                self.timers.set(pod.metadata.uid, due)
            else:
                trouble = NO_SUCH_NODE
        if pods.is_deleted(pod):
            # Only a StatefulSet waits for a pod to be gone before it replaces it.
            holds_up = trouble and tracked.owner and tracked.owner.kind == "StatefulSet"
            return PodWait(explain_node(pod, trouble) if trouble and holds_up else None)
        if trouble:
            return PodWait(explain_node(pod, trouble))
        notes = self.context.notes.about("Pod", pod.metadata)
        return KubeletReport(pod, notes, now, self.start_times.longest(tracked), tracked.alike).pod_wait()

    def hold_room(self, tracked: TrackedPod, work: TrackedWork, claim: facts.Claim) -> None:
        """Changes the node's row only if that matters to other work, because each change has its needs reviewed."""
        pod, holder, table = tracked.latest, tracked.as_holder(claim), self.context.tracker.table
        work.placed += tracked.claim is None
        tracked.claim, machine = claim, table.get(pod.spec.node_name)
        if machine is None or machine.allocations.get(pod.metadata.uid) != holder:
            self.context.tracker.add(pod.spec.node_name, pod.metadata.uid, holder)

    def fact(self, tracked: TrackedPod, work: TrackedWork, time: float, claim: facts.Claim) -> facts.Allocation:
        pod = tracked.latest
        placed_at = pods.placed_at(pod)
        return facts.Allocation(
            work=work.key,
            key=pod.metadata.uid,
            node=pod.spec.node_name,
            time=max(time, placed_at),
            placed_at=placed_at,
            wanted_at=tracked.wanted_at,
            started_at=tracked.started_at,
            label=pod.metadata.name,
            claim=claim,
        )

    def report_end(self, tracked: TrackedPod, work: TrackedWork, now: float) -> None:
        pod, started_before = tracked.latest, tracked.started_at
        tracked.started_at = started_at = started_before or pods.started_at(pod)
        ended_at = now
        if pods.has_ended(pod):
            changes = (wire.seconds(each.last_transition_time) or 0 for each in pod.status.conditions)
            ended_at = pods.ended_at(pod) or (now if tracked.reported else max(changes, default=0))
        ended_at = max(ended_at, started_at or pods.placed_at(pod))
        unseen = tracked.removed is Outcome.GONE and not pods.is_deleted(pod)
        outcome = Outcome.GONE if unseen else failures.outcome_of(pod)
        # A pod that ran too briefly to be reported as running stopped waiting when it started.
        time = started_at if started_at and not started_before else ended_at
        claim = tracked.claim or self.context.needs.claim_of(pod, kind_of(pod.spec))
        fact = replace(self.fact(tracked, work, time, claim), ended_at=ended_at, outcome=outcome)
        self.unsent.append(fact)
        self.batch_runs.update(tracked, fact, now)
        self.batch_runs.forget(fact.key)
        if tracked.claim:
            work.placed, tracked.claim = work.placed - 1, None
            self.context.tracker.remove(fact.node, fact.key)
        crash, cause = failures.last_crash(pod), "" if outcome is Outcome.SUCCEEDED else "It was deleted"
        if outcome in (Outcome.FAILED, Outcome.LOST):
            crash = None if crash and crash.previous and failures.pod_cause(pod) else crash
            cause = self.report_failure(tracked, work, crash, ended_at, with_log=outcome is Outcome.FAILED)
        elif crash and crash.ending != tracked.crash:
            self.report_failure(tracked, work, crash, None, with_log=True)
        if tracked.owner:
            tracked.owner.note_end(ended_at, cause)

    def report_failure(
        self, tracked: TrackedPod, work: TrackedWork, crash: Crash | None, failed_at: float | None, *, with_log: bool
    ) -> str:
        """Returns the failure's cause."""
        pod = tracked.latest
        failure = failures.failure_of(work.key, pod, self.context.notes.about("Pod", pod.metadata), crash, failed_at)
        self.unsent.append(failure)
        if with_log and not (crash and crash.ending == tracked.crash):
            self.log_requests += failures.log_requests(failure.allocation, pod, crash)
        tracked.crash = crash.ending if crash else tracked.crash
        return failure.cause
