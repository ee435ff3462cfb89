"""`wait` and `check` on a real Nomad."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import pytest

from dashboard.sources.base import JobText, Settings
from dashboard.sources.nomad import wire
from dashboard.sources.nomad.job_requests import read_job
from dashboard.sources.nomad.needs import need_of
from tests.support.nomad import Lab, job, task
from tests.support.product import Product
from tests.support.programs import eventually

pytestmark = [pytest.mark.slow, pytest.mark.one_database, pytest.mark.xdist_group("ci")]
SECOND = 10**9
HCL = """
variable "memory" { type = number }
variable "places" { type = list(string) }
variable "word" { default = "" }
job "from-hcl" {
  type        = "batch"
  datacenters = var.places
  group "g" {
    task "t" {
      driver = "raw_exec"
      config { command = "/bin/echo${var.word}" }
      resources { memory = var.memory }
    }
  }
}
"""
IMPLIED = """
job "implied" {
  constraint { distinct_hosts = true }
  group "plain" {
    task "t" { driver = "raw_exec" }
  }
  group "rich" {
    scaling {
      min = 3
      max = 4
    }
    network {
      port "http" { static = 8080 }
      port "other" {}
    }
    volume "data" {
      type   = "host"
      source = "data"
    }
    service { port = "http" }
    task "init" {
      driver = "exec"
      lifecycle { hook = "prestart" }
      resources { memory = 900 }
    }
    task "t" {
      driver      = "raw_exec"
      kill_signal = "SIGUSR1"
      resources {
        cores = 1
        device "gpu" {}
      }
    }
  }
  group "meshed" {
    network { mode = "bridge" }
    service {
      name = "meshed"
      port = "9000"
      connect {
        sidecar_service {}
      }
    }
    task "t" { driver = "raw_exec" }
  }
  group "native" {
    service { provider = "nomad" }
    task "t" { driver = "raw_exec" }
  }
}
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ci")
    nomad, product = Lab(folder / "nomad", ("", "")), Product(folder)
    try:
        product.start(NOMAD_ADDR=nomad.url)
        product.env["WHYWAIT_TOKEN"] = product.token("read", "logs")
        eventually(lambda: product.state("nomad") == "live")
        yield nomad, product
    finally:
        product.close()
        nomad.close()


def clear(nomad, product):
    for each in nomad.get("jobs"):
        nomad.stop(each["ID"])
    eventually(lambda: not product.rows("allocations", open="true"))


