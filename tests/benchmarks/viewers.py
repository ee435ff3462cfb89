"""From a commit to its arrival at each viewer, while events keep coming.

python -m tests.benchmarks.viewers [VIEWERS [PROBES]]
"""

import asyncio
import re
import sys
import time
import zlib

import httpx
import uvloop
from websockets.asyncio.client import connect

from tests.benchmarks.measuring import percentile, report, scratch_product
from tests.benchmarks.variety import POOLS, Variety, work
from tests.support.events import lines, waiting

NEWS = re.compile(rb"news-(\d+)")
# Each of these pages lists the probe first: it is the oldest wait, and needs a person.
PAGES = ["/", "/?source=ci", "/?q=probe", "/?pool=linux", "/?reason=too_large", "/?verdict=needs_action"]
PROBE = {"job": "probe", "pool": "linux", "reason": "too_large"}
variety = Variety()


async def watch(product, arrivals, ready):
    headers = {"Cookie": f"whywait_session={product.cookie}"}
    url = f"ws://127.0.0.1:{product.port}/ws/"
    async with connect(url, origin=product.url, additional_headers=headers, open_timeout=60) as socket:
        await socket.send(variety.skewed(PAGES))
        await socket.recv()
        ready.release()
        while True:
            if found := NEWS.search(zlib.decompress(await socket.recv())):
                arrivals.append((int(found[1]), time.perf_counter()))


def another_wait():
    why = {"reason": variety.reason(), "detail": variety.sentence(), "pool": variety.skewed(POOLS)}
    count = variety.skewed(range(1, 20))
    return waiting(variety.uniform(100, 3000), count=count, **work(variety.randrange(10**7))._asdict(), **why)


async def load(client):
    """Pushes 200 events a second."""
    while True:
        await client.post("events/", content=lines(*(another_wait() for _ in range(20))))
        await asyncio.sleep(0.1)


async def delays(product, token, viewers, probes):
    arrivals, ready, committed = [[] for _ in range(viewers)], asyncio.Semaphore(0), {}
    headers = {"Authorization": f"Bearer {token}"}
    async with httpx.AsyncClient(base_url=f"{product.url}/api/v1/", headers=headers, timeout=60) as client:
        tasks = [asyncio.create_task(watch(product, seen, ready)) for seen in arrivals]
        for _ in tasks:
            await ready.acquire()
        tasks.append(asyncio.create_task(load(client)))
        for number in probes:
            await asyncio.sleep(variety.uniform(0.05, 0.35))
            await client.post("events/", content=lines(waiting(number / 1000, detail=f"news-{number}", **PROBE)))
            committed[number] = time.perf_counter()
        await asyncio.sleep(3)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return [next(at for shown, at in seen if shown >= n) - done for seen in arrivals for n, done in committed.items()]


def main(viewers=500, probes=100):
    with scratch_product() as product:
        token = product.token("ingest", source="ci")
        product.start()
        assert product.cookie
        rounds = (1, range(probes)), (viewers, range(probes, 2 * probes))
        one, many = (percentile(uvloop.run(delays(product, token, *each)), 0.95) for each in rounds)
        detail = f"{many * 1000:.0f} ms against {one * 1000:.0f} ms"
        report(f"commit to screen, p95 with {viewers} viewers / with one", many / one, 2, detail=detail)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
