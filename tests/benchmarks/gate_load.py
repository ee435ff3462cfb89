"""The gate while everything else is busy at once: viewers, the largest pushes, a sweep and a source being deleted.

python -m tests.benchmarks.gate_load [WAITERS [VIEWERS [BUILDS]]]

With TEST_DATABASE_URL it runs two web processes, a worker and beat on that PostgreSQL and a Redis.
The clients keep the first release's timing: 5 seconds for a first ask, then requests that stay open for 10.
"""

import asyncio
import json
import random
import resource
import subprocess
import sys
import threading
import time
import zlib
from collections import Counter
from contextlib import ExitStack, suppress
from itertools import count

import httpx
import psutil
import uvloop
from websockets.asyncio.client import connect

from tests.benchmarks.measuring import percentile, report, scratch_product
from tests.support.programs import free_port
from tests.support.redis import Redis

CAP, FILL_RATE, ARRIVAL_RATE, DURATION = 10, 100, 10, 60
TIMEOUT, ASK_EVERY, RESTART = 5, 10, 15
PAGES = [
    "/?q=job-{n}",
    "/work/{work}/",
    "/work/{work}/",
    "/limits/?q=job-{n}",
    "/nodes/{node}/",
    "/?source=flood&page={n}",
]
PAGES += ["/nodes/?q=runner-{n}", "/failures/?q=job-{n}", "/delays/?pool=pool-{n}"]


