"""Boosting against fixture trees, with real processes and a clock that the test moves."""

import asyncio
import subprocess
import time
from types import SimpleNamespace

import click
import httpx
import msgspec
import pytest
from click.testing import CliRunner

from dashboard.client.agent import agent
from dashboard.client.boosting import booster as booster_module
from dashboard.client.boosting import cgroups, docker, loops
from dashboard.client.boosting.booster import SKIPPED_STEPS, Booster
from dashboard.client.boosting.cgroups import CgroupTree
from dashboard.client.boosting.journal import Journal
from dashboard.client.boosting.nomad import LocalAllocation, requests_in
from dashboard.client.boosting.task_meta import BoostableTask, BoostRequest, CpuSize, InvalidBoostRequest, size_in

ALLOCATION, CONTAINER = "0a1b2c3d-0000-4000-8000-000000000001", "ab" * 32
TASK = BoostableTask(ALLOCATION, "main")
V1, V2 = f"cpu/nomad/{ALLOCATION}.main", f"nomad.slice/share.slice/{ALLOCATION}.main.scope"
LIMITED = {1: {"cpu.shares": "200", "cpu.cfs_quota_us": "20000"}, 2: {"cpu.weight": "8", "cpu.max": "20000 100000"}}
RAISED = {1: {"cpu.shares": "800", "cpu.cfs_quota_us": "80000"}, 2: {"cpu.weight": "32", "cpu.max": "80000 100000"}}


class Machine:
    def __init__(self, folder, place, values, in_docker):
        self.root, self.state_dir, self.values = folder / "cgroup", folder / "state", values
        self.cgroup, self.process = self.root / place, None
        self.asks = {TASK: BoostRequest("default", "web", "g", in_docker, CpuSize(4, 1000))}
        self.cgroup.mkdir(parents=True)
        if "cpu.weight" in values:
            (self.root / "cgroup.controllers").write_text("cpu")
        self.start_agent()
        self.booster.state.maximum = CpuSize(10, 3600)

    def start_agent(self):
        self.booster = Booster(CgroupTree(self.root), Journal(self.state_dir))
        self.booster.node = "n1"
        self.booster.watch(self.asks)

    def launch(self):
        """As Nomad does at each start: the values, then the process."""
        self.stop()
        self.write(self.values)
        self.process = subprocess.Popen(["sleep", "300"])
        self.write({"cgroup.procs": self.process.pid})

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()
            self.write({"cgroup.procs": ""})

    def write(self, values):
        for name, value in values.items():
            (self.cgroup / name).write_text(f"{value}\n")

    def settle(self):
        for _ in range(SKIPPED_STEPS + 3):
            self.booster.step()
        return self.read()

    def read(self):
        return {name: (self.cgroup / name).read_text().strip() for name in self.values}

    @property
    def endings(self):
        return [boost.ending for boost in self.booster.state.unreported]


@pytest.fixture
def machine(tmp_path):
    made = []

    def make(place=V1, values=LIMITED[1], in_docker=False):
        made.append(Machine(tmp_path, place, values, in_docker))
        made[0].launch()
        return made[0]

    yield make
    made[0].stop()
    made[0].booster.journal.close()


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(ahead=0, CLOCK_BOOTTIME=time.CLOCK_BOOTTIME)
    clock.time = lambda: time.time() + clock.ahead
    clock.clock_gettime = lambda which: time.clock_gettime(which) + clock.ahead
    monkeypatch.setattr(cgroups, "time", clock)
    monkeypatch.setattr(booster_module, "time", clock)
    return clock


@pytest.mark.parametrize(
    ("version", "place"),
    [
        (1, V1),
        (2, V2),
        (2, V2.replace("share", "reserve")),
        (1, f"cpu/docker/{CONTAINER}"),
        (1, f"cpu/system.slice/docker-{CONTAINER}.scope"),
        (2, f"docker/{CONTAINER}"),
        (2, f"system.slice/docker-{CONTAINER}.scope"),
    ],
)
def test_weight_and_quota_rise_and_return(machine, clock, version, place):
    node = machine(place, LIMITED[version], in_docker=CONTAINER in place)
    assert node.booster.needs_container == (CONTAINER in place)
    node.booster.note_containers({TASK: CONTAINER})
    assert node.settle() == RAISED[version]
    assert not node.booster.needs_container
    clock.ahead = 1000
    assert node.settle() == LIMITED[version]
    assert node.endings == ["elapsed"]


