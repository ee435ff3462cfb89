"""A simulated Kubernetes API server of any size on loopback, whose nodes are full and whose pending pods wait for room.

`python -m tests.benchmarks.large_kubernetes PORT NODES PENDING varied|equal` serves it. Beside lists and watches,
`/mark/cordoned` and `/mark/ready` change the class of nodes that most pending pods depend on, and `/expire` ends the
watch of pods with a 410, which makes whywait list them again.
"""

import random
import sys
import threading
import time
from collections import defaultdict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from urllib.parse import parse_qsl, urlsplit

import msgspec

from tests.benchmarks.large_nomad import LARGE
from tests.support import kubernetes
from tests.support.random_pods import HOST, REQUIRED, ZONE

PODS_A_NODE, BATCH_PODS_A_NODE = 10, 3
REPLACED_A_SECOND = 10
NAMESPACES = 20
EXPIRED = b'{"type":"ERROR","object":{"kind":"Status","code":410}}\n'
encode = msgspec.json.encode


def own(app):
    return {"labelSelector": {"matchLabels": {"app": app}}}


def varied_rules(rng, app, services):
    """Returns rules that many nodes of every class meet."""
    tests = [
        {"key": "rack", "operator": "NotIn", "values": [f"r{rng.randrange(40)}", f"r{rng.randrange(40)}"]},
        {"key": HOST, "operator": "NotIn", "values": [f"node-{rng.randrange(5000)}"]},
        {"key": "generation", "operator": "Gt", "values": [str(rng.randrange(4))]},
        {"key": ZONE, "operator": "In", "values": rng.sample("abc", 2)},
    ]
    terms = [{"matchExpressions": rng.sample(tests, rng.choice([1, 2]))} for _ in range(rng.choice([1, 1, 2]))]
    spec = {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}}
    roll, service = rng.random(), f"service-{rng.randrange(services)}"
    if roll < 0.15:
        spec["affinity"]["podAntiAffinity"] = {REQUIRED: [{"topologyKey": HOST} | own(rng.choice([app, service]))]}
    elif roll < 0.2:
        spec["affinity"]["podAffinity"] = {REQUIRED: [{"topologyKey": ZONE, "namespaceSelector": {}} | own(service)]}
    elif roll < 0.35:
        spec["topologySpreadConstraints"] = [{"topologyKey": ZONE, "maxSkew": 1} | own(app)]
    if rng.random() < 0.3:
        spec["tolerations"] = [{"key": "dedicated", "value": f"team-{rng.randrange(5)}"}]
    return spec