def fill(builds):
    """Makes a source to delete, and one whose history is due to be swept."""
    from dashboard import facts
    from dashboard.ingest import ingest
    from dashboard.ledger.bulk import batches
    from dashboard.ledger.models import AllocationRecord, Source

    now = time.time() - 3600
    for name, number in (("doomed", builds), ("old", builds // 2)):
        source = Source.objects.create(name=name, kind="pushed")
        for numbers in batches(range(number), 5000):
            done = {"started_at": now, "ended_at": now + 9, "outcome": facts.Outcome.SUCCEEDED}
            works = {n: facts.WorkKey(f"team-{n % 7}", f"job-{n % 311}", str(n)) for n in numbers}
            ingest(source.pk, [facts.Allocation(w, f"a{n}", f"n{n % 97}", now, now, **done) for n, w in works.items()])
    AllocationRecord.objects.update(sampled=True)


class Clients:
    def __init__(self, ports, token):
        self.ports, self.token, self.chance = ports, token, random.Random(1)
        self.first_asks, self.outcomes, self.holders, self.tasks = [], Counter(), asyncio.Queue(), []

    async def post(self, connections, route, body):
        """Speaks HTTP directly, since a library's client would need more CPU than the server under test."""
        port, content = self.chance.choice(self.ports), json.dumps(body)
        reader, writer = connections.pop(port, None) or await asyncio.open_connection("127.0.0.1", port)
        while connections:
            connections.popitem()[1][1].close()
        head = f"POST /api/v1/gate/{route} HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer {self.token}\r\n"
        try:
            writer.write(
                f"{head}Content-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode()
            )
            reply = (await reader.readuntil(b"\r\n\r\n")).lower()
            answer = await reader.readexactly(int(reply.partition(b"content-length:")[2].split()[0]))
        except BaseException:
            writer.close()
            raise
        connections[port] = reader, writer
        if b"whywait is busy" in answer:
            self.outcomes["told that whywait is busy"] += 1
        if (status := int(reply.split()[1])) not in (200, 202):
            raise ConnectionError(status)
        return status

    async def client(self, number):
        ask = {"namespace": f"team-{number % 7}", "job": f"job-{number % 311}", "name": str(number // 3)}
        ask |= {"allocation": f"run-{number}", "node": f"runner-{number % 400}", "ttl": 600}
        connections, in_line, silent_since, began = {}, False, None, time.monotonic()
        while True:
            wait = ASK_EVERY if in_line and not silent_since else 0
            try:
                async with asyncio.timeout(TIMEOUT + wait):
                    status = await self.post(connections, f"acquire/?wait={wait}", ask)
            except (OSError, EOFError):
                self.outcomes["failed requests"] += 1
                silent_since = silent_since or time.monotonic()
                if not in_line or time.monotonic() > silent_since + RESTART:
                    self.outcomes["ran without a slot"] += 1
                    return None
                await asyncio.sleep(0.5)
                continue
            if not in_line:
                self.first_asks.append(time.monotonic() - began)
            in_line, silent_since = True, None
            if status == 200:
                self.outcomes["granted"] += 1
                return self.holders.put_nowait(ask["allocation"])

    async def arrive(self, number, rate):
        began = time.monotonic()
        for place in range(number):
            await asyncio.sleep(began + place / rate - time.monotonic())
            self.tasks.append(asyncio.create_task(self.client(len(self.tasks))))

    async def release_steadily(self):
        while True:
            await asyncio.sleep(0.5)
            await self.post({}, "release/", {"allocation": await self.holders.get()})


async def view(product, port, page, heard):
    headers = {"Cookie": f"whywait_session={product.cookie}"}
    options = {"origin": product.url, "additional_headers": headers, "open_timeout": 60, "ping_interval": None}
    async with connect(f"ws://127.0.0.1:{port}/ws/", **options) as socket:
        await socket.send(page)
        while True:
            message = json.loads(zlib.decompress(await socket.recv()))
            heard["updates" if message["fragments"] else "notices of lag" if "behind" in message else "errors"] += 1


def largest_push(round):
    """Takes turns among 10,000 waiting works, 2,500 whole builds, one work's 2,500 copies and 10,000 nodes."""
    now = time.time()

    def build(n, name):
        about = {"job": f"job-{n % 311}" if name != "one" else "job", "name": f"{round}-{name}", "node": f"n{n % 97}"}
        about |= {"allocation": f"{round}-{n}", "outcome": "succeeded" if n % 20 else "failed"}
        kinds = ("work.waiting", "allocation.placed", "allocation.started", "allocation.ended")
        return [{"type": kind, "time": now - 100 + n / 100 + k / 1000, **about} for k, kind in enumerate(kinds)]

    if round % 4 == 0:
        waiting = {"type": "work.waiting", "time": now}
        events = [
            waiting | {"job": f"job-{n % 311}", "name": f"{round}-{n}", "pool": f"pool-{n % 9}"} for n in range(10_000)
        ]
    elif round % 4 == 3:
        events = [{"type": "node.seen", "time": now, "node": f"m{n}", "pool": f"pool-{n % 9}"} for n in range(10_000)]
    else:
        events = [event for n in range(2500) for event in build(n, n if round % 4 == 1 else "one")]
    return json.dumps(events)


def push_until(stop, client, pushed):
    for round in count():
        with suppress(httpx.TransportError):
            pushed[client.post("events/", content=largest_push(round), timeout=600).status_code] += 1
        if stop.is_set():
            return


def delete_and_sweep(product, doomed):
    product.python(
        "from dashboard.ledger.models import AllocationRecord\n"
        "AllocationRecord.objects.filter(source__name='old').update(ended_at=1e9)"
    )
    product.spawn("sweep")
    with httpx.Client(base_url=product.url, cookies={"whywait_session": product.cookie}, timeout=120) as admin:
        admin.get(path := f"/admin/ledger/source/{doomed}/delete/")
        assert admin.post(path, data={"post": "yes", "csrfmiddlewaretoken": admin.cookies["whywait_csrf"]}).is_redirect


async def measure(product, ports, waiters, viewers, doomed):
    clients, chance = Clients(ports, product.token("gate", source="ci")), random.Random(2)
    pusher, pushed, heard, stop = (
        product.client(product.token("ingest", source="flood")),
        Counter(),
        Counter(),
        threading.Event(),
    )
    await clients.arrive(waiters + CAP, FILL_RATE)
    await asyncio.sleep(2)
    report(
        f"first ask while the line fills at {FILL_RATE} a second, p99", percentile(clients.first_asks, 0.99), None, " s"
    )
    works, nodes = await asyncio.gather(
        *(asyncio.to_thread(product.api.get, f"{r}/?source=ci") for r in ("work", "nodes"))
    )
    ids = {
        "work": [row["id"] for row in works.json()["results"]],
        "node": [row["id"] for row in nodes.json()["results"]],
    }
    pages = [
        PAGES[n % len(PAGES)].format(n=n, **{k: v[n % len(v)] for k, v in ids.items()}) + f"#{n}"
        for n in range(viewers)
    ]
    tasks = [asyncio.create_task(view(product, chance.choice(ports), page, heard)) for page in pages]
    tasks.append(asyncio.create_task(clients.release_steadily()))
    threading.Thread(target=push_until, args=(stop, pusher, pushed), daemon=True).start()
    await asyncio.to_thread(delete_and_sweep, product, doomed)
    clients.first_asks.clear()
    await clients.arrive(DURATION * ARRIVAL_RATE, ARRIVAL_RATE)
    await asyncio.sleep(TIMEOUT)
    stop.set()
    asks = clients.first_asks
    detail = f"median {percentile(asks, 0.5):.2f} s, slowest {max(asks):.2f} s, of {len(asks)}"
    report("first ask under all the loads, p99", percentile(asks, 0.99), 1, " s", detail)
    report(
        "clients that ran without a slot", clients.outcomes["ran without a slot"], 0, "", str(dict(clients.outcomes))
    )
    lapsed = await asyncio.to_thread(product.rows, "gate/tickets", ending="lapsed")
    report("places that lapsed", len(lapsed), 0, "")
    report("viewers or releases that failed", sum(task.done() for task in tasks), 0, "", str(dict(heard)))
    memory = psutil.Process(product.server.pid).memory_info().rss / 2**20
    sources = [row["name"] for row in product.rows("sources")]
    print(f"pushes by status: {dict(pushed)}; {memory:.0f} MB; sources at the end: {sources}")


def main(waiters=5000, viewers=200, builds=100_000):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with scratch_product() as product, ExitStack() as stack:
        code = f"from dashboard.site.startup import prepare; prepare(); import {__spec__.name} as b; b.fill({builds})"
        subprocess.run([sys.executable, "-c", code], env=product.env, check=True)
        doomed = product.python(
            "from dashboard.ledger.models import Source; print(Source.objects.get(name='doomed').pk)"
        )
        ports = [product.port]
        if product.postgres:
            product.env["REDIS_URL"] = stack.enter_context(Redis(product.folder)).url
            product.spawn("worker")
            product.spawn("beat")
            ports.append(free_port())
        for port in reversed(ports):
            product.start(role="web" if product.postgres else "up", port=port)
        assert product.cookie
        product.token("gate", source="ci")
        product.api.post(
            "limits/", json={"source": "ci", "kind": "active", "per": "source", "max": CAP}
        ).raise_for_status()
        uvloop.run(measure(product, ports, waiters, viewers, doomed))
        print(
            *(
                line
                for line in product.log.read_text().splitlines()[:40]
                if " INFO " not in line and "http" not in line
            ),
            sep="\n",
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
