"""Replays a week through a running server: `python -m tests.benchmarks.what_if [ALLOCATIONS]`.

The week is made by a small scheduler that shares no code with the simulator. A client asks the gate all the while.
"""

import json
import math
import sys
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from heapq import heappop, heappush
from itertools import count

import httpx
import psutil

from tests.benchmarks.measuring import percentile, report, scratch_product
from tests.benchmarks.variety import POOLS, Variety, work

DAY, JOBS, NODES = 86400, 2000, 60
NODE_CPU, NODE_MEMORY, LOAD = 16000, 32000, 0.55
LOOK_AHEAD = 30  # The scheduler lets this many waiting copies overtake the first.
FORM = {"mode": "enforce", "order": "oldest", "start_timeout": 600}
QUESTIONS = {
    "5 more nodes": ("/capacity/replay/", {"count": 5}),
    "5 fewer nodes": ("/capacity/replay/", {"count": -5}),
    "2 starting per node": ("/limits/replay/", FORM | {"kind": "starting", "per": "node", "max": 2}),
    "a fair limit in all": ("/limits/replay/", FORM | {"kind": "active", "per": "source", "max": 250, "order": "fair"}),
}


def week(size, first):
    """Yields each copy's job, size, node and times. Work comes in bursts and daily waves, and crowds slow its start."""
    dice, length = Variety(), 6.9 * DAY
    sizes = [(dice.randrange(100, 4000, 50), dice.randrange(128, 8000, 64)) for _ in range(JOBS)]
    mean_run = LOAD * NODES * NODE_MEMORY / 4000 * length / size
    events, serial, arrived = [], count(), 0
    while arrived < size:
        at, job = dice.uniform(0, length), dice.skewed(range(JOBS))
        if dice.random() < 0.6 + 0.4 * math.sin(2 * math.pi * at / DAY):
            for _ in range(min(int(dice.paretovariate(1.3)), 60, size - arrived)):
                heappush(events, (first + at, next(serial), "wanted", job, None))
                arrived += 1
    free, starting = [[NODE_CPU, NODE_MEMORY] for _ in range(NODES)], Counter()
    lines = [deque() for _ in range(3)]
    while events:
        now, _, kind, job, node = heappop(events)
        line, nodes = lines[job % 3], [node]
        if kind == "started":
            starting[node] -= 1
            continue
        if kind == "wanted":
            line.append((job, now))
            candidates, nodes = [line[-1]], range(job % 3, NODES, 3)
        else:
            free[node] = [have + amount for have, amount in zip(free[node], sizes[job], strict=True)]
            candidates = [line[n] for n in range(min(len(line), LOOK_AHEAD))]
        for job, wanted in candidates:
            cpu, memory = sizes[job]
            if fitting := [n for n in nodes if free[n][0] >= cpu and free[n][1] >= memory]:
                node = min(fitting, key=lambda n: free[n][1])
                line.remove((job, wanted))
                free[node], starting[node] = [free[node][0] - cpu, free[node][1] - memory], starting[node] + 1
                started = now + dice.lognormvariate(2, 0.4) * starting[node]
                ended = started + mean_run * dice.lognormvariate(-0.32, 0.8)
                heappush(events, (started, next(serial), "started", job, node))
                heappush(events, (ended, next(serial), "ended", job, node))
                yield job, sizes[job], node, wanted, now, started, ended


