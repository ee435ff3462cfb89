"""Records scenarios on a real Nomad. What each must show is written by the side of it, not taken from whywait."""

import gzip
import json
import signal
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


def service(name, *tasks, count=1, update=None, **group):
    update = {"MaxParallel": 1, "MinHealthyTime": 10**8, "HealthCheck": "task_states"} | (update or {})
    return job(name, *tasks, count=count, type="service", group={"Update": update} | group)


def system(name, *tasks, healthy_after=0.1, **more):
    update = {"MaxParallel": 1, "MinHealthyTime": int(healthy_after * 10**9), "HealthCheck": "task_states"}
    return job(name, *tasks, type="system", group={"Update": update}, **more)


def deployed(nomad, name, status="successful"):
    eventually(lambda: (nomad.get(f"job/{name}/deployment") or {}).get("Status") == status)


def again_after(seconds):
    return {"Attempts": 0, "Unlimited": True, "Delay": seconds * 10**9, "DelayFunction": "constant"}


@scenario("")
def blocked_updates(nomad):
    alone = rule("", "distinct_hosts", "true")
    nomad.run(service("alone", task(memory=100), Constraints=alone))
    nomad.run(service("grown", task(memory=500), count=3))
    nomad.run(service("tried", task(memory=50), count=2))
    for name in ("alone", "grown", "tried"):
        deployed(nomad, name)
    nomad.run(service("alone", task(memory=1000), Constraints=alone))
    nomad.run(service("grown", task(memory=1000), count=3))
    nomad.run(service("tried", task(memory=1000), count=2, update={"Canary": 1}))
    # 348 MB are free, and an update also has the room of the copy that it replaces. A canary replaces none.
    waits = [wait("alone", "capacity", 1, "448 MB free"), wait("grown", "capacity", 1, "848 MB free")]
    waits += [wait("grown", "rollout", 2, "cannot be placed"), wait("tried", "capacity", 1, "348 MB free")]
    return [*waits, wait("tried", "rollout", 1, "canary cannot be placed")], [node(running=6)]


@scenario("")
def purged_while_running(nomad):
    run(nomad, job("hog", task(memory=1500)), 1)
    steps = [task(name, Lifecycle={"Hook": "prestart", "Sidecar": name == "proxy"}) for name in ("migrate", "proxy")]
    for name in ("gone", "stays"):
        run(nomad, job(name, *steps, task()), 1)
    for name in ("hog", "gone"):
        nomad.stop(name, purge="true")
    run(nomad, job("next", task(memory=1000), count=2), 1)
    waits = [wait("next", "capacity", 1, "984 MB free"), wait("stays", "starting", 1, "prestart task migrate.")]
    return waits, [node(starting=1, running=1)]


@scenario("")
def failing_copies(nomad):
    crash, wary = task(script="exit 1"), {"MinHealthyTime": 30 * 10**9}
    nomad.run(service("rolling", count=3, ReschedulePolicy=again_after(600)))
    nomad.run(service("doomed", crash, update=wary))
    for name in ("scaled", "mended"):
        nomad.run(job(name, crash, count=2, group={"ReschedulePolicy": again_after(600)}))
        eventually(lambda name=name: sum(bool(row["FollowupEvalID"]) for row in nomad.allocations(name)) == 2)
    deployed(nomad, "rolling")
    deployed(nomad, "doomed", "failed")
    nomad.run(job("scaled", crash, group={"ReschedulePolicy": again_after(600)}))
    nomad.run(job("mended", count=2, group={"ReschedulePolicy": again_after(600)}))
    nomad.run(service("rolling", crash, count=3, update=wary, ReschedulePolicy=again_after(600)))
    eventually(lambda: nomad.allocations("rolling", "failed"))
    time.sleep(3)
    waits = [wait("rolling", "retry_delay", 1), wait("rolling", "rollout", 2), wait("scaled", "retry_delay", 1)]
    failures = [
        {"job": row["JobID"], "exit_code": 1} for row in nomad.get("allocations") if row["ClientStatus"] == "failed"
    ]
    return [*waits, wait("doomed", "rollout_failed", 1, "0 of 1")], [node(running=4)], *failures