def service(name, script="exec sleep 900", memory=32, count=1, **update):
    update = {"MaxParallel": 1, "MinHealthyTime": SECOND // 10} | update
    return job(name, task(script=script, memory=memory), type="service", count=count, group={"Update": update})


def groups(name, **tasks):
    return job(name) | {"TaskGroups": [job(name, each)["TaskGroups"][0] | {"Name": n} for n, each in tasks.items()]}


def test_wait_judges_the_newest_submission(cluster):
    nomad, product = cluster
    reader = product.api

    def state(name):
        return reader.get("submissions/", params={"q": name}).json()["results"][0]["state"]

    def run_then_wait(spec, *flags):
        nomad.run(spec)
        done = product.run("wait", spec["ID"], "--timeout=90", *flags, check=False)
        return done.returncode, done.stdout

    def batch_run_again():
        status, said = run_then_wait(job("again", task(script="echo boom >&2; exit 7")))
        assert (status, "boom" in said, "7" in said) == (4, True, True), said
        nomad.run(job("again", task(script="sleep 1")))
        assert state("again") != "failed"
        eventually(lambda: state("again") == "succeeded")
        assert run_then_wait(job("again", task(script="exit 1")))[0] == 4

    def service_updated():
        assert run_then_wait(service("web", count=2))[0] == 0
        nomad.run(service("web", count=2, memory=9000))
        assert state("web") == "waiting"
        status, said = run_then_wait(service("web", count=2, memory=9000))
        assert (status, "Too large" in said) == (3, True), said
        assert run_then_wait(service("web", count=2, memory=40))[0] == 0
        assert {each["JobVersion"] for each in nomad.allocations("web", "running")} == {2}

    def service_reverted():
        nomad.run(good := service("api", AutoRevert=True))
        eventually(lambda: nomad.get("job/api")["Stable"])
        # On a busy machine the script could otherwise live long enough to count as healthy.
        broken = service("api", "echo broken; exit 1", AutoRevert=True, MinHealthyTime=30 * SECOND)
        status, said = run_then_wait(broken)
        assert (status, "rolling back" in said, "broken" in said) == (4, True, True), said
        nomad.run(good)
        eventually(lambda: state("api") == "running")

    def service_unhealthy():
        check = {"Name": "up", "Type": "tcp", "Interval": SECOND, "Timeout": SECOND}
        spec = service("sick", HealthyDeadline=6 * SECOND, ProgressDeadline=7 * SECOND)
        spec["TaskGroups"][0] |= {
            "Networks": [{"DynamicPorts": [{"Label": "http"}]}],
            "Services": [{"Name": "sick", "Provider": "nomad", "PortLabel": "http", "Checks": [check]}],
        }
        status, said = run_then_wait(spec)
        assert (status, "deployment of version 0 failed" in said) == (4, True), said

    def several_groups():
        assert run_then_wait(groups("pair", a=task(), b=task(memory=9000)))[0] == 3
        nomad.stop("pair")
        assert state("pair") == "stopped"

    def retried_and_dispatched():
        script = f"test -e {product.folder}/tried || {{ touch {product.folder}/tried; exit 1; }}"
        again = {"Attempts": 1, "Interval": 3600 * SECOND, "Delay": 5 * SECOND, "DelayFunction": "constant"}
        status, said = run_then_wait(job("flaky", task(script=script), group={"ReschedulePolicy": again}))
        assert (status, "failed on" in said) == (0, True), said
        nomad.run(job("parent", task(script="exit $NOMAD_META_code"), ParameterizedJob={"MetaRequired": ["code"]}))
        for code, ending in (("1", "failed"), ("0", "succeeded")):
            child = nomad.put("job/parent/dispatch", {"Meta": {"code": code}})["DispatchedJobID"]
            assert reader.get("submissions/", params={"q": "parent"}).json()["results"][0]["job"] == child
            eventually(lambda ending=ending: state(f"{nomad.url}/ui/jobs/parent@default") == ending)
        nomad.run(job("everywhere", type="system"))
        eventually(lambda: state("everywhere") == "running")
        assert len(nomad.allocations("everywhere", "running")) == 2

    scenarios = [batch_run_again, service_updated, service_reverted, service_unhealthy]
    scenarios += [several_groups, retried_and_dispatched]
    with ThreadPoolExecutor(len(scenarios)) as pool:
        for future in [pool.submit(scenario) for scenario in scenarios]:
            future.result()


def test_check_agrees_with_nomads_planner_and_with_the_real_wait(cluster):
    nomad, product = cluster
    clear(nomad, product)
    for spec in (service("old", memory=1200, count=2), job("filler", task(memory=300, cpu=900))):
        nomad.run(spec)
    eventually(lambda: len(product.rows("allocations", phase="running")) == 3)
    eventually(lambda: nomad.get("job/old")["Stable"])

    def checked(spec):
        return product.api.post("check/", json={"source": "nomad", "job": spec}).raise_for_status().json()["results"]

    def unplaced(spec):
        failed = nomad.put(f"job/{spec['ID']}/plan", {"Job": spec})["FailedTGAllocs"] or {}
        return sum(metric["CoalescedFailures"] + 1 for metric in failed.values())

    seen, kinds = set(), itertools.cycle(["batch", "service", "batch"])
    extras = [
        {},
        {"Constraints": [{"Operand": "distinct_hosts"}]},
        {"Constraints": [{"Operand": "distinct_property", "LTarget": "${node.datacenter}", "RTarget": "2"}]},
        {"Constraints": [{"LTarget": "${attr.kernel.name}", "Operand": "=", "RTarget": "plan9"}]},
        {"Networks": [{"ReservedPorts": [{"Label": "http", "Value": 25990}]}]},
    ]
    sizes = (50, 20), (250, 600), (500, 20), (800, 1500), (900, 20), (3000, 20)
    for (memory, cpu), count, extra in itertools.product(sizes, (1, 5), extras):
        spec = job("new", task(memory=memory, cpu=cpu), count=count, type=next(kinds), group=extra)
        [result] = checked(spec)
        assert result["count"] - result["starting_now"] == unplaced(spec), (spec, result)
        seen.add(result["reason"])
    assert seen == {None, "capacity", "too_large", "constraint", "distinct", "port"}

    # Nomad plans one step of an update, so these update all copies at once.
    for memory, count, canary in (1300, 2, 0), (1900, 2, 0), (2000, 1, 0), (600, 5, 0), (1201, 2, 1), (500, 2, 1):
        spec = service("old", memory=memory, count=count, Canary=canary, MaxParallel=count)
        assert bool(checked(spec)[0]["reason"]) == bool(unplaced(spec)), (memory, count, canary)
    for memory, priority in (100, 50), (700, 50), (3000, 50), (1500, 59), (1500, 60):
        [result] = checked(spec := job("each", task(memory=memory), type="system", Priority=priority))
        assert result["count"] - result["starting_now"] == unplaced(spec)
    for memory in (500, 700):
        spec = groups("both", a=task(memory=memory), b=task(memory=memory))
        assert sum(bool(result["reason"]) for result in checked(spec)) == unplaced(spec) == (memory == 700)

    [result] = checked(spec := job("real", task(memory=900), count=2))
    assert "at most 548 MB of memory" in result["advice"]
    assert (unplaced(job("real", task(memory=548), count=2)), unplaced(job("real", task(memory=549), count=2))) == (
        0,
        1,
    )
    nomad.run(spec)
    [wait] = eventually(lambda: product.rows("waits", job="real", open="true"))
    assert [result[name] for name in ("reason", "verdict", "summary")] == [
        wait["reason"],
        wait["verdict"],
        wait["summary"],
    ]
    assert result["advice"].startswith(wait["advice"])


def test_a_job_file_asks_for_what_nomad_registers(cluster):
    nomad, _ = cluster
    request = read_job(Settings(nomad.url), JobText(IMPLIED))
    nomad.run(nomad.put("jobs/parse", {"JobHCL": IMPLIED}) | {"Stop": True})
    registered = msgspec.convert(nomad.get("job/implied"), wire.Job)
    for asked, group in zip(request.groups, registered.TaskGroups, strict=True):
        need = need_of(registered, group)
        assert (asked.copies, set(asked.need.rules) ^ set(need.rules)) == (group.Count, set())
        assert msgspec.structs.replace(asked.need, rules=need.rules, preemption=None) == need


@pytest.mark.parametrize("parser", ["the local command", "the server"])
def test_check_takes_hcl_with_variables(cluster, tmp_path, parser):
    nomad, product = cluster
    path = str(Path(nomad.nomad).parent) if parser == "the local command" else ""
    (tmp_path / "job.hcl").write_text(HCL)
    (tmp_path / "values.hcl").write_text('memory = 10 # {\nplaces = [\n  "dc1",\n]\n')
    flags = ["-var-file", tmp_path / "values.hcl", "-var", 'word=${a} "b"']
    assert "would start now" in product.run("check", tmp_path / "job.hcl", *flags, PATH=path).stdout
    done = product.run("check", "-", *flags, "-var=memory=4000", "--json", input=HCL.encode(), check=False, PATH=path)
    assert (done.returncode, json.loads(done.stdout)["results"][0]["reason"]) == (3, "too_large")
    done = product.run("check", tmp_path / "job.hcl", check=False, PATH=path)
    assert (done.returncode, "memory" in done.stderr) == (1, True)
    assert "from-hcl" not in [each["ID"] for each in nomad.get("jobs")]
    assert "from-hcl" not in product.log.read_text()
