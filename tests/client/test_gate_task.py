"""The injected tasks, run by a real shell and by real Nomad, against a server that answers as it is told."""

import json
import os
import signal
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import jwt
import psutil
import pytest
from click.testing import CliRunner

from dashboard.client.inject import inject
from dashboard.client.job_parts import TaskDriver, gate_task
from tests.support.nomad import job, task
from tests.support.programs import eventually, program

HANG, DROP = "hang", "drop"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        gate = self.server
        answer = gate.answers[min(len(gate.asked), len(gate.answers) - 1)]
        gate.asked.append((self.path, self.headers))
        if answer == HANG:
            gate.released.wait()
            answer = 200
        if answer != DROP:
            with suppress(OSError):
                self.send_response(answer)
                self.end_headers()


@pytest.fixture
def gate():
    program("curl")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.released = [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.released.set()
        server.shutdown()


@pytest.fixture
def shell(gate, tmp_path):
    started = []

    def start(*answers, max_wait=0, retry_for=60, **env):
        gate.answers = answers
        spec = gate_task(f"{gate.url}/gate/", max_wait, retry_for, TaskDriver())
        (tmp_path / "nomad_whywait.jwt").write_text("a.b.c")
        folders = {"NOMAD_SECRETS_DIR": str(tmp_path), "NOMAD_TASK_DIR": str(tmp_path), "PATH": os.environ["PATH"]}
        command = [spec["Config"]["command"], *spec["Config"]["args"]]
        started.append(subprocess.Popen(command, env=folders | spec["Env"] | env))
        return started[-1]

    yield start
    for process in started:
        process.terminate()
        process.wait()


def test_it_asks_until_it_may_go_and_outlasts_a_restart(gate, shell):
    assert shell(202, DROP, 503, 202, 202, 200).wait(60) == 0
    assert [path.removeprefix("/gate/?wait=") for path, _ in gate.asked] == ["20", "20", "1", "1", "20", "20"]
    assert {(h["Authorization"], h["Content-Length"]) for _, h in gate.asked} == {("Bearer a.b.c", "0")}


@pytest.mark.parametrize("answer", [DROP, 401])
def test_it_opens_when_whywait_keeps_failing(gate, shell, answer):
    assert shell(answer, retry_for=2).wait(60) == 0
    assert 1 <= len(gate.asked) <= 3


@pytest.mark.parametrize("answer", [202, HANG])
def test_it_opens_at_its_deadline(gate, shell, answer):
    assert shell(answer, max_wait=2, retry_for=3600).wait(60) == 0
    assert {path for path, _ in gate.asked} <= {"/gate/?wait=2&max_wait=2", "/gate/?wait=1&max_wait=1"}


def test_it_opens_without_curl(gate, shell, tmp_path):
    assert shell(HANG, retry_for=3600, PATH=str(tmp_path)).wait(60) == 0
    assert gate.asked == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_it_and_its_request(gate, shell, number):
    process = shell(HANG)
    eventually(lambda: gate.asked)
    (curl,) = (child for child in psutil.Process(process.pid).children() if child.name() == "curl")
    process.send_signal(number)
    assert process.wait(20) == 0

    def ended():
        with suppress(psutil.NoSuchProcess):
            return curl.status() == psutil.STATUS_ZOMBIE
        return True

    eventually(ended, 20)
    assert len(gate.asked) == 1


def test_on_nomad_it_holds_the_main_task_and_an_odd_name_stays_text(gate, lab):
    gate.answers, name = [HANG], "a b'\"${NOMAD_ALLOC_ID}%{x}$(true)`true`;&/#"
    flags = ["--gate", "--keep-logs", "--avoid-busy", "--source", name]
    spec = json.dumps(job("j", task(script="exit 3")))
    injected = CliRunner().invoke(inject, flags, input=spec, env={"WHYWAIT_URL": gate.url + "/${NOMAD_DC}"}).stdout
    cluster = lab()
    assert cluster.run(json.loads(injected))["Warnings"] == ""

    ((path, headers),) = eventually(lambda: gate.asked[:1])
    assert path == f"/%24%7BNOMAD_DC%7D/api/v1/gate/nomad/{quote(name, safe='')}/?wait=20"
    (held,) = eventually(lambda: cluster.allocations("j", "running"))
    claims = jwt.decode(headers["Authorization"].removeprefix("Bearer "), options={"verify_signature": False})
    assert (claims["aud"], claims["nomad_allocation_id"]) == ("whywait", held["ID"])
    assert held["TaskStates"]["main"]["State"] == "pending"

    gate.released.set()
    (failed,) = eventually(lambda: cluster.allocations("j", "failed"))
    states = failed["TaskStates"]
    assert {name: state["Failed"] for name, state in states.items()} == {
        "main": True,
        "whywait-gate": False,
        "whywait-keep-logs": False,
    }
    eventually(lambda: cluster.allocations("j")[0]["TaskStates"]["whywait-keep-logs"]["StartedAt"])


@pytest.mark.one_database
def test_kept_logs_outlast_a_client_that_collects_at_once(lab, product):
    cluster = lab(["client { gc_max_allocs = 1 }"])
    product.start(NOMAD_ADDR=cluster.url)
    cluster.run(job("filler", count=2))
    eventually(lambda: len(cluster.allocations("filler", "running")) == 2 and product.state("nomad") == "live")
    spec = json.dumps(job("j", task(script="echo last words >&2; sleep 1; exit 3")))
    cluster.run(json.loads(CliRunner().invoke(inject, ["--keep-logs"], input=spec).stdout))

    (failure,) = eventually(lambda: product.rows("failures"))
    assert failure["exit_code"] == 3
    (allocation,) = cluster.allocations("j")
    eventually(lambda: not (cluster.folder / "client-1/alloc" / allocation["ID"]).exists())
    logs = eventually(lambda: product.api.get(f"failures/{failure['id']}/").json()["logs"])
    assert "last words" in json.dumps(logs)
