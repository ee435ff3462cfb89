"""A CPU-bound start on a contended core, with and without a boost, on real Nomad. It needs root."""

import argparse
import os
import statistics
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from tests.support.boosting import asking, require_cgroups, set_maximum, start_agent
from tests.support.nomad import Lab, job, task
from tests.support.product import Product
from tests.support.programs import eventually

# Every task keeps to one core, so that they contend however many the machine has.
PIN = "import os, sys, time; os.sched_setaffinity(0, [int(sys.argv[1])])\n"
SPIN = PIN + "while True: pass"
START = PIN + (
    "began, used = time.monotonic(), time.process_time()\n"
    "while time.process_time() - used < float(sys.argv[2]): pass\n"
    "open(sys.argv[3], 'w').write(str(time.monotonic() - began))"
)


def python_task(code, *arguments, **more):
    core = max(os.sched_getaffinity(0))
    return task(Config={"command": sys.executable, "args": ["-c", code, *map(str, [core, *arguments])]}, **more)


def start_time(cluster, name, work, meta=None):
    result = cluster.folder / name
    cluster.run(job(name, python_task(START, work, result, cpu=200, Meta=meta)))
    eventually(lambda: cluster.allocations(name, "complete"), 120 + 20 * work, every=0.5)
    return float(result.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=float, default=2, help="seconds of CPU that a start takes")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    require_cgroups()
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Lab(Path(folder) / "nomad")) as cluster,
        closing(Product(Path(folder))) as product,
    ):
        token = product.token("gate", source="nomad")
        set_maximum(product, 10, 600)
        product.start()
        start_agent(product, cluster, token)

        def median(name, meta=None):
            return statistics.median(
                start_time(cluster, f"{name}-{n}", options.work, meta) for n in range(options.runs)
            )

        alone = median("alone")
        cluster.run(job("load", python_task(SPIN, cpu=500), count=2))
        eventually(lambda: len(cluster.allocations("load", "running")) == 2)
        plain, boosted = median("plain"), median("boosted", asking(10, "10m"))
    print(f"A start of {options.work:g} s of CPU at cpu=200, median of {options.runs}:")
    print(f"  alone                          {alone:6.2f} s")
    print(f"  beside two spinners at cpu=500 {plain:6.2f} s")
    print(f"  the same, boosted 10 times     {boosted:6.2f} s, {plain / boosted:.1f} times as fast")


if __name__ == "__main__":
    main()
