"""Tracks what is open in one Kubernetes cluster, and turns changes into facts.

Callers apply objects as they arrive, and then call `flush`, which looks only at what has changed.
"""

import math
from collections import defaultdict
from collections.abc import Collection

from msgspec.structs import replace

from dashboard import facts
from dashboard.explain.tracking import NeedTracker
from dashboard.facts import Fact, Outcome, WorkKey
from dashboard.sources.kubernetes import failures, pods, pools, wire
from dashboard.sources.kubernetes.allocations import BoundPods
from dashboard.sources.kubernetes.containers import trouble_of
from dashboard.sources.kubernetes.dialect import KUBERNETES_DIALECT
from dashboard.sources.kubernetes.events import EventNotes, Subject
from dashboard.sources.kubernetes.failures import LogRequest
from dashboard.sources.kubernetes.needs import NeedBuilder
from dashboard.sources.kubernetes.nodes import node_fact
from dashboard.sources.kubernetes.owners import WORKLOAD_KINDS, Lineage, lineage_of, owner_of
from dashboard.sources.kubernetes.quotas import NamespaceQuotas
from dashboard.sources.kubernetes.resources import requests_of, room_of
from dashboard.sources.kubernetes.tracked import TrackedPod, TrackedWork, TrackedWorkload
from dashboard.sources.kubernetes.waits import QueueResolver, WaitContext
from dashboard.sources.kubernetes.workloads import JOB_ENDS, job_end
from dashboard.sources.scrub import scrubbed
from dashboard.sources.timers import Timers

__all__ = ["ClusterState", "LogRequest"]

OWNER_GRACE = 3.0  # A pod may arrive this many seconds before its owner, which another watch brings.
TIDY_EVERY = 600.0
ALIAS_EVERY = 12 * 3600  # An alias that is not stated again is swept after a day.
NODE_REVIEW_EVERY = 0.4
WORDED_AT_ONCE = 100


