"""Works out why a work's copies are not placed, whether or not they have pods."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from dashboard import facts
from dashboard.explain.tracking import NeedTracker, WaitingNeed
from dashboard.facts import Evidence, Explanation, Reason, Verdict, Wait
from dashboard.sources.kubernetes import pods, wire
from dashboard.sources.kubernetes.containers import kubectl, quoted
from dashboard.sources.kubernetes.events import NO_SCALE_UP, SCALE_UP, EventNotes, latest
from dashboard.sources.kubernetes.needs import NeedBuilder, queued_need
from dashboard.sources.kubernetes.owners import kind_of
from dashboard.sources.kubernetes.quotas import NamespaceQuotas
from dashboard.sources.kubernetes.scheduler_words import overruled
from dashboard.sources.kubernetes.tracked import TrackedPod, TrackedWork, TrackedWorkload
from dashboard.sources.kubernetes.workloads import MissingPods, copies_missing
from dashboard.sources.scrub import scrubbed
from dashboard.wording import clock_time, listed

PENDING_GRACE = 3.0  # A new pod's time is cut to the second, and the scheduler gets two more to look at it.
NODE_WITHIN = 900  # Cluster Autoscaler gives up on a new node after this many seconds.
MOST_COPIES = 1_000_000  # A workload may ask for two billion, which would overflow the ledger's sums.
KUEUE_GATES = "kueue.x-k8s.io/"
RANKS = {verdict: rank for rank, verdict in enumerate(Verdict)}


class WaitContext(NamedTuple):
    tracker: NeedTracker
    needs: NeedBuilder
    notes: EventNotes
    namespaces: dict[str, NamespaceQuotas]


def pool_of(node: facts.Node) -> str:
    return node.pool


def merged(waits: Iterable[Wait]) -> tuple[Wait, ...]:
    """Leaves one wait for each node and reason, with the explanation of the copies that are worst off."""
    by_key: dict[tuple[str, Reason], Wait] = {}
    for wait in sorted(waits, key=lambda wait: RANKS[wait.explanation.verdict]):
        key = wait.node, wait.explanation.reason
        if first := by_key.get(key):
            wait = replace(first, count=first.count + wait.count, since=min(first.since or 0, wait.since or 0))
        by_key[key] = wait
    return tuple(by_key.values())


def explain_gates(pod: wire.Pod) -> Explanation:
    gates = [gate.name for gate in pod.spec.scheduling_gates]
    summary = f"Paused: it is held by the scheduling gate{'s' * (len(gates) > 1)} {listed(gates, 5)}."
    if all(gate.startswith(KUEUE_GATES) for gate in gates):
        advice = f"Kueue lifts it on admission. See: kubectl -n {pod.metadata.namespace} describe workloads"
        return Explanation(Reason.PAUSED, Verdict.UNKNOWN, summary, advice)
    lift = kubectl("patch pod", pod, """-p '{"spec":{"schedulingGates":null}}'""")
    advice = f"Whatever set a gate is meant to remove it. To lift every gate yourself, run: {lift}"
    return Explanation(Reason.PAUSED, Verdict.NEEDS_ACTION, summary, advice)


def explain_unseen(pod: wire.Pod, refusal: wire.KubeCondition | None) -> Explanation:
    name = pod.spec.scheduler_name
    if refusal:
        summary = f"The scheduler has failed on it: {quoted(refusal.message or refusal.reason)}."
        return Explanation(Reason.SCHEDULER, Verdict.UNKNOWN, summary, f"It tries again. Read the log of {name}.")
    summary = f"No scheduler has looked at it: it asks for the scheduler {name}."
    advice = f"Check that a scheduler named {name} runs, or correct schedulerName."
    if name == "default-scheduler":
        advice = "Check that kube-scheduler runs, and whether its queue is long."
    if pod.spec.resource_claims:
        advice = f"A scheduler passes over a pod until its resource claims exist, which whywait cannot see. {advice}"
    return Explanation(Reason.SCHEDULER, Verdict.UNKNOWN, summary, advice)


class QueueResolver:
    """Computes the waits of one work at one moment."""

    def __init__(self, work: TrackedWork, context: WaitContext, now: float) -> None:
        self.work, self.context, self.now = work, context, now
        self.needs: set[facts.Need] = set()
        self.recheck_at: float | None = None

    def recheck(self, time: float | None) -> None:
        if time is not None:
            self.recheck_at = min(time, self.recheck_at or time)

    def waits(self) -> tuple[Wait, ...]:
        # Pods come first, because a StatefulSet's missing pods take their verdict from them.
        of_pods = list(self.pod_waits())
        return merged([*of_pods, *filter(None, map(self.workload_wait, self.work.workloads.values()))])

    def pod_waits(self) -> Iterator[Wait]:
        by_need: dict[facts.Need, list[TrackedPod]] = {}
        unseen: dict[object, list[TrackedPod]] = {}
        for tracked in self.work.unplaced.values():
            pod, tracked.waiting = tracked.latest, None
            refusal = refusal_of(pod)
            if refusal and refusal.reason == "Unschedulable" and not pod.spec.scheduling_gates:
                if tracked.need is None or tracked.need[0] != self.context.needs.version:
                    tracked.need = self.context.needs.version, self.context.needs.need_of(pod)
                by_need.setdefault(tracked.need[1], []).append(tracked)
            elif pod.spec.scheduling_gates or refusal or self.now >= tracked.seen_at + PENDING_GRACE:
                unseen.setdefault((pod.spec.scheduling_gates, pod.spec.scheduler_name, not refusal), []).append(tracked)
            else:
                self.recheck(tracked.seen_at + PENDING_GRACE)
        for group in unseen.values():
            pod = group[0].latest
            explanation = explain_gates(pod) if pod.spec.scheduling_gates else explain_unseen(pod, refusal_of(pod))
            yield self.wait_of(group, Wait(explanation, pool=self.pool(pod)))
        for need, group in by_need.items():
            yield self.wait_of(group, self.unschedulable(need, group))

    def wait_of(self, group: list[TrackedPod], wait: Wait) -> Wait:
        for tracked in group:
            tracked.waiting = wait.explanation
        return replace(wait, count=len(group), since=min(pods.created_at(tracked.latest) for tracked in group))

    def unschedulable(self, need: facts.Need, group: list[TrackedPod]) -> Wait:
        pod, owner = group[0].latest, group[0].owner
        # Fewer replicas would not end the wait of a rollout's extra pod.
        alone = owner and not any(other.pods for other in self.work.workloads.values() if other is not owner)
        replicas = owner.latest.spec.replicas if alone and owner and owner.latest and owner.kind != "DaemonSet" else 0
        need = queued_need(need, kind_of(pod.spec), len(group), replicas)
        self.needs.add(need)
        waiting = self.context.tracker.subscribe(need, self.work, self.now, min(each.wanted_at for each in group))
        repeated = overruled(pod, waiting)
        explanation = repeated or replace(waiting.diagnosis.explanation, evidence=())
        attempt = latest(self.context.notes.about("Pod", pod.metadata), "FailedScheduling")
        attempted_at = max(attempt.time if attempt else 0, pods.changed_at(pod, "PodScheduled", "False") or 0) or None
        refusal = refusal_of(pod)
        said = Evidence("scheduler", scrubbed(refusal.message if refusal else ""), attempted_at)
        own = [each for each in explanation.evidence if each.basis != "scheduler"]
        explanation = replace(explanation, evidence=(*own, said, *nominations(group)))
        return Wait(
            self.with_autoscaler(explanation, group),
            pool=self.pool(pod, waiting),
            node=need.node if need.node in self.context.tracker.table.rows else "",
            diagnosis="" if repeated else waiting.diagnosis.key,
            last_attempt_at=attempted_at,
        )

    def with_autoscaler(self, explanation: Explanation, group: list[TrackedPod]) -> Explanation:
        """A wait clears for a while if an autoscaler is adding nodes for all its pods."""
        notes = [
            latest(self.context.notes.about("Pod", each.latest.metadata), *SCALE_UP, *NO_SCALE_UP) for each in group
        ]
        if (newest := max(filter(None, notes), default=None)) is None:
            return explanation
        explanation = replace(explanation, evidence=(*explanation.evidence, newest.evidence))
        scale_ups = [note for note in notes if note and note.reason in SCALE_UP]
        if len(scale_ups) < len(group) or explanation.verdict is Verdict.CLEARS:
            return explanation
        began = min(note.time for note in scale_ups)
        if self.now >= began + NODE_WITHIN:
            late = Evidence("inferred", "No new node has taken it since that scale-up: check the autoscaler.")
            return replace(explanation, evidence=(*explanation.evidence, late))
        self.recheck(began + NODE_WITHIN)
        advice = (
            f"An autoscaler began a scale-up for it at {clock_time(began)}, so it clears when the new node joins. "
            f"Without one: {explanation.advice}"
        )
        return replace(explanation, verdict=Verdict.CLEARS, advice=advice)

    def pool(self, pod: wire.Pod, waiting: WaitingNeed | None = None) -> str:
        """Returns the pool that the pod names, or else the only one that could take it."""
        if named := self.context.needs.pool_of(pod):
            return named
        table = self.context.tracker.table
        if waiting and (machine := table.get(waiting.need.node)):
            return machine.node.pool
        usable = waiting.matcher.usable()[0] if waiting and waiting.matcher else table.present
        first, count = table.column(pool_of).distinct(usable if usable.any() else table.present, 1)
        return first[0] if count == 1 else ""

    def workload_wait(self, tracked: TrackedWorkload) -> Wait | None:
        workload = tracked.latest
        if workload is None or (count := min(copies_missing(tracked, workload), MOST_COPIES)) <= 0:
            tracked.short_since, tracked.owed = None, 0
            return None
        tracked.short_since = tracked.short_since or self.now
        quotas = self.context.namespaces.get(self.work.key.namespace) or NamespaceQuotas()
        missing = MissingPods(
            tracked, workload, self.context.notes.about(tracked.kind, workload.metadata), quotas, self.now
        )
        explanation = missing.explanation(count)
        self.recheck(missing.recheck_at)
        if explanation is None:
            return None
        tracked.owed = count
        template = wire.Pod(workload.spec.template.metadata, workload.spec.template.spec)
        attempted_at = missing.refusal.time if missing.refusal else None
        return Wait(explanation, count, self.pool(template), since=tracked.short_since, last_attempt_at=attempted_at)


def refusal_of(pod: wire.Pod) -> wire.KubeCondition | None:
    """Returns the scheduler's last answer. A pod whose gates were lifted keeps their condition until there is one."""
    found = wire.condition(pod.status.conditions, "PodScheduled", "False")
    return found if found and found.reason != "SchedulingGated" else None


def nominations(group: list[TrackedPod]) -> Iterator[Evidence]:
    if nodes := sorted({each.latest.status.nominated_node_name for each in group} - {""}):
        priority = group[0].latest.spec.priority or 0
        text = f"The scheduler has nominated {listed(nodes)} for it, and evicts pods of a priority below {priority}."
        yield Evidence("known", text)
