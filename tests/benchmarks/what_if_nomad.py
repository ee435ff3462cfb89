"""Runs one workload on real Nomad in four ways, and predicts each run's p95 from the history of another."""

import argparse
import json
import random
import tempfile
import threading
import time
from collections import Counter
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.benchmarks.measuring import report, scratch_product
from tests.support.nomad import Lab, job, task
from tests.support.programs import eventually

MEMORY = {"lint": 400, "unit": 600, "build": 900}
DOWNLOAD, TICK = 3, 0.05  # A download takes this many seconds if it has its node's link to itself.
ACTIVE = {"kind": "active", "per": "source", "max": 3}
STARTING = {"kind": "starting", "per": "node", "max": 1}


class SharedLink(BaseHTTPRequestHandler):
    """Downloads to one node, which the path names, share its bandwidth. So starts are slower in crowds."""

    def do_HEAD(self):
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def do_GET(self):
        under_way, left, last = self.server.under_way, DOWNLOAD, time.monotonic()
        with self.server.lock:
            under_way[self.path] += 1
        while left > 0:
            time.sleep(TICK)
            now = time.monotonic()
            left, last = left - (now - last) / under_way[self.path], now
        with self.server.lock:
            under_way[self.path] -= 1
        self.do_HEAD()

    def log_message(self, *_):
        pass


@contextmanager
def artifact_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), SharedLink) as server:
        server.lock, server.under_way = threading.Lock(), Counter()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def workload(copies):
    """Returns each copy's time of dispatch, job and run time. They come in two bursts."""
    dice = random.Random(1)
    times = sorted(dice.uniform(0, 6) + 25 * (n % 3 == 0) for n in range(copies))
    return [(at, dice.choice(list(MEMORY)), dice.randint(4, 16)) for at in times]


def register(nomad, product, artifacts):
    download = {"GetterSource": artifacts + "/${node.unique.name}", "GetterMode": "file", "RelativeDest": "local/file"}
    for name, memory in MEMORY.items():
        main = task(script="exec sleep ${NOMAD_META_seconds}", memory=memory, Artifacts=[download])
        spec = job(name, main, ParameterizedJob={"MetaRequired": ["seconds"]})
        nomad.run(json.loads(product.run("inject", "--gate", input=json.dumps({"Job": spec}).encode()).stdout)["Job"])


def run(nomad, product, plan, label, nodes, limit=None):
    """Returns the run's window and its measured p95."""
    eligibility = "eligible" if nodes == 3 else "ineligible"
    nomad.put(f"node/{nomad.node_id('client-3')}/eligibility", {"Eligibility": eligibility})
    eventually(lambda: sum(node["state"] == "ready" for node in product.rows("nodes")) == nodes)
    saved = limit and product.api.post("limits/", json={"source": "nomad"} | limit).raise_for_status().json()
    time.sleep(2)
    since = time.time()
    for at, name, seconds in plan:
        time.sleep(max(since + at - time.time(), 0))
        nomad.put(f"job/{name}/dispatch", {"Meta": {"seconds": str(seconds)}})

    def total():
        return product.api.get("delays/", params={"source": "nomad", "since": since}).json()["total"]

    eventually(lambda: total()["count"] == len(plan), 30 * len(plan), every=2)
    eventually(lambda: not any(node["running"] for node in product.rows("nodes")), 120, every=1)
    if saved:
        product.api.delete(f"limits/{saved['id']}/").raise_for_status()
    print(f"{label}: the p95 of {len(plan)} starts was {total()['p95']:.1f} s", flush=True)
    return {"since": since, "until": time.time()}, total()["p95"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--copies", type=int, default=24)
    plan = workload(parser.parse_args().copies)
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Lab(Path(folder), clients=("",) * 3)) as nomad,
        scratch_product() as product,
        artifact_server() as artifacts,
    ):
        product.start(NOMAD_ADDR=nomad.url)
        eventually(lambda: product.state("nomad") == "live")
        register(nomad, product, artifacts)

        def predict(window, change):
            return product.api.post("what-if/", json={"source": "nomad"} | window | change).raise_for_status().json()

        def score(what, answer, measured):
            predicted, replayed, actual = (answer[name]["p95"] for name in ("changed", "replayed", "actual"))
            detail = f"predicted {predicted:.1f} s, measured {measured:.1f} s"
            detail += f"; unchanged, {replayed:.1f} s against {actual:.1f} s"
            detail += "; a gain from smaller crowds was assumed" if answer["crowding"] else ""
            report(f"error of the p95 {what}", 100 * abs(predicted / measured - 1), 25, "%", detail)

        two, on_two = run(nomad, product, plan, "2 nodes", 2)
        caps = {"3 active in all": ACTIVE, "1 starting per node": STARTING}
        capped = {label: predict(two, {"limit": limit}) for label, limit in caps.items()}
        more = predict(two, {"add_nodes": {"pool": "default", "count": 1}})
        three, on_three = run(nomad, product, plan, "3 nodes", 3)
        score("with one node more", more, on_three)
        score("with one node fewer", predict(three, {"add_nodes": {"pool": "default", "count": -1}}), on_two)
        for label, limit in caps.items():
            score(f"with {label}", capped[label], run(nomad, product, plan, f"2 nodes, {label}", 2, limit)[1])


if __name__ == "__main__":
    main()
