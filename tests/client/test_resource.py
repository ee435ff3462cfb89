"""The Concourse resource, laid out as its Dockerfile says and called as Concourse calls it."""

import json
import os
import shutil
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest

from tests.support.installs import pip_install
from tests.support.product import Product
from tests.support.programs import ROOT, free_port

# These tests share one server. The tests of the gate and of events repeat its side on PostgreSQL.
pytestmark = [pytest.mark.xdist_group("resource"), pytest.mark.one_database]
ACQUIRE, RELEASE = json.loads((Path(__file__).parent / "put_calls.json").read_text())
builds = count(1)


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    root = tmp_path_factory.mktemp("image")
    env = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}"}
    for line in (ROOT / "concourse-resource/Dockerfile").read_text().splitlines():
        word, *arguments = line.split() or [""]
        if word == "RUN":
            pip_install(*(f"{root}{part}" if part.startswith("/") else part for part in arguments[2:]))
        elif word == "COPY" and not arguments[0].startswith("--from"):
            target = root / arguments.pop().lstrip("/")
            target.mkdir(parents=True, exist_ok=True)
            for path in (ROOT / name for name in arguments):
                shutil.copytree(path, target, dirs_exist_ok=True) if path.is_dir() else shutil.copy(path, target)
        elif word == "ENV":
            name, value = arguments[0].split("=")
            env[name] = ":".join(f"{root}{path}" for path in value.split(":"))
    return root, env


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Has a Concourse source, not followed, that lets one build through at a time."""
    product = Product(tmp_path_factory.mktemp("resource"))
    product.python(
        "from dashboard.ledger.models import Source as S; S(name='ci', kind='concourse', enabled=False).save()"
    )
    product.start()
    limit = {"source": "ci", "kind": "active", "per": "source", "max": 1, "mode": "enforce"}
    product.api.post("limits/", json=limit).raise_for_status()
    product.source = {"url": product.url, "token": product.token("gate", source="ci")}
    yield product
    product.close()


@pytest.fixture
def call(image):
    root, env = image
    processes = []

    def start(script, request, build=None):
        command = [root / "opt/resource" / script, *([] if script == "check" else [root])]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        processes.append(process := subprocess.Popen(command, env=env | (build or {}), cwd=root, text=True, **pipes))
        process.stdin.write(json.dumps(request))
        process.stdin.close()
        return process

    yield start
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture
def put(call, server):
    def start(recorded, build, params=None, **source):
        request = recorded["stdin"]
        request = {"source": server.source | source, "params": request["params"] | (params or {})}
        return call(recorded["script"], request, recorded["env"] | {"BUILD_ID": str(build), "BUILD_NAME": f"{build}.1"})

    yield start
    for ticket in server.rows("gate/tickets"):
        server.api.post("gate/release/", json={"source": "ci", "allocation": ticket["allocation"]})


def answer(process):
    assert process.wait(60) == 0, process.stderr.read()
    return json.loads(process.stdout.read())


def slot(process):
    reply = answer(process)
    assert all(isinstance(value, str) for value in reply["version"].values())
    return {pair["name"]: pair["value"] for pair in reply["metadata"]}["slot"]


def test_check_finds_nothing_and_in_fetches_nothing(call):
    assert answer(call("check", {"source": {}, "version": None})) == []
    assert answer(call("in", {"source": {}, "version": {"build": "1"}})) == {"version": {"build": "1"}, "metadata": []}


def test_a_build_waits_with_its_place_in_the_log_until_the_holder_releases(put, server):
    first, second = next(builds), next(builds)
    assert slot(put(ACQUIRE, first)) == "granted"
    assert slot(put(ACQUIRE, first)) == "granted"
    waiter = put(ACQUIRE, second)

    assert "in line" in waiter.stderr.readline()
    [wait] = server.rows("waits", open="true")
    assert wait["reason"] == "limit"
    assert (wait["namespace"], wait["job"], wait["name"]) == ("main", "shop/branch:main/unit", f"{second}.1")

    assert slot(put(RELEASE, first)) == "released"
    assert slot(waiter) == "granted"
    assert slot(put(RELEASE, first)) == "released"
    holding = [row["allocation"] for row in server.rows("gate/tickets") if row["closed_at"] is None]
    assert holding == [f"build-{second}"]


def test_an_aborted_build_leaves_the_line(put, server):
    answer(put(ACQUIRE, next(builds)))
    waiter = put(ACQUIRE, next(builds))
    waiter.stderr.readline()
    waiter.terminate()

    assert waiter.wait(60) == 143
    assert server.rows("waits", open="true") == []


def test_after_max_wait_it_goes_on_or_fails_as_it_was_told(put, server):
    answer(put(ACQUIRE, next(builds)))

    assert slot(put(ACQUIRE, next(builds), {"max_wait": "0.5"})) == "bypassed"
    assert put(ACQUIRE, next(builds), max_wait=0, fail_closed=True).wait(60) == 1
    assert server.rows("waits", open="true") == []


def test_without_whywait_the_build_goes_on(put):
    nowhere = f"http://127.0.0.1:{free_port()}"
    assert slot(put(ACQUIRE, 1, url=nowhere)) == "bypassed"
    assert slot(put(RELEASE, 1, url=nowhere, fail_closed=True)) == "not released"


def test_a_one_off_build_may_ask(call, put, server):
    request = {"source": server.source, "params": {"action": "Acquire", "pool": "gpu"}}
    assert slot(call("out", request, {"BUILD_ID": "900", "BUILD_NAME": "900", "BUILD_TEAM_NAME": "main"})) == "granted"

    [ticket] = server.rows("gate/tickets", allocation="build-900")
    assert (ticket["job"], ticket["pool"]) == ("one-off", "gpu")


@pytest.mark.parametrize(
    ("params", "source", "named"),
    [
        ({"action": "claim"}, {}, "params.action"),
        ({"max_wiat": 1}, {}, "max_wiat"),
        ({"max_wait": "soon"}, {}, "params.max_wait"),
        ({}, {"url": "127.0.0.1"}, "source.url"),
        ({}, {"token": "wrong", "fail_closed": True}, "401"),
        ({"action": "claim"}, {"fail_close": True}, "source.fail_close is not a key"),
    ],
)
def test_a_mistake_fails_the_step_and_is_named(put, server, params, source, named):
    process = put(ACQUIRE, 1, params, **source)

    assert (process.wait(60), process.stdout.read()) == (1, "")
    log = process.stderr.read()
    assert named in log
    assert "Traceback" not in log
    assert server.source["token"] not in log