class SimulatedCluster:
    def __init__(self, nodes, pending, needs):
        self.rng, self.changed, self.version, self.serials = random.Random(1), threading.Condition(), 0, count()
        self.objects, self.events = defaultdict(dict), defaultdict(list)
        self.began, self.large, self.batch = kubernetes.timestamp(time.time() - 600), [], []
        self.services, self.jobs, self.owners = max(nodes // 10, 1), max(nodes // 5, 1), {}
        for number in range(NAMESPACES):
            self.put("namespaces", kubernetes.manifest("v1", "Namespace", f"team-{number}"))
        for number in range(nodes):
            self.add_node(number)
        for number in range(pending):
            self.add_pending(number, needs == "varied")
        self.events.clear()

    def put(self, resource, thing, event="MODIFIED"):
        with self.changed:
            self.version += 1
            usual = {"uid": f"{resource}-{thing['metadata']['name']}", "creationTimestamp": self.began}
            thing["metadata"] = usual | thing["metadata"] | {"resourceVersion": str(self.version)}
            self.objects[resource][thing["metadata"]["uid"]] = body = msgspec.Raw(encode(thing))
            if event == "DELETED":
                del self.objects[resource][thing["metadata"]["uid"]]
            self.events[resource].append((self.version, encode({"type": event, "object": body}) + b"\n"))
            self.changed.notify_all()
        return thing

    def add_node(self, number):
        rng, large = self.rng, number % 10 == 0
        memory = 256 * 1024 if large else rng.choice([8192, 16384]) - rng.randrange(64)
        labels = {ZONE: "abc"[number % 3], "rack": f"r{number // 10 % 40}", "generation": str(rng.randrange(2, 9))}
        labels["karpenter.sh/nodepool"] = LARGE if large else rng.choice(["web", "batch", "cache"])
        taints = [{"key": "dedicated", "value": f"team-{number % 5}", "effect": "NoSchedule"}] * (number % 7 == 6)
        node = kubernetes.node(f"node-{number}", 64 if large else 8, f"{memory}Mi", labels=labels, taints=taints)
        self.large += [self.put("nodes", node)] * large
        for slot in range(PODS_A_NODE):
            size = {"cpu": f"{rng.randrange(100, 700)}m", "memory": f"{memory // PODS_A_NODE - rng.randrange(20)}Mi"}
            if slot < BATCH_PODS_A_NODE:
                self.batch.append(self.add_batch_pod(f"node-{number}", size, self.began))
            else:
                index = rng.randrange(self.services)
                app = f"service-{index}"
                apart = {"podAntiAffinity": {REQUIRED: [{"topologyKey": HOST} | own(app)]}} if index % 5 == 0 else {}
                spec = {"nodeName": f"node-{number}", "affinity": apart} | size
                self.add_pod("StatefulSet", app, index, running_since=self.began, **spec)

    def add_batch_pod(self, node, size, since):
        index = self.rng.randrange(self.jobs)
        return self.add_pod("Job", f"job-{index}", index, running_since=since, nodeName=node, **size), node, size

    def add_pending(self, number, varied):
        rng, kind, spec = self.rng, "Job", {"memory": "30Gi"}
        app = f"{LARGE if number % 5 or not varied else 'small'}-{number}"
        if varied:
            kind = "StatefulSet" if number % 50 == 1 else "Job"
            memory = rng.randrange(20_000, 60_000) if number % 5 else rng.randrange(1000, 4000)
            spec = {"cpu": f"{rng.randrange(100, 4000)}m", "memory": f"{memory}Mi", "priority": rng.choice([0, 0, -10])}
            spec |= varied_rules(rng, app, self.services)
            spec |= {"nodeSelector": {"rakc": f"r{number % 40}"}} if number % 20 == 0 else {}
        self.add_pod(kind, app, number if varied else 0, **spec)

    def add_pod(self, kind, app, index, running_since=None, **spec):
        namespace, resource = f"team-{index % NAMESPACES}", f"{kind.lower()}s"
        spec["restartPolicy"] = "Never" if kind == "Job" else "Always"
        if app not in self.owners:
            owner = kubernetes.manifest("v1", kind, app, spec={"template": {"spec": kubernetes.pod_spec()}})
            owner["metadata"]["namespace"] = namespace
            self.owners[app] = self.put(resource, owner | {"status": {"replicas": 1, "active": 1}})
        pod = kubernetes.pod(f"{app}-{next(self.serials)}", {"app": app, "team": namespace, "revision": "1"}, **spec)
        reference = {"kind": kind, "name": app, "uid": f"{resource}-{app}", "controller": True}
        since = running_since or self.began
        pod["metadata"] |= {"namespace": namespace, "ownerReferences": [reference], "creationTimestamp": since}
        refusal = {"reason": "Unschedulable", "message": "0/5000 nodes are available: 5000 Insufficient memory."}
        scheduled = {"type": "PodScheduled", "status": str(bool(running_since)), "lastTransitionTime": since}
        pod["status"] = {"phase": "Pending", "conditions": [scheduled | refusal]}
        if running_since:
            container = {"name": "main", "ready": True, "started": True, "state": {"running": {"startedAt": since}}}
            pod["status"] = {"phase": "Running", "conditions": [scheduled], "containerStatuses": [container]}
        return self.put("pods", pod, "ADDED")

    def churn(self):
        while True:
            time.sleep(1 / REPLACED_A_SECOND)
            place = self.rng.randrange(len(self.batch))
            pod, node, size = self.batch[place]
            with self.changed:
                self.put("pods", pod | {"status": pod["status"] | {"phase": "Succeeded"}}, "DELETED")
                self.batch[place] = self.add_batch_pod(node, size, kubernetes.timestamp())

    def mark(self, state):
        with self.changed:
            for node in self.large:
                self.put("nodes", node | {"spec": node["spec"] | {"unschedulable": state == "cordoned"}})

    def expire(self):
        with self.changed:
            self.version += 1
            self.events["pods"].append((self.version, EXPIRED))
            self.changed.notify_all()


class Handler(BaseHTTPRequestHandler):
    cluster: SimulatedCluster
    snapshots: dict = {}  # The pages of one list all come from the state at its start.

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        url = urlsplit(self.path)
        query, last = dict(parse_qsl(url.query)), url.path.rpartition("/")[2]
        self.send_response(200)
        self.end_headers()
        with suppress(ConnectionError):
            if url.path.startswith("/mark/"):
                self.cluster.mark(last)
            elif last == "expire":
                self.cluster.expire()
            elif "watch" in query:
                self.watch(last, int(query["resourceVersion"]), time.monotonic() + int(query["timeoutSeconds"]))
            else:
                self.list_page(last, int(query.get("continue", 0)), int(query.get("limit", 10**6)))

    def list_page(self, resource, start, limit):
        if not start:
            with self.cluster.changed:
                self.snapshots[resource, limit] = self.cluster.version, list(self.cluster.objects[resource].values())
        version, items = self.snapshots[resource, limit]
        metadata = {"resourceVersion": str(version), "continue": str(start + limit) * (start + limit < len(items))}
        self.wfile.write(encode({"metadata": metadata, "items": items[start : start + limit]}))

    def watch(self, resource, after, until):
        events, sent = self.cluster.events[resource], 0
        while (left := until - time.monotonic()) > 0:
            with self.cluster.changed:
                self.cluster.changed.wait_for(lambda sent=sent: len(events) > sent, left)
                new, sent = events[sent:], len(events)
            self.wfile.write(b"".join(line for version, line in new if version > after))


if __name__ == "__main__":
    Handler.cluster = SimulatedCluster(int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
    threading.Thread(target=Handler.cluster.churn, daemon=True).start()
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