@pytest.mark.parametrize(
    ("place", "values", "raised"),
    [
        (V1, {"cpu.shares": "100000", "cpu.cfs_quota_us": "-1"}, {"cpu.shares": "262144"}),
        (V2, {"cpu.weight": "5000", "cpu.max": "max 100000"}, {"cpu.weight": "10000"}),
        (V2, {"cpu.weight": "10000", "cpu.max": "max 100000"}, {}),
        (V2, {"cpu.weight": "nonsense"}, {}),
    ],
)
def test_no_quota_is_invented_and_the_kernels_ceiling_holds(machine, place, values, raised):
    node = machine(place, values)
    assert node.settle() == values | raised
    assert len(node.booster.state.active) == len(raised)


def test_the_operators_maximum_caps_it_and_ends_it(machine, clock):
    node = machine()
    node.booster.state.maximum = None
    assert node.settle() == LIMITED[1]
    node.booster.state.maximum = CpuSize(2, 500)
    assert node.settle()["cpu.shares"] == "400"
    node.booster.state.maximum = CpuSize(3, 500)
    assert node.settle()["cpu.shares"] == "600"
    node.booster.state.maximum = None
    assert node.settle() == LIMITED[1]
    node.booster.state.maximum, clock.ahead = CpuSize(3, 500), 501
    assert node.settle() == LIMITED[1]
    assert node.endings == ["withdrawn", "withdrawn"]


def test_each_start_is_boosted_from_the_usual_values(machine):
    node = machine()
    node.settle()
    node.values = {"cpu.shares": "200"}  # Nomad writes the weight at a restart, and leaves the quota.
    node.launch()
    node.values = LIMITED[1]
    assert node.settle() == RAISED[1]
    node.stop()
    assert node.settle() == LIMITED[1]
    assert node.endings == ["task_ended", "task_ended"]


def test_a_value_set_by_someone_else_becomes_the_usual_one(machine, clock):
    node = machine()
    node.settle()
    node.write({"cpu.shares": 300})
    assert node.settle()["cpu.shares"] == "1200"
    clock.ahead = 1000
    assert node.settle() == LIMITED[1] | {"cpu.shares": "300"}
    assert node.endings == ["overwritten", "elapsed"]


@pytest.mark.parametrize(("away", "then"), [(0, RAISED[1]), (1000, LIMITED[1])])
def test_a_killed_agents_successor_restores_and_never_compounds(machine, clock, away, then):
    node = machine()
    node.settle()
    node.booster.journal.close()
    clock.ahead = away
    node.start_agent()
    node.booster.end_all("recovered")
    assert (node.read(), node.endings) == (LIMITED[1], ["recovered"])
    assert node.settle() == then


def test_nothing_is_raised_that_could_not_be_written_down(machine):
    node = machine()
    (node.state_dir / "boosts.new").mkdir()
    assert node.settle() == LIMITED[1]


def test_a_cgroup_that_has_gone_is_not_made_again(machine):
    node = machine()
    node.settle()
    for name in node.values:
        (node.cgroup / name).unlink()
    node.stop()
    node.booster.watch({})
    node.booster.step()
    assert ([path.name for path in node.cgroup.iterdir()], node.endings) == (["cgroup.procs"], ["task_ended"])


def test_names_cannot_lead_out_of_a_tasks_cgroup(machine):
    tree = machine().booster.tree
    assert tree.of_task(BoostableTask(ALLOCATION, "x/../../other")) == tree.of_task(BoostableTask("..", "main")) == []
    assert tree.of_container("..") == []


def test_a_second_agent_is_refused(machine):
    with pytest.raises(click.ClickException, match="Another agent"):
        Journal(machine().state_dir)


def test_only_containers_that_nomad_labelled_and_named_are_found():
    listed = [
        {"Id": CONTAINER, "Names": [f"/my-task-{ALLOCATION}"], "Labels": {docker.LABEL: ALLOCATION}},
        {"Id": "1" * 64, "Names": [f"/main-{ALLOCATION}"], "Labels": None},
        {"Id": "2" * 64, "Names": [f"/nomad_init_{ALLOCATION}"], "Labels": {docker.LABEL: ALLOCATION}},
    ]
    transport = httpx.MockTransport(lambda request: httpx.Response(200, json=listed))
    found = asyncio.run(docker.containers(httpx.AsyncClient(base_url="http://docker", transport=transport)))
    assert found == {BoostableTask(ALLOCATION, "my-task"): CONTAINER}