@scenario("", "")
def lost_and_delayed(nomad):
    here = rule("${node.unique.name}", "=", "client-2")
    fenced = {"StopOnClientAfter": 600 * 10**9}
    nomad.run(service("fenced", Constraints=here, Disconnect=fenced, ReschedulePolicy=again_after(5)))
    deployed(nomad, "fenced")
    nomad.kill("client-2")
    eventually(lambda: nomad.allocations("fenced", "lost"), 90)
    return [wait("fenced", "retry_delay", 1, "lost")], [node(), node()], {"job": "fenced", "exit_code": None}


@scenario("")
def collected_deployments(nomad):
    crash, wary = task(script="exit 1"), {"MinHealthyTime": 30 * 10**9}
    nomad.run(service("doomed", crash, count=2, update=wary))
    for name in ("short", "canary"):
        nomad.run(service(name, count=3))
        deployed(nomad, name)
    nomad.run(service("short", crash, count=3, update=wary))
    nomad.run(service("canary", crash, count=3, update=wary | {"Canary": 1}))
    # These two also end with no copy and no deployment, but no rollout of theirs failed.
    nomad.run(service("spent", task(script="sleep 5; exit 1")))
    nomad.run(service("unmanaged", crash, update={"MaxParallel": 0}))
    deployed(nomad, "spent")
    eventually(lambda: nomad.allocations("spent", "failed"))
    for name in ("doomed", "short", "canary"):
        deployed(nomad, name, "failed")
    failed = [row for row in nomad.get("allocations") if row["ClientStatus"] == "failed"]
    eventually(lambda: nomad.put("system/gc") or all(row["Status"] != "failed" for row in nomad.get("deployments")))
    waits = [wait("doomed", "rollout_failed", 2, "0 of 2"), wait("short", "rollout_failed", 1, "2 of 3")]
    waits += [wait(name, "gave_up", 1, "0 of 1") for name in ("spent", "unmanaged")]
    return waits, [node(running=5)], *({"job": row["JobID"], "exit_code": 1} for row in failed)


@scenario("", "")
def system_updates(nomad):
    nomad.put("node/pool/idle", {"Name": "idle"})
    nomad.run(job("shipper", type="system", NodePool="idle"))
    for name in ("astray", "narrowed", "slow"):
        nomad.run(system(name))
        deployed(nomad, name)
    nomad.run(system("astray", Constraints=rule("${attr.kernel.name}", "=", "plan9")))
    nomad.run(system("slow", task(memory=40), healthy_after=200))
    nomad.run(system("narrowed", Constraints=rule("${node.unique.name}", "=", "client-1")))
    time.sleep(6)
    running = [row["NodeName"] for row in nomad.get("allocations") if row["ClientStatus"] == "running"]
    waits = [wait("shipper", "no_nodes", 1), wait("astray", "constraint", 1, "plan9"), wait("slow", "rollout", 1)]
    return waits, [node(running=running.count(name)) for name in ("client-1", "client-2")]


@scenario("")
def stopping_holder(nomad):
    port = {"Networks": [{"ReservedPorts": [{"Label": "http", "Value": 25991}]}]}
    run(nomad, job("old", task(script="trap '' INT; sleep 900", KillTimeout=30 * 10**9), count=2, group=port), 2)
    nomad.run(job("new", group=port))
    time.sleep(2)
    nomad.stop("old")
    return [wait("new", "port", 1, "held by old")], [node(running=2)]


@scenario("")
def updated_unseen(nomad):
    nomad.run(job("shrunk", task(memory=9000), count=2))
    eventually(lambda: nomad.get("evaluations", status="blocked"))
    nomad.put("operator/scheduler/configuration", {"PauseEvalBroker": True})
    nomad.run(job("shrunk", count=2))
    return [wait("shrunk", "scheduler", 2)], [node()]


@scenario("", "")
def reconnected(nomad):
    away = {"Constraints": rule("${node.unique.name}", "=", "client-2"), "Disconnect": {"LostAfter": 600 * 10**9}}
    run(nomad, job("agent", type="system", group=away), 1)
    nomad.agents["client-2"].send_signal(signal.SIGSTOP)
    eventually(lambda: nomad.allocations("agent", "unknown"), 90)
    time.sleep(5)
    nomad.agents["client-2"].send_signal(signal.SIGCONT)
    eventually(lambda: nomad.allocations("agent", "running"), 90)
    return [], [node(), node(running=1)]


