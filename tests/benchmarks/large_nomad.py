"""A simulated Nomad of any size on loopback, whose objects are recorded ones with other names, sizes and rules.

`python -m tests.benchmarks.large_nomad PORT NODES JOBS varied|equal` serves it. Beside Nomad's own routes,
`/v1/mark/ineligible` and `/v1/mark/eligible` change the class of nodes that most waiting jobs depend on, and
`/v1/purge` removes a spare node with no event, which makes whywait read the lists again.
"""

import gzip
import json
import queue
import random
import sys
import threading
import time
import uuid
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from urllib.parse import parse_qsl, urlsplit

import msgspec

from tests.support.recordings import FOLDER, stream_of

ALLOCATIONS_A_NODE = 8
REPLACED_A_SECOND = 10
LARGE = "large"  # Only nodes of this class can hold the jobs whose names begin with it.
RECORDING = "memory_exhausted"
encode = msgspec.json.encode


def varied_node(node, rng, number, key):
    """A tenth of the nodes are of the large class, and the rest have at most 16 GB."""
    large = number % 10 == 0
    resources = node["NodeResources"] | {
        "Cpu": node["NodeResources"]["Cpu"] | {"CpuShares": rng.choice([8000, 16000, 32000])},
        "Memory": {"MemoryMB": 65536 if large else rng.choice([4096, 8192, 16384]) - rng.randrange(64)},
        "Disk": {"DiskMB": rng.randrange(100_000, 500_000)},
    }
    attributes = {"unique.hostname": f"node-{number}", "unique.storage.bytesfree": str(rng.getrandbits(36))}
    meta = {
        "rack": f"r{number // 10 % 40}",
        "zone": rng.choice("abc"),
        "release": f"1.{rng.randrange(12)}.{number % 7}",
    }
    return node | {
        "ID": key,
        "Name": f"node-{number}",
        "NodeClass": LARGE if large else rng.choice(["web", "batch", "cache"]),
        "Attributes": node["Attributes"] | attributes,
        "Meta": (node["Meta"] or {}) | meta,
        "NodeResources": resources,
    }


def varied_constraints(rng, *, lenient=False):
    """Lenient constraints are met by many nodes of every class."""
    choices = [
        ("${meta.rack}", "!=", f"r{rng.randrange(40)}"),
        ("${node.unique.name}", "!=", f"node-{rng.randrange(5000)}"),
        ("${meta.release}", "version", f">= 1.{rng.randrange(6)}.{rng.randrange(9)}"),
        ("${meta.rack}", "regexp", f"^r[0-{rng.randrange(4, 10)}]|{rng.randrange(40)}$"),
        ("${node.unique.name}", "regexp", f"^node-[1-{rng.randrange(4, 10)}]|{rng.randrange(10)}$"),
        ("${meta.zone}", "=", rng.choice("abc")),
    ]
    if not lenient:
        choices += [
            ("${meta.rack}", "=", f"r{rng.randrange(50)}"),
            (rng.choice(["${attr.unique.hostname}", "${meta.rakc}"]), "=", f"node-{rng.randrange(6000)}"),
        ]
    chosen = rng.sample(choices, rng.randint(1, 3))
    return [dict(zip(("LTarget", "Operand", "RTarget"), each, strict=True)) for each in chosen]


def resized(job, cpu, memory):
    [group] = job["TaskGroups"]
    tasks = [task | {"Resources": task["Resources"] | {"CPU": cpu, "MemoryMB": memory}} for task in group["Tasks"]]
    return job | {"TaskGroups": [group | {"Tasks": tasks}]}


