"""The gate on a real Nomad, with the task that `whywait inject` adds."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.nomad import job, silent_task
from tests.support.programs import eventually, program

COPIES, LIMIT = 24, 3


class Artifact(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(200)
        self.send_header("Content-Length", "2")
        self.end_headers()

    def do_GET(self):
        server = self.server
        with server.lock:
            server.now += 1
            server.at_once.append(server.now)
        server.open.wait()
        time.sleep(0.5)
        with server.lock:
            server.now -= 1
        self.do_HEAD()
        self.wfile.write(b"ok")

    def log_message(self, *_):
        pass


@pytest.fixture
def artifacts():
    """Notes how many downloads were under way as each began. None finishes until `open` is set."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Artifact) as server:
        server.lock, server.open, server.now, server.at_once = threading.Lock(), threading.Event(), 0, []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.open.set()
        server.shutdown()


@pytest.mark.timeout(900)
@pytest.mark.slow
@pytest.mark.one_database
def test_an_undrained_node_starts_three_at_a_time_and_nothing_fails(lab, product, artifacts):
    program("curl")
    nomad = lab()
    product.start(NOMAD_ADDR=nomad.url)
    eventually(lambda: product.state("nomad") == "live")
    limit = {"source": "nomad", "kind": "starting", "per": "node", "max": LIMIT}
    product.api.post("limits/", json=limit).raise_for_status()

    def run(spec, *flags):
        nomad.run(
            json.loads(product.run("inject", "--gate", *flags, input=json.dumps({"Job": spec}).encode()).stdout)["Job"]
        )

    def running(name):
        states = [(allocation["TaskStates"] or {}).get("main", {}) for allocation in nomad.allocations(name)]
        return sum(state.get("State") == "running" for state in states)

    def held():
        return sum(wait["count"] for wait in product.rows("waits", open="true", reason="limit"))

    download = [{"GetterSource": f"http://127.0.0.1:{artifacts.server_port}/file", "GetterMode": "file"}]
    download[0]["RelativeDest"] = "local/file"
    patient = {"HealthyDeadline": 1800 * 10**9, "MinHealthyTime": 10**9}
    group = {"Update": patient | {"ProgressDeadline": 0}, "Migrate": patient, "EphemeralDisk": {"SizeMB": 150}}
    artifacts.open.set()
    run(job("fleet", silent_task(Artifacts=download), count=COPIES, type="service", group=group))
    eventually(lambda: running("fleet") == COPIES, 300, every=1)

    drain = f"node/{nomad.node_id()}/drain"
    nomad.put(drain, {"DrainSpec": {"Deadline": -1}})
    eventually(lambda: len(nomad.allocations("fleet", "complete")) == COPIES, 120, every=1)
    artifacts.open.clear()
    nomad.put(drain, {"DrainSpec": None, "MarkEligible": True})
    eventually(lambda: (artifacts.now, held()) == (LIMIT, COPIES - LIMIT), 180, every=1)
    [node] = product.rows("nodes")
    assert (node["starting"], node["held"], node["running"]) == (LIMIT, COPIES - LIMIT, 0)
    artifacts.open.set()
    eventually(lambda: running("fleet") == COPIES, 300, every=1)

    assert (len(artifacts.at_once), max(artifacts.at_once)) == (2 * COPIES, LIMIT)
    assert not nomad.allocations("fleet", "failed")
    assert not product.rows("gate/tickets", ending="bypassed")
    eventually(lambda: len(product.rows("gate/tickets", stage="active")) == COPIES)
    assert "Traceback" not in product.log.read_text()

    product.stop()
    run(job("alone", count=LIMIT + 1), "--retry-for", 1)
    eventually(lambda: running("alone") == LIMIT + 1, 120, every=1)
