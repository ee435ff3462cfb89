"""`whywait up` on a simulated Nomad of 5,000 nodes and 2,000 waiting jobs under churn, with equal and varied needs."""

import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import httpx
import psutil

from tests.benchmarks.large_nomad import LARGE
from tests.benchmarks.measuring import report, scratch_product
from tests.support.programs import eventually, free_port

LONGEST_RENEWAL_INTERVAL = 6  # The supervisor looks every 3 seconds, and renews a lease that is over 4 seconds old.


@contextmanager
def large_nomad(nodes, jobs, needs):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    process = subprocess.Popen(
        [sys.executable, "-m", "tests.benchmarks.large_nomad", *map(str, (port, nodes, jobs, needs))]
    )

    def answers():
        with suppress(httpx.HTTPError):
            return httpx.get(f"{url}/v1/namespaces").is_success

    try:
        eventually(answers, 120)
        yield url
    finally:
        process.kill()
        process.wait()


def query(product, statement):
    with closing(sqlite3.connect(product.folder / "data/whywait.sqlite3", timeout=30)) as database:
        return database.execute(statement).fetchone()


class Observer(threading.Thread):
    """Times a request, and reads the source's lease and state, ten times a second."""

    def __init__(self, product):
        super().__init__(daemon=True)
        self.product, self.done = product, threading.Event()
        self.slowest, self.renewals, self.states = 0.0, {}, []
        self.start()

    def run(self):
        with httpx.Client(timeout=600) as client:
            while not self.done.wait(0.1):
                began = time.perf_counter()
                client.get(f"{self.product.url}/healthz").raise_for_status()
                self.slowest = max(self.slowest, time.perf_counter() - began)
                lease, state = query(self.product, "SELECT lease_until, reported_state FROM ledger_source")
                self.renewals.setdefault(lease, time.monotonic())
                self.states.append(state)


def cpu(pid):
    return sum(psutil.Process(pid).cpu_times()[:2])


def peak_memory(pid):
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


@contextmanager
def gone_live(nodes, jobs, needs):
    with large_nomad(nodes, jobs, needs) as url, scratch_product() as product:
        began = time.perf_counter()
        product.start(NOMAD_ADDR=url)
        observer = Observer(product)
        try:
            eventually(lambda: "live" in observer.states, 420)
            seconds = time.perf_counter() - began
            assert query(product, "SELECT count(*) FROM ledger_wait WHERE ended_at IS NULL AND NOT derived") == (jobs,)
            yield url, product, observer, seconds
        finally:
            observer.done.set()
            observer.join()


def time_to_change(url, product, path, reason):
    """Returns the seconds until every job that needs a large node has this reason, and how many there are."""
    counts = f"""SELECT sum(reason = '{reason}'), count(*) FROM ledger_wait JOIN ledger_work work ON work_id = work.id
        WHERE ledger_wait.ended_at IS NULL AND job LIKE '{LARGE}-%' AND reason != 'constraint'"""
    began = time.perf_counter()
    httpx.get(f"{url}/{path}").raise_for_status()
    eventually(lambda: len(set(query(product, counts))) == 1, 120, every=0.05)
    return time.perf_counter() - began, query(product, counts)[1]


def report_staying_live(url, product, observer, paths_and_reasons):
    """Makes each change to the nodes three times, and then reports what the observer saw from the start."""
    changes = []
    for path, reason in paths_and_reasons * 3:
        changes.append(time_to_change(url, product, path, reason))
        time.sleep(2.3)
    detail = f"{changes[0][1]:,} reasons each time: {', '.join(f'{seconds:.2f}' for seconds, _ in changes)} s"
    report("a class of nodes changed to every reason stored, slowest", max(changes)[0], 2, " s", detail)
    report("slowest request, from the start", observer.slowest, 0.5, " s")
    longest = max(later - earlier for earlier, later in pairwise(observer.renewals.values()))
    report("longest delay of a lease renewal", max(longest - LONGEST_RENEWAL_INTERVAL, 0), 0.5, " s")
    since_live = observer.states[observer.states.index("live") :]
    report("time not live, once it had been", 100 * (1 - since_live.count("live") / len(since_live)), 0, "%")
    report("peak memory", peak_memory(product.server.pid), 600, " MB")


def main(nodes=5000, jobs=2000, steady_for=60):
    with gone_live(nodes, jobs, "equal") as (_, product, _, equal_seconds):
        equal_memory, equal_cpu = peak_memory(product.server.pid), cpu(product.server.pid)
    with gone_live(nodes, jobs, "varied") as (url, product, observer, seconds):
        pid = product.server.pid
        memory, before = peak_memory(pid), cpu(pid)
        detail = f"{seconds:.1f} s against {equal_seconds:.1f} s; of CPU, {before:.1f} s against {equal_cpu:.1f} s"
        report("time to first live, varied / equal needs", seconds / equal_seconds, 1.5, detail=detail)
        report("memory by then", memory / equal_memory, 1.5, detail=f"{memory:.0f} MB against {equal_memory:.0f} MB")
        began = time.perf_counter()
        eventually(lambda: query(product, "SELECT count(*) < 500 FROM ledger_allocation WHERE NOT sampled")[0], 300, 1)
        print(f"Measuring the delays of the first allocations took {time.perf_counter() - began:.0f} s more.")
        before, began = cpu(pid), time.perf_counter()
        httpx.get(f"{url}/v1/purge").raise_for_status()
        time.sleep(steady_for)
        eventually(lambda: query(product, "SELECT state FROM ledger_node WHERE key = 'spare'") == ("gone",), 120)
        share = 100 * (cpu(pid) - before) / (time.perf_counter() - began)
        report(
            "steady state: CPU", share, 50, "% of a core", f"over {time.perf_counter() - began:.0f} s, with a relist"
        )
        changes = [("v1/mark/ineligible", "nodes_unavailable"), ("v1/mark/eligible", "capacity")]
        report_staying_live(url, product, observer, changes)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
