import pytest

from dashboard.explain.diagnose import diagnose
from dashboard.explain.fit import Machine, PlacedAllocation
from dashboard.explain.table import NodeTable
from dashboard.facts import Claim, Need, Node, Port, Room, Rule, Shape, WorkKey
from dashboard.sources import versions
from dashboard.sources.nomad.dialect import NOMAD_DIALECT


def machine(name, *claims, state="ready", memory=1000, **shape):
    made = Machine(Node(name, name, 0, "default", state, Shape(room=Room(memory=memory), **shape)))
    for number, claim in enumerate(claims):
        made.add(f"{name}-{number}", PlacedAllocation(WorkKey("default", "allocation", "g"), claim))
    return made


def words(need, *machines):
    return diagnose(need, NodeTable(NOMAD_DIALECT, machines), 0).explanation


def test_a_large_node_that_is_down_is_the_reason_rather_than_the_small_one():
    found = words(Need(room=Room(memory=1500)), machine("small"), machine("big", state="down", memory=2000))
    assert (found.reason, found.summary) == (
        "nodes_unavailable",
        "Every node that could hold it is unavailable: big is down.",
    )


def test_every_node_is_accounted_for():
    full = machine("full", Claim(Room(memory=900)))
    found = words(Need(room=Room(memory=500)), full, machine("off", state="ineligible"), machine("tiny", memory=10))
    assert [item.text for item in found.evidence] == [
        "Too full for 500 MB of memory: 1 node (full).",
        "Left out as ineligible: 1 node (off).",
        "Too small for 500 MB of memory: 1 node (tiny).",
    ]


def test_rules_that_no_single_node_meets_together_are_not_blamed_one_by_one():
    need = Need(rules=(Rule("${meta.a}", "=", "1"), Rule("${meta.b}", "=", "1")))
    found = words(need, machine("x", attributes={"meta.a": "1"}), machine("y", attributes={"meta.b": "1"}))
    assert "none has all of" in found.summary
    assert "Did you mean" not in found.summary


@pytest.mark.parametrize(("count", "taken", "reason"), [(1, 1, "scheduler"), (2, 1, "capacity"), (3, 0, "too_large")])
def test_devices_are_counted(count, taken, reason):
    node = machine("gpu", Claim(devices=(("nvidia/gpu/A100", taken),)), devices={"nvidia/gpu/A100": 2})
    for name in ("gpu", "nvidia/gpu", "nvidia/gpu/A100"):
        assert words(Need(devices=((name, count),)), node).reason == reason
    assert words(Need(devices=(("nvidia/gpu/A10", 1),)), node).reason == "constraint"


@pytest.mark.parametrize(
    ("requests", "models", "taken", "reason"),
    [
        ([2], [1, 1], 0, "too_large"),
        ([1, 1], [1, 1], 0, "scheduler"),
        ([2], [2, 1], 1, "capacity"),
        ([2, 2], [3, 1], 0, "too_large"),
        ([1, 2, 2], [3, 2], 0, "scheduler"),
    ],
)
def test_one_model_must_meet_each_request_for_devices(requests, models, taken, reason):
    devices = {f"nvidia/gpu/M{number}": count for number, count in enumerate(models)}
    node = machine("gpu", Claim(devices=(("nvidia/gpu/M0", taken),)), devices=devices)
    assert words(Need(devices=tuple(("gpu", count) for count in requests)), node).reason == reason


def test_a_port_that_a_host_network_reserves_is_blamed_on_no_job():
    shape = {"addresses": {"front": ("a",), "default": ("a", "b")}, "reserved_on_address": {"a": ((80, 89),)}}
    empty, busy = machine("n", **shape), machine("n", Claim(ports=(("b", 80),)), **shape)
    front, default = Need(ports=(Port("front", 80),)), Need(ports=(Port("default", 80),))
    reserved = diagnose(front, NodeTable(NOMAD_DIALECT, [busy]), 0)
    assert reserved.explanation.summary.endswith("(n) reserves port 80 on host network front.")
    assert not reserved.relievable
    assert words(default, empty).reason == "scheduler"
    assert words(default, busy).summary.endswith("is in use on every node that matches (n), held by other work.")


def test_an_unhealthy_driver_gives_its_own_description():
    found = words(Need(drivers=("docker",)), machine("n", drivers={"docker": "unhealthy (no socket)"}))
    assert (found.reason, "no socket" in found.summary) == ("driver", True)


def test_a_pattern_that_would_make_a_backtracking_engine_hang_is_just_unmet():
    need = Need(rules=(Rule("${meta.a}", "regexp", "^(a+)+$"),))
    assert words(need, machine("n", attributes={"meta.a": "a" * 200 + "!"})).reason == "constraint"


@pytest.mark.parametrize(
    ("version", "constraint", "loose", "strict"),
    [("1.10.0", ">= 1.9", True, True), ("1.3.0-beta1", ">= 0.6.1", False, True), ("1.2.9", "~> 1.2.3", True, False)],
)
def test_version_and_semver_differ_as_in_nomad(version, constraint, loose, strict):
    assert [versions.satisfies(version, constraint, semver=flag) for flag in (False, True)] == [loose, strict]


@pytest.mark.parametrize(
    ("version", "bounds", "hinted"),
    [
        ("0.9.2-rc1", ">= 0.9.0", True),
        ("0.9.2rc1", "~> 0.9.0", True),
        ("0.8.0-rc1", ">= 0.9.0", False),
        ("0.9.0-rc1", ">= 0.9.0", False),
        ("0.8.0", ">= 0.9.0", False),
    ],
)
def test_a_prerelease_is_blamed_only_if_it_is_within_the_bounds(version, bounds, hinted):
    found = words(Need(rules=(Rule("${meta.v}", "version", bounds),)), machine("n", attributes={"meta.v": version}))
    assert (found.reason, "pre-release" in found.summary, "semver" in found.advice) == ("constraint", hinted, hinted)


def test_a_lack_of_disk_says_when_disk_is_measured():
    advice = [words(Need(room=room), machine("n")).advice for room in (Room(disk=1), Room(memory=2000))]
    assert ["starts or reloads" in text for text in advice] == [True, False]
