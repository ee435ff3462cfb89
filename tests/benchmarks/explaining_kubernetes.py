"""`whywait up` on a simulated Kubernetes of 5,000 nodes, 50,000 bound pods and 2,000 pending ones, under churn."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import httpx

from tests.benchmarks.explaining import Observer, cpu, peak_memory, query, report_staying_live
from tests.benchmarks.measuring import report, scratch_product
from tests.support.programs import eventually, free_port


@contextmanager
def large_kubernetes(nodes, pending, needs):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    process = subprocess.Popen(
        [sys.executable, "-m", "tests.benchmarks.large_kubernetes", *map(str, (port, nodes, pending, needs))]
    )

    def answers():
        with suppress(httpx.HTTPError):
            return httpx.get(f"{url}/api/v1/namespaces").is_success

    try:
        eventually(answers, 120)
        yield url
    finally:
        process.kill()
        process.wait()


@contextmanager
def gone_live(nodes, pending, needs):
    with large_kubernetes(nodes, pending, needs) as url, scratch_product() as product:
        kubeconfig = product.folder / "kubeconfig"
        context = {"name": "large", "context": {"cluster": "large"}}
        cluster = {"name": "large", "cluster": {"server": url}}
        kubeconfig.write_text(json.dumps({"clusters": [cluster], "contexts": [context], "current-context": "large"}))
        began = time.perf_counter()
        product.start(WHYWAIT_KUBECONFIG=str(kubeconfig))
        observer = Observer(product)
        try:
            eventually(lambda: "live" in observer.states, 420)
            seconds = time.perf_counter() - began
            diagnosed = "SELECT count(*) FROM ledger_wait WHERE ended_at IS NULL AND diagnosis_key != ''"
            assert query(product, diagnosed) == (pending,)
            yield url, product, observer, seconds
        finally:
            observer.done.set()
            observer.join()


def main(nodes=5000, pending=2000, steady_for=60):
    with gone_live(nodes, pending, "equal") as (_, product, _, equal_seconds):
        equal_memory, equal_cpu = peak_memory(product.server.pid), cpu(product.server.pid)
    with gone_live(nodes, pending, "varied") as (url, product, observer, seconds):
        pid = product.server.pid
        memory, before = peak_memory(pid), cpu(pid)
        detail = f"{seconds:.1f} s against {equal_seconds:.1f} s; of CPU, {before:.1f} s against {equal_cpu:.1f} s"
        report("time to first live, varied / equal needs", seconds / equal_seconds, 1.5, detail=detail)
        report("memory by then", memory / equal_memory, 1.5, detail=f"{memory:.0f} MB against {equal_memory:.0f} MB")
        eventually(lambda: query(product, "SELECT count(*) < 500 FROM ledger_allocation WHERE NOT sampled")[0], 300, 1)
        before, began = cpu(pid), time.perf_counter()
        httpx.get(f"{url}/expire").raise_for_status()
        time.sleep(steady_for)
        share = 100 * (cpu(pid) - before) / (time.perf_counter() - began)
        report("steady state: CPU", share, 50, "% of a core", f"over {steady_for} s, with a new list of the pods")
        changes = [("mark/cordoned", "nodes_unavailable"), ("mark/ready", "capacity")]
        report_staying_live(url, product, observer, changes)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
