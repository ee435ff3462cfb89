"""A 30-day chart over 1,000,000 samples against one over 100,000: `python -m tests.benchmarks.delays [SAMPLES]`.

Allocations and their waits are written straight to the ledger's tables, and measured by the real task. Nodes and jobs
grow with the samples.
"""

import os
import sys
import time
from statistics import median

import django

from tests.benchmarks.variety import Variety, work

DAYS = 30
SAMPLES_PER_NODE, SAMPLES_PER_JOB = 200, 50


def fill(name, size):
    from dashboard.delays.tasks import measure_batch, rank_jobs
    from dashboard.ingest import ingest
    from dashboard.ledger import bulk
    from dashboard.ledger.models import AllocationRecord, NodeRecord, Source, WaitRecord, WorkRecord
    from dashboard.ledger.sources import locked
    from tests.support.facts import T, queue

    source, dice = Source.objects.create(name=name, kind="pushed"), Variety()
    ingest(source.pk, [dice.node(n, T) for n in range(size // SAMPLES_PER_NODE + 1)])
    ingest(source.pk, [queue(0, work=work(n)) for n in range(size // SAMPLES_PER_JOB + 1)])
    nodes, works = list(NodeRecord.objects.filter(source=source)), list(WorkRecord.objects.filter(source=source))
    length = (DAYS - 0.1) * 86400
    first = time.time() - length - 3600
    for numbers in bulk.batches(range(size), 5000):
        allocations, waits = [], []
        for n in numbers:
            job, placed = dice.skewed(works), first + length * n / size
            where = dice.choice(nodes)
            wanted, started = placed - dice.lognormvariate(2, 1.5), placed + dice.lognormvariate(2, 1)
            owner = {"source_id": source.pk, "work_id": job.pk, "ended_at": placed}
            times = {"wanted_at": wanted, "placed_at": placed, "started_at": started, "reason_since": started}
            allocations.append(AllocationRecord(key=str(n), node_id=where.pk, **owner | {"ended_at": started}, **times))
            span = {"since": wanted, "waiting_since": wanted, "counted_at": placed, "lost": placed - wanted}
            waits.append(
                WaitRecord(pool=where.pool, reason=dice.reason(), derived=False, rank=2, count=1, **owner, **span)
            )
        with locked(source.pk):
            bulk.insert(AllocationRecord, allocations)
            bulk.insert(WaitRecord, waits)
    began = time.perf_counter()
    while measure_batch():
        pass
    print(f"{size:>9,} samples: measured at {size / (time.perf_counter() - began):,.0f} a second, with as many waits")
    rank_jobs()


def main():
    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
    django.setup()
    from django.db import connection
    from django.http import QueryDict
    from django.urls import resolve

    from dashboard.common.viewer import READER

    delays = resolve("/delays/").func
    large = int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000
    sizes = {"small": large // 10, "large": large}
    database = connection.creation.create_test_db(verbosity=0)
    try:
        for name, size in sizes.items():
            fill(name, size)
        timings = {name: [] for name in sizes}
        for _ in range(15):
            for name, size in sizes.items():
                began = time.perf_counter()
                page = delays.fragments(QueryDict(f"range=30d&source={name}"), READER, {})["live"]
                timings[name].append(time.perf_counter() - began)
                assert f">{size:,}<" in page
    finally:
        connection.creation.destroy_test_db(database, verbosity=0)
    for name, size in sizes.items():
        print(f"{size:>9,} samples: the 30-day page, with all its charts, in {median(timings[name]) * 1000:.0f} ms")
    print(f"ratio on {connection.vendor}: {median(timings['large']) / median(timings['small']):.2f} (at most 2)")


if __name__ == "__main__":
    main()
