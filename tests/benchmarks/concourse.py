"""What it costs to follow many running Concourse builds, against following a few.

python -m tests.benchmarks.concourse [BUILDS]

The builds are copies of recorded ones: half of them run and half wait for a worker, and none writes to its log.
"""

import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.concourse import Replay, crowd
from tests.support.product import Product
from tests.support.programs import eventually

FEW = 4
SECONDS = 60  # Long enough for every silent stream to be opened again once.


def measure(builds, seconds):
    with tempfile.TemporaryDirectory() as folder, Replay("capacity") as server:
        server.moment = 1
        crowd(server, builds)
        product = Product(Path(folder))
        try:
            product.start(CONCOURSE_URL=server.url, CONCOURSE_USERNAME="whywait", CONCOURSE_PASSWORD="whywait")
            eventually(lambda: product.state("concourse") == "live", 180, every=1)
            process = psutil.Process(product.server.pid)
            used, asked = sum(process.cpu_times()[:2]), len(server.requests)
            time.sleep(seconds)
            cpu, memory = (sum(process.cpu_times()[:2]) - used) / seconds, process.memory_info().rss / 2**20
            requests = (len(server.requests) - asked) / seconds
            print(f"{builds:>6,} builds: {cpu:.1%} of a core, {memory:.0f} MB, {requests:.1f} requests a second")
            return cpu, memory
        finally:
            product.close()


def main(builds=500, seconds=SECONDS):
    (few_cpu, few_memory), (cpu, memory) = measure(FEW, seconds), measure(builds, seconds)
    print(f"{builds / FEW:.0f}x the builds: {cpu / few_cpu:.1f}x the CPU, {memory / few_memory:.2f}x the memory")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