@pytest.mark.parametrize(
    ("status", "maximum", "kept"), [(200, (2, 9), 0), (503, (10, 3600), 1), (401, None, 1), (400, (10, 3600), 0)]
)
def test_an_ended_boost_is_kept_until_whywait_has_it(machine, status, maximum, kept):
    node = machine()
    node.settle()
    node.booster.end_all("agent_stopped")
    transport = httpx.MockTransport(lambda request: httpx.Response(status, json={"max_factor": 2, "max_seconds": 9}))
    with loops.Peer("whywait").attempt():
        asyncio.run(loops.report(node.booster, httpx.Client(base_url="http://whywait", transport=transport)))
    node.booster.journal.close()
    node.start_agent()
    assert (node.booster.state.maximum, len(node.endings)) == (maximum, kept)


def meta(factor, duration):
    return {"whywait_boost_factor": factor, "whywait_boost_duration": duration}


@pytest.mark.parametrize(
    ("given", "size"),
    [
        (meta("4", "30s"), (4, 30)),
        (meta(" 2.5X ", "1m30s"), (2.5, 90)),
        (meta("4", "2 Min"), (4, 120)),
        (meta("4", "45"), (4, 45)),
        (meta("4", "500ms"), (4, 0.5)),
        ({"whywait.boost_factor": "3", "WHYWAIT_BOOST_DURATION": "1h"}, (3, 3600)),
        (meta("1", "30s"), None),
        ({"other": "x"}, None),
    ],
)
def test_meta_is_read_as_people_write_it(given, size):
    assert size_in(given) == size


@pytest.mark.parametrize("given", [("0.5", "1s"), ("2,5", "1s"), ("nan", "1s"), ("4", "-1s"), ("4", "1:30"), ("4", "")])
def test_meta_that_cannot_be_read_names_its_key(given):
    with pytest.raises(InvalidBoostRequest, match="whywait_boost_"):
        size_in(meta(*given))


def test_a_tasks_meta_overrides_its_groups_and_its_jobs():
    tasks = [
        {"Name": "inherits"},
        {"Name": "own", "Driver": "docker", "Meta": {"whywait_boost_factor": "8"}},
        {"Name": "opts-out", "Meta": {"whywait_boost_factor": "1"}},
        {"Name": "finished"},
        {"Name": "later", "Lifecycle": {"Hook": "poststop"}},
        {"Name": "whywait-gate"},
    ]
    groups = [{"Name": "g", "Meta": {"whywait_boost_duration": "9s"}, "Tasks": tasks}, {"Name": "h", "Tasks": tasks}]
    fields = {"ID": ALLOCATION, "Namespace": "n", "JobID": "j", "TaskGroup": "g", "ClientStatus": "running"}
    fields |= {"Job": {"Meta": meta("2", "1s"), "TaskGroups": groups}, "TaskStates": {"finished": {"State": "dead"}}}
    asks = list(requests_in(msgspec.convert(fields, LocalAllocation)))
    assert [(task.name, ask.size._asdict()) for task, ask in asks] == [
        ("inherits", {"factor": 2, "seconds": 9}),
        ("own", {"factor": 8, "seconds": 9}),
    ]
    assert {task.name: ask.in_docker for task, ask in asks} == {"inherits": False, "own": True}


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"WHYWAIT_TOKEN": ""}, "Set WHYWAIT_TOKEN"),
        ({"NOMAD_ADDR": "nomad:4646"}, "NOMAD_ADDR must begin"),
        ({"NOMAD_CACERT": "missing.pem"}, "cannot be read"),
        ({"NOMAD_TOKEN": "a\nb"}, "NOMAD_TOKEN holds"),
        ({"NOMAD_TOKEN": "é"}, "NOMAD_TOKEN holds"),
    ],
)
def test_bad_settings_stop_the_agent_with_their_name(machine, tmp_path, env, words):
    node, nowhere = machine(), f"unix://{tmp_path}/none.sock"
    flags = [f"--cgroup-root={node.root}", f"--state-dir={node.state_dir}"]
    result = CliRunner().invoke(agent, flags, env={"WHYWAIT_TOKEN": "t", "NOMAD_ADDR": nowhere} | env)
    assert result.exit_code == 1
    assert words in result.stderr
