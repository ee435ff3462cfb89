"""From a commit to its arrival at each viewer, while events keep coming."""

import asyncio
import random
import re
import time
import zlib

import httpx
import uvloop
from websockets.asyncio.client import connect

from tests.benchmarks.measuring import percentile, report, scratch_product
from tests.support.events import lines, waiting

PROBES = 100
NEWS = re.compile(rb"news-(\d+)")


async def watch(product, arrivals, ready):
    headers = {"Cookie": f"whywait_session={product.cookie}"}
    url = f"ws://127.0.0.1:{product.port}/ws/"
    async with connect(url, origin=product.url, additional_headers=headers, open_timeout=60) as socket:
        await socket.send("/")
        await socket.recv()
        ready.release()
        while True:
            if found := NEWS.search(zlib.decompress(await socket.recv())):
                arrivals.append((int(found[1]), time.perf_counter()))


async def load(client):
    """200 events a second."""
    for number in range(100_000):
        await client.post("events/", content=lines(*(waiting(100, f"{number}.{n}") for n in range(20))))
        await asyncio.sleep(0.1)


async def delays(product, token, viewers, first):
    arrivals, ready, committed = [[] for _ in range(viewers)], asyncio.Semaphore(0), {}
    headers = {"Authorization": f"Bearer {token}"}
    async with httpx.AsyncClient(base_url=f"{product.url}/api/v1/", headers=headers, timeout=60) as client:
        tasks = [asyncio.create_task(watch(product, seen, ready)) for seen in arrivals]
        for _ in tasks:
            await ready.acquire()
        tasks.append(asyncio.create_task(load(client)))
        for number in range(first, first + PROBES):
            await asyncio.sleep(random.uniform(0.05, 0.35))
            await client.post("events/", content=lines(waiting(number / 1000, "probe", detail=f"news-{number}")))
            committed[number] = time.perf_counter()
        await asyncio.sleep(3)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return [next(at for shown, at in seen if shown >= n) - done for seen in arrivals for n, done in committed.items()]


def main():
    with scratch_product() as product:
        token = product.token("ingest", source="ci")
        product.start()
        assert product.cookie
        one, many = (percentile(uvloop.run(delays(product, token, n, n * PROBES)), 0.95) for n in (1, 500))
        detail = f"{many * 1000:.0f} ms against {one * 1000:.0f} ms"
        report("commit to screen, p95 with 500 viewers / with one", many / one, 2, detail=detail)


if __name__ == "__main__":
    main()