class LargeNomad(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self, port, nodes, jobs, varied):
        self.rng, self.serial, self.lock, self.streams = random.Random(1), count(1000), threading.Lock(), []
        self.index = self.evaluation_index = self.node_index = next(self.serial)
        listed = json.loads(gzip.decompress((FOLDER / RECORDING / "snapshot.json.gz").read_bytes()))
        events = [event for line in stream_of(RECORDING) for event in json.loads(line).get("Events", ())]
        recorded = {event["Topic"]: event["Payload"][event["Topic"]] for event in events}
        self.running = next(row for row in listed["allocations"] if row["ClientStatus"] == "running")
        self.stub, self.nodes, self.specs = listed["nodes"][0], {}, {}
        self.lists = {"jobs": {}, "evaluations": {}, "allocations": {}, "deployments": {}, "nodes": {}}
        self.placed = []
        for number in range(nodes):
            self.set_node(varied_node(recorded["Node"], self.rng, number, self.new_id()))
        services = [f"service-{number}" for number in range(max(nodes // 25, 1))]
        for name in services:
            self.add_job(listed["jobs"][0], recorded["Job"], name, 0)
        for node in self.nodes.values():
            for _ in range(ALLOCATIONS_A_NODE):
                self.placed.append(self.place(node, self.rng.choice(services)))
        self.spare = self.set_node(varied_node(recorded["Node"], self.rng, nodes + 1, "spare") | {"Status": "down"})
        blocked = next(row for row in listed["evaluations"] if row["Status"] == "blocked")
        for number in range(jobs):
            large = not varied or number % 2 == 0
            name, spec = f"{LARGE if large else 'any'}-{number}", resized(recorded["Job"], 500, 20_000)
            if varied:
                memory = self.rng.randrange(17_000, 60_000) if large else self.rng.randrange(9000, 80_000)
                spec = resized(spec, self.rng.randrange(100, 4000), memory)
                spec["Constraints"] = varied_constraints(self.rng, lenient=large)
            self.add_job(listed["jobs"][0], spec, name, 1)
            evaluation = blocked | {"ID": self.new_id(), "JobID": name} | self.stamps()
            self.lists["evaluations"][name] = encode(evaluation)
        super().__init__(("127.0.0.1", port), LargeNomadHandler)

    def new_id(self):
        return str(uuid.UUID(int=self.rng.getrandbits(128)))

    def stamps(self):
        self.index, now = next(self.serial), time.time_ns()
        return {"CreateIndex": self.index, "ModifyIndex": self.index, "CreateTime": now, "ModifyTime": now}

    def set_node(self, node):
        self.node_index = self.index = next(self.serial)
        self.nodes[node["ID"]] = node = node | {"ModifyIndex": self.index, "StatusUpdatedAt": int(time.time())}
        self.lists["nodes"][node["ID"]] = encode({name: node.get(name, value) for name, value in self.stub.items()})
        return node

    def add_job(self, row, spec, name, queued):
        same = {"ID": name, "Name": name, "ModifyIndex": row["ModifyIndex"], "Status": "running", "Stop": False}
        summary = row["JobSummary"] | {"Summary": {"work": {"Queued": queued}}}
        self.lists["jobs"][name] = encode(row | same | {"JobSummary": summary})
        self.specs[name] = encode(spec | same)

    def place(self, node, job):
        """Allocations take most of a node's memory, so that no waiting job fits even when a few have ended."""
        memory = node["NodeResources"]["Memory"]["MemoryMB"] // ALLOCATIONS_A_NODE - self.rng.randrange(100)
        given = self.running["AllocatedResources"]
        task = given["Tasks"]["main"] | {"Memory": {"MemoryMB": memory}}
        allocation = self.running | self.stamps() | {"AllocatedResources": given | {"Tasks": {"main": task}}}
        allocation |= {"ID": self.new_id(), "JobID": job, "NodeID": node["ID"], "NodeName": node["Name"]}
        allocation["Name"] = f"{job}.work[{self.index}]"
        self.lists["allocations"][allocation["ID"]] = encode(allocation)
        return allocation

    def publish(self, topic, kind, thing):
        event = {"Topic": topic, "Type": kind, "Key": thing["ID"], "Index": self.index, "Payload": {topic: thing}}
        for stream in self.streams:
            stream.put(encode({"Index": self.index, "Events": [event]}) + b"\n")

    def churn(self):
        for step in count():
            time.sleep(1 / REPLACED_A_SECOND)
            with self.lock:
                place = step * 7919 % len(self.placed)
                old, stamps = self.placed[place], self.stamps()
                del self.lists["allocations"][old["ID"]]
                ended = {"ClientStatus": "complete", "ModifyIndex": self.index, "ModifyTime": stamps["ModifyTime"]}
                self.publish("Allocation", "AllocationUpdated", old | ended)
                self.placed[place] = new = self.place(self.nodes[old["NodeID"]], old["JobID"])
                self.publish("Allocation", "PlanResult", new | {"ClientStatus": "pending", "TaskStates": None})
                self.publish("Allocation", "AllocationUpdated", new)

    def mark(self, eligibility):
        for node in list(self.nodes.values()):
            if node["NodeClass"] == LARGE:
                self.publish("Node", "NodeEligibility", self.set_node(node | {"SchedulingEligibility": eligibility}))


class LargeNomadHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        url, nomad = urlsplit(self.path), self.server
        route, _, key = url.path.removeprefix("/v1/").partition("/")
        if route == "event":
            return self.stream()
        with nomad.lock:
            index = {"nodes": nomad.node_index, "allocations": nomad.index}.get(route, nomad.evaluation_index)
            if route in nomad.lists:
                most = int(dict(parse_qsl(url.query)).get("per_page", 0)) or None
                body = b"[%s]" % b",".join(list(nomad.lists[route].values())[:most])
            elif route == "node":
                body = encode(nomad.nodes[key])
            elif route == "job":
                body = nomad.specs[key]
            elif route == "purge":
                body = nomad.lists["nodes"].pop(nomad.set_node(nomad.spare)["ID"])
            elif route == "mark":
                body = encode(nomad.mark(key))
            else:
                body = b'[{"Name":"default"}]'
        self.send_response(200)
        self.send_header("X-Nomad-Index", index)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        return self.wfile.write(body)

    def stream(self):
        lines, self.close_connection = queue.SimpleQueue(), True
        lines.put(b"{}\n")
        self.server.streams.append(lines)
        self.send_response(200)
        self.end_headers()
        with suppress(OSError):
            while True:
                self.wfile.write(lines.get())
        self.server.streams.remove(lines)

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    server = LargeNomad(*map(int, sys.argv[1:4]), varied=sys.argv[4] == "varied")
    threading.Thread(target=server.churn, daemon=True).start()
    server.serve_forever()
