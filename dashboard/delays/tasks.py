import threading
import time
from contextlib import suppress

from celery import shared_task
from django.db.models import Exists, OuterRef, QuerySet

from dashboard.common import live
from dashboard.delays import losses, rankings, samples
from dashboard.delays.models import Loss, Sample
from dashboard.ledger.models import AllocationRecord, Source, WaitRecord
from dashboard.ledger.sources import locked
from dashboard.ledger.transactions import bulk_batch

TURN = 5  # Seconds after which a long backlog is left to the next run.
running = threading.Lock()


def behind() -> QuerySet[Source]:
    """The sources that have something unmeasured."""
    its = {"source": OuterRef("pk")}
    return Source.objects.filter(
        Exists(AllocationRecord.objects.filter(sampled=False, **its))
        | Exists(WaitRecord.objects.filter(sampled=False, **its))
        | Exists(Sample.objects.filter(allocation=None, **its))
        | Exists(Loss.objects.filter(wait=None, **its)),
        deleting=False,
    )


def measure_batch() -> bool:
    """One batch for each source in turn, so that an import keeps no other waiting. Says whether there was any."""
    ids = list(behind().values_list("pk", flat=True))
    for pk in ids:
        for catch_up in (samples.catch_up, losses.catch_up):
            with suppress(Source.DoesNotExist), bulk_batch(), locked(pk) as source:
                catch_up(source)
    return bool(ids)


@shared_task
def measure_delays() -> None:
    # Runs that overlap are harmless, but would only queue for the same locks on threads that others need.
    if not running.acquire(blocking=False):
        return
    try:
        deadline = time.monotonic() + TURN
        while time.monotonic() < deadline and measure_batch():
            live.publish("delays")
    finally:
        running.release()


@shared_task
def rank_jobs() -> None:
    for source in Source.objects.filter(deleting=False):
        with suppress(Source.DoesNotExist):
            if rankings.refresh(source):
                live.publish("delays")


SCHEDULE = {measure_delays: 3, rank_jobs: 15}