class ClusterState:
    def __init__(self, pool_label: str = "") -> None:
        self.pool_labels = pools.pool_labels(pool_label)
        self.tracker, self.needs, self.notes = NeedTracker(KUBERNETES_DIALECT), NeedBuilder(), EventNotes()
        self.tracker.node_review_every, self.tracker.worded_at_once = NODE_REVIEW_EVERY, WORDED_AT_ONCE
        self.needs.pool_labels = self.pool_labels
        self.needs_version = self.needs.version
        self.namespaces: dict[str, NamespaceQuotas] = defaultdict(NamespaceQuotas)
        self.context = WaitContext(self.tracker, self.needs, self.notes, self.namespaces)
        self.unsent: list[Fact] = []
        self.pod_timers, self.work_timers = Timers[str](), Timers[WorkKey]()
        self.bound = BoundPods(self.context, self.pod_timers, self.unsent)
        # Pods and workloads are kept by uid, and every other object by resource and uid.
        self.pods: dict[str, TrackedPod] = {}
        self.workloads: dict[str, TrackedWorkload] = {}
        self.others: dict[str, dict[str, wire.KubeObject]] = defaultdict(dict)
        self.uids: dict[Subject, str] = {}
        self.works: dict[WorkKey, TrackedWork] = {}
        self.changed_nodes: dict[str, wire.KubeNode | None] = {}
        self.changed_pods: dict[str, None] = {}
        self.changed_workloads: dict[str, None] = {}
        self.changed_works: dict[TrackedWork, None] = {}
        self.census_due = self.first_flush = True
        self.tidy_at = math.inf
        self.now = 0.0

    def put(self, resource: str, thing: wire.KubeObject) -> None:
        """Applies an object that was listed, added or changed."""
        if isinstance(thing, wire.Pod):
            self.put_pod(thing)
        elif isinstance(thing, wire.KubeEvent):
            subject = self.notes.put(thing)
            if subject and (uid := self.uids.get(subject)):
                (self.changed_pods if subject[0] == "Pod" else self.changed_workloads)[uid] = None
        elif isinstance(thing, wire.Workload):
            self.put_workload(wire.RESOURCES[resource].kind, thing)
        elif self.others[resource].get(thing.metadata.uid) != thing:
            self.others[resource][thing.metadata.uid] = thing
            if isinstance(thing, wire.KubeNode):
                self.changed_nodes[thing.metadata.name] = thing
            elif isinstance(thing, wire.ResourceQuota):
                self.namespaces[thing.metadata.namespace].quotas[thing.metadata.name] = thing
            else:
                self.needs.put(thing)

    def delete(self, resource: str, thing: wire.KubeObject) -> None:
        """Takes the last state of an object that was deleted, or only the names of one that cannot be read."""
        uid, readable = thing.metadata.uid, thing.metadata.creation_timestamp is not None
        if readable and isinstance(thing, wire.Pod | wire.Workload):
            self.put(resource, thing)
        if pod := self.pods.get(uid):
            pod.removed, self.changed_pods[uid] = readable or Outcome.GONE, None
        elif workload := self.workloads.get(uid):
            workload.removed, self.changed_workloads[uid] = True, None
        elif self.others[resource].pop(uid, None) is None:
            return
        elif isinstance(thing, wire.KubeNode):
            self.changed_nodes[thing.metadata.name] = None
        elif isinstance(thing, wire.ResourceQuota):
            self.namespaces[thing.metadata.namespace].quotas.pop(thing.metadata.name, None)
        else:
            self.needs.delete(thing)

    def keep_only(self, resource: str, uids: Collection[str]) -> None:
        """Removes whatever a complete list of one resource did not have."""
        kind = wire.RESOURCES[resource].kind
        self.census_due |= kind in ("Pod", "Node")
        if kind == "Pod":
            for uid in self.pods.keys() - uids:
                self.pods[uid].removed, self.changed_pods[uid] = self.pods[uid].removed or Outcome.GONE, None
        for uid, tracked in self.workloads.items() if kind in WORKLOAD_KINDS else ():
            if tracked.kind == kind and tracked.latest and uid not in uids:
                tracked.removed, self.changed_workloads[uid] = True, None
        known = self.others[resource]
        gone = [known[uid] for uid in known.keys() - uids]
        for thing in gone:
            self.delete(resource, thing)
        # An object may have been replaced by one of the same name, which the deletion has just removed.
        names = {(thing.metadata.namespace, thing.metadata.name) for thing in gone}
        for thing in [each for each in known.values() if (each.metadata.namespace, each.metadata.name) in names]:
            self.put(resource, known.pop(thing.metadata.uid))

    def put_pod(self, pod: wire.Pod) -> None:
        meta = pod.metadata
        if (tracked := self.pods.get(meta.uid)) is None:
            self.pods[meta.uid] = TrackedPod(pod)
            self.uids["Pod", meta.namespace, meta.name] = meta.uid
        # An end is final, and a later deletion must not make it look like a cancellation.
        elif pods.has_ended(old := tracked.latest) or old == pod:
            return
        else:
            if old.spec.scheduling_gates and not pod.spec.scheduling_gates:
                tracked.seen_at = self.now
            tracked.store(pod)
            tracked.need = None
        self.changed_pods[meta.uid] = None

    def put_workload(self, kind: str, workload: wire.Workload) -> None:
        meta = workload.metadata
        tracked = self.workload(kind, meta.uid)
        if tracked.latest is None:
            self.uids[kind, meta.namespace, meta.name] = meta.uid
            self.changed_workloads.update(dict.fromkeys(tracked.owned))
            self.changed_pods.update(dict.fromkeys(tracked.pods))
        if tracked.latest != workload:
            tracked.latest, tracked.removed, self.changed_workloads[meta.uid] = workload, False, None

    def workload(self, kind: str, uid: str) -> TrackedWorkload:
        return self.workloads.get(uid) or self.workloads.setdefault(uid, TrackedWorkload(kind))

    def find_owner(self, owner: wire.OwnerReference) -> wire.ObjectMeta | None:
        tracked = self.workloads.get(owner.uid) or self.pods.get(owner.uid)
        return tracked.latest.metadata if tracked and tracked.latest else None

    def work(self, lineage: Lineage) -> TrackedWork:
        work = self.works.get(lineage.work) or self.works.setdefault(lineage.work, TrackedWork(lineage))
        work.parent = lineage.parent or work.parent
        return work

    def flush(self, now: float) -> list[Fact]:
        """Returns the facts that follow from what has been applied since the last call, and from the time."""
        self.now = now = max(now, self.now)
        for name, node in self.changed_nodes.items():
            self.update_node(name, node)
        due = (*self.pod_timers.pop_due(now), *self.bound.batch_runs.changed(now))
        self.changed_pods.update(dict.fromkeys(due))
        for uid in self.changed_pods:
            if pod := self.pods.get(uid):
                with pod.decoded():
                    self.update_pod(pod)
        for uid in self.changed_workloads:
            if (tracked := self.workloads.get(uid)) and tracked.latest:
                self.update_workload(tracked, tracked.latest)
        self.changed_nodes, self.changed_pods, self.changed_workloads = {}, {}, {}
        self.report_queues()
        if now >= self.tidy_at:
            self.tidy()
        if self.census_due:
            self.unsent.append(self.census())
        unsent = [*self.tracker.unsent, *self.unsent]
        self.unsent.clear()
        self.tracker.unsent, self.census_due, self.first_flush = [], False, False
        return unsent

    def take_log_requests(self) -> list[LogRequest]:
        """Returns the logs to fetch for the failures that `flush` has returned."""
        requests, self.bound.log_requests = self.bound.log_requests, []
        return requests

    def update_node(self, name: str, node: wire.KubeNode | None) -> None:
        known, troubles = self.tracker.table.get(name), self.bound.node_troubles
        trouble = trouble_of(node) if node else None
        if trouble != troubles.pop(name, None) or (node is None) != (known is None):
            on_it = known.allocations if known else self.tracker.awaiting_node.get(name, {})
            self.changed_pods.update(dict.fromkeys(on_it))
        if trouble:
            troubles[name] = trouble
        if node:
            fact = node_fact(node, pools.pool_of(node, self.pool_labels), self.now)
        elif known:
            fact = replace(known.node, state=facts.GONE, time=self.now)
        else:
            return
        left = dict(known.allocations) if known and node is None else {}
        if self.tracker.set_node(fact):
            self.unsent.append(fact)
        # Pods outlive their Node object, and still take its room if it registers again.
        for uid, allocation in left.items():
            self.tracker.add(name, uid, allocation)

    def update_pod(self, tracked: TrackedPod) -> None:
        pod, meta = tracked.latest, tracked.latest.metadata
        if not tracked.ended and (work := self.assign(tracked)):
            self.changed_works[work] = None
            tracked.ended = bool(tracked.removed) or pods.has_ended(pod)
            self.describe(work, pod.spec)
            waits = not (pod.spec.node_name or tracked.ended or pods.is_deleted(pod))
            if waits:
                work.unplaced[meta.uid] = tracked
            else:
                work.unplaced.pop(meta.uid, None)
            if pod.spec.node_name:
                (self.bound.report_end if tracked.ended else self.bound.report)(tracked, work, self.now)
            else:
                tracked.stopping = not waits
            self.report_aliases(tracked, work)
            if tracked.ended:
                self.namespaces[meta.namespace].pods.pop(meta.uid, None)
                self.set_owner(tracked, None)
                self.pod_timers.cancel(meta.uid)
            else:
                self.namespaces[meta.namespace].pods[meta.uid] = tracked
        if tracked.removed:
            del self.pods[meta.uid]
            self.forget_name("Pod", meta)

    def forget_name(self, kind: str, meta: wire.ObjectMeta) -> None:
        subject = kind, meta.namespace, meta.name
        if self.uids.get(subject) == meta.uid:
            del self.uids[subject]
            self.notes.forget(subject, meta.uid)

    def assign(self, tracked: TrackedPod) -> TrackedWork | None:
        """Finds a pod's owner and work, unless its owner may be about to arrive. A bound pod keeps its first work."""
        pod, meta = tracked.latest, tracked.latest.metadata
        owner = owner_of(meta)
        self.set_owner(
            tracked, self.workload(owner.kind, owner.uid) if owner and owner.kind in WORKLOAD_KINDS else None
        )
        if not tracked.seen_at:
            tracked.wanted_at = pods.created_at(pod)
            tracked.seen_at = min(tracked.wanted_at, self.now) if self.first_flush else self.now
            if tracked.owner and tracked.owner.owed and tracked.owner.short_since:
                tracked.owner.owed -= 1
                tracked.wanted_at = min(tracked.wanted_at, tracked.owner.short_since)
        if tracked.reported:
            return tracked.work
        lineage, due = lineage_of("Pod", meta, self.find_owner), tracked.seen_at + OWNER_GRACE
        if not lineage.complete and tracked.work:
            return tracked.work
        if not lineage.complete and self.now < due and not tracked.removed:
            self.pod_timers.set(meta.uid, due)
            return None
        if tracked.work and tracked.work.key != lineage.work:
            tracked.work.unplaced.pop(meta.uid, None)
            self.changed_works[tracked.work], tracked.aliased_at = None, 0
        tracked.join(self.work(lineage))
        return tracked.work

    def set_owner(self, tracked: TrackedPod, owner: TrackedWorkload | None) -> None:
        uid, old = tracked.latest.metadata.uid, tracked.owner
        if old and old is not owner:
            del old.pods[uid]
            old.stopping.discard(uid)
        if owner:
            owner.pods[uid], owner.newest_pod_at = tracked, max(owner.newest_pod_at, pods.created_at(tracked.latest))
            if pods.is_deleted(tracked.latest):
                owner.stopping.add(uid)
        tracked.owner = owner
        self.changed_works.update((each.work, None) for each in (old, owner) if each and each.work)

    def report_aliases(self, tracked: TrackedPod, work: TrackedWork) -> None:
        """Makes a pod searchable by name. One that is bound is found by its uid anyway, as its allocation's key."""
        if tracked.aliased_at and self.now < tracked.aliased_at + ALIAS_EVERY:
            return
        tracked.aliased_at, meta = self.now, tracked.latest.metadata
        # A search for a name finds the keys that go on with `~`, and other namespaces may use the name too.
        keys = [f"{meta.name}~{meta.uid[:8]}"]
        keys += [] if tracked.is_bound else [meta.uid]
        self.unsent.extend(facts.JobAlias(meta.namespace, work.key.job, key, self.now) for key in keys)

    def update_workload(self, tracked: TrackedWorkload, workload: wire.Workload) -> None:
        meta, owner = workload.metadata, owner_of(workload.metadata)
        if old := self.workloads.get(tracked.owner):
            old.owned.discard(meta.uid)
        if owner and owner.kind in WORKLOAD_KINDS and not tracked.removed:
            tracked.owner = owner.uid
            self.workload(owner.kind, owner.uid).owned.add(meta.uid)
        lineage = lineage_of(tracked.kind, meta, self.find_owner)
        if tracked.work is None:
            # It has lacked pods, if it does, since the last thing that is known to have happened to it.
            changes = (wire.seconds(each.last_transition_time) or 0 for each in workload.status.conditions)
            ends = (time for time, _ in tracked.ends)
            tracked.short_since = min(max(pods.created_at(workload), tracked.newest_pod_at, *changes, *ends), self.now)
        else:
            self.changed_works[tracked.work] = None
            del tracked.work.workloads[meta.uid]
        tracked.work = work = self.work(lineage)
        self.changed_works[work] = None
        if tracked.kind == "Job":
            self.report_job(tracked, workload, work)
        if tracked.removed:
            tracked.latest = tracked.work = None
            self.forget_name(tracked.kind, meta)
        else:
            work.workloads[meta.uid] = tracked

    def report_job(self, tracked: TrackedWorkload, job: wire.Workload, work: TrackedWork) -> None:
        end = job_end(job)
        ended_at = (wire.seconds(end.last_transition_time) or self.now) if end else self.now
        if work.key == (job.metadata.namespace, job.metadata.name, "job") and not tracked.removed:
            self.describe(work, job.spec.template.spec, replacing=(JOB_ENDS[end.type] if end else None, ended_at))
        # The pods of a Job that passes its deadline are only deleted, so none of them is a failure.
        if end and end.reason == "DeadlineExceeded" and not tracked.failure_reported:
            tracked.failure_reported = True
            last = next((pod.latest for pod in tracked.pods.values() if pod.reported), None)
            cause = f"It passed its deadline: {scrubbed(end.message).rstrip('.')}."
            self.describe(work, job.spec.template.spec)
            self.unsent.append(
                facts.Failure(work.key, job.metadata.uid, ended_at, cause, last.spec.node_name if last else "")
            )
            self.bound.log_requests += failures.log_requests(job.metadata.uid, last, None) if last else []

    def describe(
        self, work: TrackedWork, spec: wire.PodSpec, replacing: tuple[Outcome | None, float] | None = None
    ) -> None:
        """Sends a work's details if they are new. `replacing` gives a Job's outcome and its time."""
        old = work.described
        fact = old or facts.Work(work.key, self.now, room=room_of(requests_of(spec)))
        if replacing:
            outcome, time = replacing
            fact = replace(fact, ended=outcome is not None, outcome=outcome, time=time if outcome else fact.time)
        if fact.parent != work.parent or spec.priority not in (None, fact.priority):
            fact = replace(fact, parent=work.parent, priority=fact.priority if spec.priority is None else spec.priority)
        if fact != old:
            work.described = fact
            self.unsent.append(fact)

    def report_queues(self) -> None:
        changed, now = self.changed_works, self.now
        changed.update((self.works[key], None) for key in self.work_timers.pop_due(now) if key in self.works)
        if self.needs.version != self.needs_version:
            self.needs_version = self.needs.version
            changed.update((work, None) for work in self.works.values() if work.needs)
        if now >= self.tracker.next_review:
            changed.update((work, None) for work in self.tracker.review(now) if isinstance(work, TrackedWork))
        for work in changed:
            if work.unplaced or work.workloads or work.reported or work.needs:
                self.report_queue(work)
            if not (work.placed or work.unplaced or work.workloads):
                self.works.pop(work.key, None)
        changed.clear()

    def report_queue(self, work: TrackedWork) -> None:
        resolver = QueueResolver(work, self.context, self.now)
        waits = resolver.waits()
        for need in work.needs - resolver.needs:
            self.tracker.unsubscribe(need, work)
        work.needs = frozenset(resolver.needs)
        self.work_timers.set(work.key, resolver.recheck_at)
        if waits != work.reported:
            if work.described is None and (template := next((w.latest for w in work.workloads.values()), None)):
                self.describe(work, template.spec.template.spec)
            work.reported = waits
            self.unsent.append(facts.Queue(work.key, self.now, waits))

    def tidy(self) -> None:
        """Forgets what nothing refers to, and has old aliases stated again."""
        self.notes.keep_only(self.uids, self.now)
        for uid in [uid for uid, each in self.workloads.items() if not (each.latest or each.pods or each.owned)]:
            del self.workloads[uid]
        for name in [name for name, each in self.namespaces.items() if not (each.pods or each.quotas)]:
            del self.namespaces[name]
        for pod in self.pods.values():
            if pod.work and not pod.ended:
                self.report_aliases(pod, pod.work)
        self.census_due = True

    def census(self) -> facts.Census:
        self.tidy_at = self.now + TIDY_EVERY
        # A pod that awaits its owner has not been reported, but an earlier connection may have stored it.
        bound = (uid for uid, pod in self.pods.items() if pod.is_bound and not pod.ended)
        queues = (key for key, work in self.works.items() if work.reported)
        return facts.Census(self.now, frozenset(self.tracker.table.rows), frozenset(bound), frozenset(queues))
