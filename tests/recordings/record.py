"""Records scenarios on a real Nomad. What each must show is written by the side of it, not taken from whywait."""

import gzip
import json
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import httpx

from tests.support.nomad import Lab, job, task
from tests.support.programs import eventually
from tests.support.recordings import FOLDER

SCENARIOS = {}


def scenario(*clients):
    return lambda play: SCENARIOS.setdefault(play.__name__, (play, clients))


def wait(name, reason, count, *mentions):
    return {"namespace": "default", "job": name, "name": "g", "reason": reason, "count": count, "mentions": mentions}


def node(starting=0, held=0, running=0):
    return {"starting": starting, "held": held, "running": running}


def run(nomad, spec, running):
    nomad.run(spec)
    eventually(lambda: len(nomad.allocations(spec["ID"], "running")) == running)


def rule(left, operator="=", right=""):
    return [{"LTarget": left, "Operand": operator, "RTarget": right}]


@scenario("", "")
def all_unavailable(nomad):
    nomad.put(f"node/{nomad.node_id()}/eligibility", {"Eligibility": "ineligible"})
    stubborn = task(script="trap '' INT; sleep 900", KillTimeout=30 * 10**9)
    run(nomad, job("long", stubborn), 1)
    nomad.put(f"node/{nomad.node_id('client-2')}/drain", {"DrainSpec": {"Deadline": 3600 * 10**9}})
    nomad.run(job("late", count=2))
    waits = [wait("late", "nodes_unavailable", 2, "client-1 is ineligible", "client-2 is draining")]
    return waits, [node(), node(running=1)]


@scenario('client { meta { rack = "r1" } }', 'client { meta { rack = "r1" } }')
def distinct_and_typo(nomad):
    run(nomad, job("spread", count=3, Constraints=rule("", "distinct_hosts", "true")), 2)
    other = rule("${node.unique.name}", "=", "client-1")
    run(nomad, job("racks", count=3, Constraints=rule("${meta.rack}", "distinct_property") + other), 1)
    nomad.run(job("typo", Constraints=rule("${meta.rakc}", "=", "r1")))
    nomad.run(job("prefix", Constraints=rule("${attr.rack}", "=", "r1")))
    waits = [wait("spread", "distinct", 1, "distinct_hosts"), wait("racks", "distinct", 2, "meta.rack")]
    waits += [wait(name, "constraint", 1, "did you mean ${meta.rack}") for name in ("typo", "prefix")]
    return waits, [node(running=2), node(running=1)]


@scenario("", "client { memory_total_mb = 512 }")
def system_jobs(nomad):
    run(nomad, job("hog", task(memory=1500)), 1)
    run(nomad, job("agent", task(memory=500), type="system"), 2)
    nomad.run(job("logger", task(memory=400), type="system"))
    nomad.run(job("audit", task(memory=1000), type="sysbatch"))
    nomad.run(job("nowhere", type="system", Constraints=rule("${attr.kernel.name}", "=", "plan9")))
    nomad.run(job("never", type="sysbatch", Constraints=rule("${attr.kernel.name}", "=", "plan9")))
    run(nomad, job("some", task(memory=10), type="system", Constraints=rule("${node.unique.name}", "=", "client-1")), 1)
    waits = [wait("logger", "capacity", 2, "memory"), wait("audit", "capacity", 1), wait("audit", "too_large", 1)]
    waits += [wait(name, "constraint", 1, "plan9") for name in ("nowhere", "never")]
    return waits, [node(running=3), node(running=1)]


@scenario("")
def dispatch_periodic(nomad):
    nomad.run(job("encode", task(memory=1500, Env={"KEY": "FAKE-ENV"}), ParameterizedJob={"Payload": "optional"}))
    nomad.run(job("nightly", task(memory=9000), Periodic={"Enabled": True, "SpecType": "cron", "Spec": "0 0 1 1 *"}))
    first = nomad.put("job/encode/dispatch", {})["DispatchedJobID"]
    eventually(lambda: nomad.allocations(first, "running"))
    children = [nomad.put("job/encode/dispatch", {})["DispatchedJobID"] for _ in range(3)]
    launch = nomad.get(f"evaluation/{nomad.put('job/nightly/periodic/force')['EvalID']}")["JobID"]
    time.sleep(1)
    nomad.stop(children.pop(), purge="true")
    return [*(wait(child, "capacity", 1, "memory") for child in children), wait(launch, "too_large", 1)], [
        node(running=1)
    ]


