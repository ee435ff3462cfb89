"""One window's page with 29 days of history against 2.9 days: `python -m tests.benchmarks.history [ALLOCATIONS]`.

Work arrives at the same rate in both, and the window lies in the middle. Each size has the database to itself, because
the history is added to the same source. Jobs grow with the history.
"""

import os
import sys
import time
from statistics import median

import django

from tests.benchmarks.variety import Variety, work

LENGTH, WINDOW = 29 * 86400, 2 * 3600
NODES, ALLOCATIONS_PER_JOB = 200, 50


def fill(source, numbers, times, jobs):
    from dashboard.ingest import ingest
    from dashboard.ledger import bulk
    from dashboard.ledger.models import AllocationRecord, NodeRecord, WaitRecord, WorkRecord
    from dashboard.ledger.sources import locked
    from tests.support.facts import queue

    dice = Variety()
    ingest(source.pk, [queue(0, 0, work=work(n)) for n in range(jobs)])
    nodes, works = list(NodeRecord.objects.filter(source=source)), list(WorkRecord.objects.filter(source=source))
    for batch in bulk.batches(numbers, 5000):
        allocations, waits = [], []
        for n in batch:
            job, where, placed = dice.skewed(works), dice.choice(nodes), times(n)
            wanted, started = placed - dice.lognormvariate(2, 1.5), placed + dice.lognormvariate(2, 1)
            owner = {"source_id": source.pk, "work_id": job.pk}
            run = {"wanted_at": wanted, "placed_at": placed, "started_at": started, "reason_since": started}
            run["ended_at"] = started + dice.lognormvariate(5.5, 1.5)
            run["claim_json"] = bulk.encoded({"room": {"cpu": dice.randrange(4000), "memory": dice.randrange(8000)}})
            allocations.append(AllocationRecord(key=str(n), node_id=where.pk, **owner, **run))
            span = {"since": wanted, "waiting_since": wanted, "counted_at": placed, "ended_at": placed}
            kind = {"pool": where.pool, "reason": dice.reason(), "derived": False, "rank": 2}
            waits.append(WaitRecord(count=1, lost=placed - wanted, **kind, **owner, **span))
        with locked(source.pk):
            bulk.insert(AllocationRecord, allocations)
            bulk.insert(WaitRecord, waits)


def main():
    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
    django.setup()
    from django.contrib.auth.models import User
    from django.db import connection
    from django.test import RequestFactory
    from django.urls import resolve

    from dashboard.ingest import ingest
    from dashboard.ledger.models import Source
    from tests.support.delays import measure

    size = int(sys.argv[1]) if len(sys.argv) > 1 else 300_000
    first, dice, timings = time.time() - LENGTH - 3600, Variety(), []
    middle = range(size * 9 // 20, size * 11 // 20)
    rest = [n for n in range(size) if n not in middle]
    since = first + LENGTH / 2
    request = RequestFactory().get("/delays/", {"since": since, "until": since + WINDOW, "at": since + 60})
    database = connection.creation.create_test_db(verbosity=0)
    try:
        request.user, source = User.objects.create_user("reader"), Source.objects.create(name="ci", kind="pushed")
        ingest(source.pk, [dice.node(n, first) for n in range(NODES)])
        for numbers, stored in ((middle, len(middle)), (rest, size)):
            fill(source, numbers, lambda n: first + LENGTH * n / size, stored // ALLOCATIONS_PER_JOB + 1)
            measure()
            if connection.vendor == "postgresql":
                connection.cursor().execute("ANALYZE")
            seconds = []
            for _ in range(15):
                began = time.process_time()
                assert "the queue peaked" in resolve("/delays/").func(request).text
                seconds.append(time.process_time() - began)
            timings.append(median(seconds))
            print(
                f"{stored:>9,} allocations and as many waits: a two-hour window's page in {timings[-1] * 1000:.0f} ms"
            )
    finally:
        connection.creation.destroy_test_db(database, verbosity=0)
    print(f"ratio on {connection.vendor}: {timings[1] / timings[0]:.2f} (at most 2)")


if __name__ == "__main__":
    main()