@scenario("")
def failing_checks(nomad):
    check = {"Name": "alive", "Type": "tcp", "Interval": 10**9, "Timeout": 10**9, "CheckRestart": {"Limit": 1}}
    deaf = task(Services=[{"Name": "deaf", "Provider": "nomad", "PortLabel": "http", "Checks": [check]}])
    plain = {"update": {"MaxParallel": 0}, "Networks": [{"DynamicPorts": [{"Label": "http"}]}]}
    patient = {"Attempts": 3, "Interval": 3600 * 10**9, "Delay": 600 * 10**9, "Mode": "fail"}
    nomad.run(service("sick", deaf, **plain))
    nomad.run(service("ailing", deaf, RestartPolicy=patient, **plain))
    nomad.run(service("quitter", task(script="true"), **plain))
    eventually(lambda: nomad.allocations("sick", "failed") and "Restarting" in json.dumps(nomad.allocations("ailing")))
    failures = {"job": "sick", "exit_code": 130}, {"job": "quitter", "exit_code": 0}
    waits = [wait("ailing", "retry_delay", 1, 'check "alive" unhealthy')]
    return [*waits, *(wait(name, "gave_up", 1, "0 of 1") for name in ("sick", "quitter"))], [node(held=1)], *failures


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


@scenario(
    """client {
  disk_total_mb = 5000
  max_kill_timeout = "10m"
  meta { agent_version = "0.9.2-rc1" }
  host_network "front" {
    cidr = "127.0.0.1/32"
    reserved_ports = "25560-25569"
  }
}"""
)
def misleading_causes(nomad):
    def port(number, network="default"):
        return {"Networks": [{"ReservedPorts": [{"Label": "p", "Value": number, "HostNetwork": network}]}]}

    def stubborn(version):
        main = task(script="trap '' INT; sleep 900", KillTimeout=300 * 10**9, Env={"V": version})
        return job("sysport", main, type="system", group=port(25572))

    nomad.run(job("reserved", group=port(25565, "front")))
    nomad.run(job("candidate", Constraints=rule("${meta.agent_version}", "version", ">= 0.9.0")))
    nomad.run(job("disk", group={"EphemeralDisk": {"SizeMB": 6000}}))
    init = task("init", Lifecycle={"Hook": "prestart"}, ShutdownDelay=300 * 10**9)
    run(nomad, job("unstarted", init, task(), type="service", group={"ShutdownDelay": 300 * 10**9}), 1)
    nomad.stop("unstarted")
    run(nomad, stubborn("0"), 1)
    nomad.run(stubborn("1"))
    eventually(lambda: len(nomad.allocations("sysport")) == 2)
    nomad.run(job("portless"))
    waits = [
        wait("reserved", "port", 1, "reserved", "host network front"),
        wait("candidate", "constraint", 1, "pre-release"),
        wait("disk", "too_large", 1, "disk"),
        wait("sysport", "predecessor", 1),
        wait("portless", "port", 1, "sysport", "25572"),
    ]
    return waits, [node(starting=1, held=1, running=1)]


def checked(*names):
    """Returns the parts of a group that has a check of each name. Only the one named `open` can pass."""
    checks = [{"Name": name, "Type": "tcp", "Interval": 2 * 10**9, "Timeout": 10**9} for name in names]
    for check in checks:
        check["PortLabel"] = "open" if check["Name"] == "open" else "shut"
    ports = [{"Label": "open"}, {"Label": "shut"}]
    services = [{"Name": "site", "Provider": "nomad", "PortLabel": "shut", "Checks": checks}]
    return {"Networks": [{"DynamicPorts": ports}], "Services": services}