def fill(size):
    from dashboard import facts
    from dashboard.ingest import ingest
    from dashboard.ledger import bulk
    from dashboard.ledger.models import AllocationRecord, NodeRecord, Source, WorkRecord
    from dashboard.ledger.sources import locked
    from tests.support.delays import measure
    from tests.support.facts import queue

    source, first = Source.objects.get(name="ci"), time.time() - 6.99 * DAY
    shape = facts.Shape(room=facts.Room(NODE_CPU, NODE_MEMORY))
    ingest(source.pk, [facts.Node(f"n{n}", f"n{n}", first, POOLS[n % 3], facts.READY, shape) for n in range(NODES)])
    ingest(source.pk, [queue(0, 0, work=work(n)) for n in range(JOBS)])
    nodes, works = dict(NodeRecord.objects.values_list("name", "id")), dict(WorkRecord.objects.values_list("job", "id"))
    rows = []
    for n, (job, (cpu, memory), node, wanted, placed, started, ended) in enumerate(week(size, first)):
        owner = {"source_id": source.pk, "work_id": works[work(job).job], "node_id": nodes[f"n{node}"]}
        times = {"wanted_at": wanted, "placed_at": placed, "started_at": started, "ended_at": ended}
        claim = bulk.encoded({"room": {"cpu": cpu, "memory": memory}})
        rows.append(AllocationRecord(key=str(n), claim_json=claim, reason_since=started, **owner, **times))
    with locked(source.pk):
        bulk.insert(AllocationRecord, rows)
    measure()
    print(source.pk)


def ask_gate(gate):
    ask = {"job": "probe", "name": "1", "allocation": str(time.time()), "node": "probe"}
    began = time.perf_counter()
    gate.post("gate/acquire/", json=ask).raise_for_status()
    taken = time.perf_counter() - began
    gate.post("gate/release/", json=ask).raise_for_status()
    time.sleep(0.05)
    return taken


def replay(browser, path, form):
    """Returns when each report of progress arrived, and then the answer."""
    began, arrivals = time.perf_counter(), []
    with browser.stream("POST", path, data=form | {"csrfmiddlewaretoken": browser.cookies["whywait_csrf"]}) as reply:
        for line in reply.raise_for_status().iter_lines():
            arrivals.append(time.perf_counter() - began)
            last = json.loads(line)
    assert "With the change" in last["html"], last
    return arrivals


def main():
    size = int(sys.argv[1]) if len(sys.argv) > 1 else 100_000
    with scratch_product() as product, ThreadPoolExecutor(1) as thread:
        product.token("ingest", source="ci")
        pk = product.python(f"from tests.benchmarks.what_if import fill; fill({size})")
        gate = product.client(product.token("gate", "ingest", source="other"))
        server = psutil.Process(product.start().pid)
        browser = httpx.Client(base_url=product.url, cookies={"whywait_session": product.cookie}, timeout=300)
        browser.get("/capacity/").raise_for_status()
        idle, busy = [ask_gate(gate) for _ in range(100)], []
        for label, (path, form) in QUESTIONS.items():
            before, peak = sum(server.cpu_times()[2:4]), 0
            running = thread.submit(replay, browser, path, form | {"source": pk, "target": f"{pk}:{POOLS[0]}"})
            while not running.done():
                busy.append(ask_gate(gate))
                with suppress(psutil.NoSuchProcess):
                    peak = max([peak, *(worker.memory_info().rss for worker in server.children())])
            *progress, elapsed = running.result()
            detail = (
                f"{elapsed:.1f} s elapsed; {len(progress)} reports of progress, the first after {progress[0]:.1f} s"
            )
            report(f"{label}, the worker's CPU", sum(server.cpu_times()[2:4]) - before, 10, " s", detail)
            report(f"{label}, its peak memory", peak / 2**20, 300, " MB")
        alone, beside = percentile(idle, 0.95), percentile(busy, 0.95)
        detail = f"{beside * 1000:.0f} ms against {alone * 1000:.0f} ms; the slowest took {max(busy) * 1000:.0f} ms"
        report("p95 of an ask at the gate during a replay, against none", beside / alone, 2, detail=detail)
        answer = product.api.post("what-if/", json={"source": "ci", "add_nodes": {"pool": POOLS[0], "count": 5}}).json()
        print({name: answer[name] for name in ("actual", "replayed", "changed", "trusted")})


if __name__ == "__main__":
    main()
