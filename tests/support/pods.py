"""Feeds a `ClusterState` with manifests or with a real cluster's lists, and keeps what its facts amount to.

The statuses and events of bound pods follow the kubelet's source, since the tests have no kubelet.
"""

import time
from collections import defaultdict

import msgspec

from dashboard import facts
from dashboard.ingest import ingest
from dashboard.sources.kubernetes import wire
from dashboard.sources.kubernetes.state import ClusterState
from tests.support.kubernetes import manifest, pod, timestamp
from tests.support.programs import eventually

RESOURCE_OF_KIND = {resource.kind: resource for resource in wire.RESOURCES.values()}


class FedCluster:
    """With a source, the facts are also stored in the ledger."""

    def __init__(self, source=None, pool_label="", now=None):
        self.state, self.source, self.now = ClusterState(pool_label), source, now or float(int(time.time()))
        self.sent, self.log_requests = [], []
        self.queues, self.allocations, self.failures, self.works = defaultdict(tuple), {}, {}, {}

    def decoded(self, thing):
        resource, name = RESOURCE_OF_KIND[thing["kind"]], thing["metadata"]["name"]
        defaults = {"uid": f"uid-{name}", "creationTimestamp": timestamp(self.now)}
        thing["metadata"] = defaults | ({} if thing["kind"] == "Node" else {"namespace": "default"}) | thing["metadata"]
        return resource.name, msgspec.convert(thing, resource.type)

    def put(self, *things):
        for thing in things:
            self.state.put(*self.decoded(thing))
        return self.after(0)

    def delete(self, *things):
        for thing in things:
            self.state.delete(*self.decoded(thing))
        return self.after(0)

    def after(self, seconds):
        self.now += seconds
        self.sent = self.state.flush(self.now)
        self.log_requests += self.state.take_log_requests()
        for fact in self.sent:
            if isinstance(fact, facts.Queue):
                self.queues[fact.work.job] = fact.waits
            elif isinstance(fact, facts.Allocation):
                self.allocations[fact.label] = fact
            elif isinstance(fact, facts.Failure):
                self.failures[fact.work.job] = fact
            elif isinstance(fact, facts.Work):
                self.works[fact.work.job] = fact
        if self.source:
            ingest(self.source.pk, self.sent)
        return self

    def read(self, lab):
        for resource in wire.RESOURCES.values():
            listed = msgspec.convert(lab.get(f"{resource.root}/{resource.name}")["items"], list[resource.type])
            for thing in listed:
                self.state.put(resource.name, thing)
            self.state.keep_only(resource.name, {thing.metadata.uid for thing in listed})
        return self.after(time.time() - self.now)

    def wait_in(self, lab, job, reason, having=lambda wait: True):
        """Reads the cluster until the job has a wait with this reason, and returns it."""

        def found():
            time.sleep(0.2)
            return next((w for w in self.read(lab).queues[job] if w.explanation.reason == reason and having(w)), None)

        return eventually(found)


def owned(thing, kind, name):
    reference = {"apiVersion": "v1", "kind": kind, "name": name, "uid": f"uid-{name}", "controller": True}
    thing["metadata"]["ownerReferences"] = [reference]
    return thing


def condition(name, status, at, **more):
    return {"type": name, "status": str(status), "lastTransitionTime": timestamp(at)} | more


def bound(name, at, *statuses, phase="Pending", init=(), conditions=(), status=None, node="n1", **spec):
    """A pod that was created five seconds before it was bound, at the time `at`."""
    thing = pod(name, nodeName=node, **spec)
    thing["metadata"]["creationTimestamp"] = timestamp(at - 5)
    thing["status"] = {
        "phase": phase,
        "conditions": [condition("PodScheduled", True, at), *conditions],
        "containerStatuses": list(statuses),
        "initContainerStatuses": list(init),
    } | (status or {})
    return thing


def unschedulable(name, at, message="0/1 nodes are available: 1 Insufficient memory.", **spec):
    refusal = condition("PodScheduled", False, at, reason="Unschedulable", message=message)
    return pod(name, **spec) | {"status": {"phase": "Pending", "conditions": [refusal]}}


def deleted(thing, at, grace=30):
    thing["metadata"] |= {"deletionTimestamp": timestamp(at + grace), "deletionGracePeriodSeconds": grace}
    return thing


def container_status(state, name="main", last=None, restarts=0, **more):
    return {"name": name, "image": "runner:1", "imageID": "", "ready": "running" in state} | {
        "state": state,
        "lastState": last or {},
        "restartCount": restarts,
        **more,
    }


def waiting(reason, message="", **more):
    return container_status({"waiting": {"reason": reason, "message": message}}, **more)


def running(since, **more):
    return container_status({"running": {"startedAt": timestamp(since)}}, **more)


def ending(code, began, ended, reason=None, message=""):
    times = {"startedAt": timestamp(began), "finishedAt": timestamp(ended)}
    reason = reason or ("Error" if code else "Completed")
    return {"terminated": {"exitCode": code, "reason": reason, "message": message} | times}


def crash_looping(at, restarts, back_off, code=1, reason=None, **more):
    message = f"back-off {back_off} restarting failed container=main pod=web_default(uid-web)"
    return waiting("CrashLoopBackOff", message, last=ending(code, at - 1, at, reason), restarts=restarts, **more)


def event(about, reason, message, at, kind="Pod", container=""):
    subject = {"kind": kind, "namespace": "default", "name": about}
    subject |= {"fieldPath": f"spec.containers{{{container}}}"} if container else {}
    fields = {"involvedObject": subject, "reason": reason, "message": message, "lastTimestamp": timestamp(at)}
    return manifest("v1", "Event", f"{about}.{reason.lower()}.{int(at)}", **fields)