@scenario("")
def preemption(nomad):
    nomad.put("operator/scheduler/configuration", {"PreemptionConfig": {"BatchSchedulerEnabled": True}})
    run(nomad, job("low", task(memory=1500), Priority=10), 1)
    run(nomad, job("high", task(memory=1500), Priority=90), 1)
    return [wait("low", "capacity", 1, "memory")], [node(running=1)]


@scenario("")
def hidden_requirements(nomad):
    volume = {"Type": "csi", "Source": "db", "AccessMode": "single-node-writer", "AttachmentMode": "file-system"}
    nomad.run(job("claimed", group={"Volumes": {"db": volume}}))
    nomad.run(job("private", group={"Networks": [{"DynamicPorts": [{"Label": "http", "HostNetwork": "vpn"}]}]}))
    waits = [wait("claimed", "constraint", 1, "Nomad reported", "CSI"), wait("private", "constraint", 1, "vpn")]
    return waits, [node()]


@scenario("")
def stopped_while_waiting(nomad):
    for name in ("stopped", "purged", "emptied", "shrunk", "grown"):
        nomad.run(job(name, task(memory=9000), count=2))
    time.sleep(1)
    nomad.stop("stopped")
    nomad.stop("purged", purge="true")
    nomad.run(job("emptied", task(memory=9000), count=0))
    nomad.run(job("grown", task(memory=9000), count=5))
    run(nomad, job("shrunk", count=2), 2)
    template = {"EmbeddedTmpl": '{{ with nomadVar "nomad/jobs/blocked" }}{{ end }}', "DestPath": "local/x"}
    nomad.run(job("blocked", task(Templates=[template])))
    eventually(lambda: "Missing" in json.dumps(nomad.allocations("blocked")))
    nomad.stop("blocked")
    eventually(lambda: nomad.allocations("blocked")[0]["ClientStatus"] != "pending")
    return [wait("grown", "too_large", 5)], [node(running=2)]


@scenario("")
def churn(nomad):
    """Everything in it ends, so the import benchmark can repeat it for ever."""
    nomad.run(job("churn-build", task(script="sleep 1", memory=600), ParameterizedJob={"Payload": "optional"}))
    for _ in range(8):
        nomad.put("job/churn-build/dispatch", {})
    nomad.run(job("churn-shards", task(script="sleep 1", memory=300), count=12))
    nomad.run(job("churn-doomed", task(script="sleep 1; exit 3")))
    run(nomad, job("churn-web", type="service", count=3, group={"Update": {"MinHealthyTime": 10**9}}), 3)
    eventually(lambda: nomad.get("deployments")[0]["Status"] == "successful", 200)
    nomad.stop("churn-web")
    eventually(lambda: all(row["Status"] == "dead" for row in nomad.get("jobs") if not row["ParameterizedJob"]), 200)
    eventually(lambda: all(row["ClientStatus"] in ("complete", "failed") for row in nomad.get("allocations")))
    nomad.stop("churn-build", purge="true")
    return [], [node()], {"job": "churn-doomed", "exit_code": 3}


def record(name):
    play, clients = SCENARIOS[name]
    chunks = []
    with tempfile.TemporaryDirectory() as scratch:
        nomad = Lab(Path(scratch), clients)

        def listen():
            with suppress(httpx.HTTPError), nomad.http.stream("GET", "event/stream?namespace=*", timeout=60) as reply:
                chunks.extend(reply.iter_bytes())

        try:
            threading.Thread(target=listen, daemon=True).start()
            waits, nodes, *failures = play(nomad)
            time.sleep(4)
            routes = ("jobs", "allocations", "evaluations", "nodes", "deployments")
            lists = {route: nomad.get(route, namespace="*", resources="true") for route in routes}
            stream = b"".join(chunks).replace(scratch.encode(), b"/lab")
        finally:
            nomad.close()
    folder = FOLDER / name
    folder.mkdir(exist_ok=True)
    (folder / "stream.ndjson.gz").write_bytes(gzip.compress(stream, mtime=0))
    (folder / "snapshot.json.gz").write_bytes(
        gzip.compress(json.dumps(lists).replace(scratch, "/lab").encode(), mtime=0)
    )
    expected = {
        "waits": waits,
        "nodes": {f"client-{n}": counts for n, counts in enumerate(nodes, 1)},
        "failures": failures,
    }
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    for name in sys.argv[1:] or SCENARIOS:
        record(name)
