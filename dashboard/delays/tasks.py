import threading
import time
from contextlib import suppress

from celery import shared_task
from django.db import connection
from django.db.models import Exists, OuterRef, QuerySet

from dashboard import live
from dashboard.delays import losses, rankings, samples
from dashboard.delays.models import Loss, Sample
from dashboard.ledger.models import Allocation, Source, Wait
from dashboard.ledger.sources import locked

TURN = 5  # Seconds after which a long backlog is left to the next run.
running = threading.Lock()


def behind() -> QuerySet[Source]:
    """The sources that have something unmeasured."""
    its = {"source": OuterRef("pk")}
    return Source.objects.filter(
        Exists(Allocation.objects.filter(sampled=False, **its))
        | Exists(Wait.objects.filter(sampled=False, **its))
        | Exists(Sample.objects.filter(allocation=None, **its))
        | Exists(Loss.objects.filter(wait=None, **its))
    )


def measure_batch() -> bool:
    """One batch for each source in turn, so that an import keeps no other waiting. Says whether there was any."""
    ids = list(behind().values_list("pk", flat=True))
    for pk in ids:
        for catch_up in (samples.catch_up, losses.catch_up):
            with suppress(Source.DoesNotExist), locked(pk) as source:
                catch_up(source)
    return bool(ids)


@shared_task
def measure_delays() -> None:
    # Runs that overlap are harmless, but would only queue for the same locks on threads that others need.
    if not running.acquire(blocking=False):
        return
    try:
        deadline = time.monotonic() + TURN
        while (began := time.monotonic()) < deadline and measure_batch():
            live.wake("delays")
            if connection.vendor == "sqlite":  # Its waiting writers poll: without a gap the gate might never get in.
                time.sleep((time.monotonic() - began) / 2)
    finally:
        running.release()


@shared_task
def rank_jobs() -> None:
    for source in Source.objects.all():
        with suppress(Source.DoesNotExist):
            if rankings.refresh(source):
                live.wake("delays")


SCHEDULE = {measure_delays: 3, rank_jobs: 15}