@scenario("")
def unhealthy_copies(nomad):
    listener = task(script="exec /usr/bin/python3 -m http.server --bind $NOMAD_IP_open $NOMAD_PORT_open")
    by_checks = {"HealthCheck": "checks", "MinHealthyTime": 10**9}
    hasty = by_checks | {"HealthyDeadline": 8 * 10**9, "ProgressDeadline": 10 * 10**9}
    template = {"EmbeddedTmpl": '{{ with nomadVar "nomad/jobs/behind" }}{{ end }}', "DestPath": "local/x"}
    for name in ("rolling", "behind"):
        nomad.run(service(name, count=3))
    for name in ("rolling", "behind"):
        deployed(nomad, name)
    nomad.run(service("rolling", count=3, update=by_checks, **checked("alive")))
    nomad.run(service("behind", task(Templates=[template]), count=3))
    nomad.run(service("deaf", listener, update=by_checks, **checked("open", "ready")))
    nomad.run(service("sound", listener, update=by_checks, **checked("open")))
    nomad.run(service("expired", update=hasty, **checked("alive")))
    nomad.run(service("manual", update={"HealthCheck": "manual"}))
    nomad.run(service("patient", update={"MinHealthyTime": 200 * 10**9}))
    deployed(nomad, "expired", "failed")
    time.sleep(15)
    nomad.run(job("clock", task(script="true")))  # An import knows the time only from events.
    waits = [wait("rolling", "unhealthy", 1, '"alive"'), wait("rolling", "rollout", 2)]
    waits += [wait("behind", "template", 1), wait("behind", "rollout", 2), wait("deaf", "unhealthy", 1, '"ready"')]
    waits += [wait("expired", "unhealthy", 1, "deployment failed"), wait("manual", "unhealthy", 1, "by hand")]
    return waits, [node(held=1, running=10)]


@scenario('client { host_volume "archive" { path = "/usr/share", read_only = true } }')
def given_up(nomad):
    def periodic(name, cron, script="exec sleep 900", **more):
        return job(name, task(script=script), Periodic={"Enabled": True, "SpecType": "cron", "Specs": [cron]} | more)

    sticky = {"Type": "host", "Source": "archive", "ReadOnly": True, "Sticky": True}
    nomad.run(service("unwritten", Volumes={"d": sticky}))
    nomad.run(periodic("overlap", "*/10 * * * * * *", ProhibitOverlap=True))
    nomad.run(periodic("seldom", "0 0 1 1 * 2070", ProhibitOverlap=True))
    nomad.put("job/seldom/periodic/force")
    once = again_after(5) | {"Attempts": 1, "Interval": 3600 * 10**9, "Unlimited": False}
    spent = service("spent", task(script="sleep 6; exit 1"))
    nomad.run(spent)
    nomad.run(service("half", task(script="[ $NOMAD_ALLOC_INDEX = 0 ] && exec sleep 900; sleep 6; exit 1"), count=2))
    nomad.run(service("twice", task(script="exit 1"), update={"MaxParallel": 0}, ReschedulePolicy=once))
    nomad.run(job("agent", task(script="sleep 6; exit 1"), type="system"))
    nomad.run(job("batch", task(script="exit 1")))
    looping = {"Attempts": 3, "Interval": 600 * 10**9, "Delay": 10**9, "Mode": "delay"}
    nomad.run(job("looping", task(script="exit 7"), group={"RestartPolicy": looping}))
    growing = again_after(5) | {"DelayFunction": "exponential", "MaxDelay": 3600 * 10**9}
    nomad.run(job("moving", task(script="exit 1"), group={"ReschedulePolicy": growing}))
    eventually(lambda: nomad.allocations("spent", "failed"))
    time.sleep(2)
    nomad.run(spent)
    eventually(lambda: nomad.get("evaluations", status="failed"), 60)
    eventually(lambda: sum(bool(row["FollowupEvalID"]) for row in nomad.allocations("moving")) == 4, 60)
    waits = [wait(name, "gave_up", 1, "0 of 1") for name in ("spent", "twice")]
    waits += [wait("half", "gave_up", 1, "1 of 2"), wait("agent", "gave_up", 1, "client-1")]
    waits += [wait("overlap", "overlap", 1, "overlap/periodic-"), wait("unwritten", "scheduler", 1, "failed")]
    waits += [wait("looping", "retry_delay", 1, "same way"), wait("moving", "retry_delay", 1, "4 times")]
    failed = [row["JobID"] for row in nomad.get("allocations") if row["ClientStatus"] == "failed"]
    return waits, [node(held=1, running=3)], *({"job": name, "exit_code": 1} for name in failed)


@scenario("", "")
def frozen_node(nomad):
    def set_eligibility(value):
        nomad.put(f"node/{nomad.node_id()}/eligibility", {"Eligibility": value})

    set_eligibility("ineligible")
    moves = {"ReschedulePolicy": again_after(5)}
    nomad.run(service("migrate", EphemeralDisk={"SizeMB": 300, "Sticky": True, "Migrate": True}, **moves))
    nomad.run(service("edge", Disconnect={"LostAfter": 6 * 3600 * 10**9, "Replace": False}, **moves))
    for name in ("migrate", "edge"):
        deployed(nomad, name)
    set_eligibility("eligible")
    nomad.agents["client-2"].send_signal(signal.SIGSTOP)
    eventually(lambda: nomad.allocations("edge", "unknown") and nomad.allocations("migrate", "pending"), 90)
    waits = [wait("migrate", "predecessor", 1, "disk", "client-2"), wait("edge", "node_unreachable", 1, "replace")]
    return waits, [node(held=1), node(held=1)], {"job": "migrate", "exit_code": None}


@scenario("", "")
def claimed_volumes(nomad):
    def create(name, client, mode="single-node-writer", namespace="default"):
        volume = {"Name": name, "Namespace": namespace, "PluginID": "mkdir", "NodeID": nomad.node_id(client)}
        volume["RequestedCapabilities"] = [{"AccessMode": mode, "AttachmentMode": "file-system"}]
        made = nomad.put("volume/host/create", {"Volume": volume}, namespace=namespace)["Volume"]["ID"]
        eventually(lambda: nomad.get(f"volume/host/{made}", namespace=namespace)["State"] == "ready")

    def mounting(name, source, count=1, **more):
        volumes = {"d": {"Type": "host", "Source": source} | more}
        return service(name, count=count, Volumes=volumes, ReschedulePolicy=again_after(5))

    alone = {"AccessMode": "single-node-single-writer", "AttachmentMode": "file-system"}
    nomad.put("namespace/other", {"Name": "other"})
    create("pg", "client-1")
    run(nomad, mounting("sticky", "pg", Sticky=True), 1)
    deployed(nomad, "sticky")
    for name in ("pg", "plain", "shard[0]"):
        create(name, "client-2")
    create("solo", "client-2", alone["AccessMode"])
    create("theirs", "client-2", namespace="other")
    nomad.put(f"node/{nomad.node_id()}/drain", {"DrainSpec": {"Deadline": 60 * 10**9}})
    run(nomad, mounting("writer", "solo", **alone), 1)
    nomad.run(mounting("second", "solo", **alone))
    nomad.run(mounting("incapable", "plain", **alone))
    nomad.run(mounting("foreign", "theirs"))
    run(nomad, mounting("shards", "shard", count=2, PerAlloc=True), 1)
    eventually(lambda: nomad.allocations("sticky", "complete"))
    time.sleep(3)
    waits = [wait("sticky", "nodes_unavailable", 1, "pg", "claimed on client-1"), wait("foreign", "constraint", 1)]
    waits += [wait("second", "constraint", 1, "solo", "writer"), wait("incapable", "constraint", 1, "plain")]
    return [*waits, wait("shards", "constraint", 1, "shard[1]")], [node(), node(running=2)]


def single_objects(nomad, lists):
    """Returns the answers to the requests that whywait may make for one allocation's checks, or for one volume."""
    running = [row for row in lists["allocations"] if row["ClientStatus"] == "running"]
    requests = [(f"client/allocation/{row['ID']}/checks", row["Namespace"]) for row in running]
    volumes = nomad.get("volumes", type="host", namespace="*")
    requests += [(f"volume/host/{row['ID']}", row["Namespace"]) for row in volumes]
    answers = [(route, namespace, nomad.get(route, namespace=namespace)) for route, namespace in requests]
    return [answer for answer in answers if answer[2]]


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
            objects = single_objects(nomad, lists)
            stream = b"".join(chunks).replace(scratch.encode(), b"/lab")
        finally:
            nomad.close()
    folder = FOLDER / name
    folder.mkdir(exist_ok=True)
    (folder / "stream.ndjson.gz").write_bytes(gzip.compress(stream, mtime=0))
    (folder / "snapshot.json.gz").write_bytes(
        gzip.compress(json.dumps(lists).replace(scratch, "/lab").encode(), mtime=0)
    )
    if objects:
        text = json.dumps(objects).replace(scratch, "/lab")
        (folder / "objects.json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))
    expected = {
        "waits": waits,
        "nodes": {f"client-{n}": counts for n, counts in enumerate(nodes, 1)},
        "failures": failures,
    }
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    for name in sys.argv[1:] or SCENARIOS:
        record(name)
