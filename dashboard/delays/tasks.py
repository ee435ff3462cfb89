import time
from contextlib import suppress

from celery import shared_task
from django.db.models import Exists, OuterRef, QuerySet

from dashboard.common import live
from dashboard.common.overlap import skip_if_running
from dashboard.delays import losses, rankings, samples
from dashboard.delays.models import Loss, Sample
from dashboard.ledger.models import AllocationRecord, Source, WaitRecord
from dashboard.ledger.sources import locked
from dashboard.ledger.transactions import bulk_batch

LONGEST_RUN = 5  # After this many seconds, the rest of a backlog is left to the next run.


def unmeasured_sources() -> QuerySet[Source]:
    """Selects the sources that have rows which are not measured yet, or measurements of deleted rows."""
    its = {"source": OuterRef("pk")}
    return Source.objects.filter(
        Exists(AllocationRecord.objects.filter(sampled=False, **its))
        | Exists(WaitRecord.objects.filter(sampled=False, **its))
        | Exists(Sample.objects.filter(allocation=None, **its))
        | Exists(Loss.objects.filter(wait=None, **its)),
        deleting=False,
    )


def measure_batch() -> bool:
    """Measures one batch of each source, so that an import delays no other. Says whether there was any work."""
    ids = list(unmeasured_sources().values_list("pk", flat=True))
    for pk in ids:
        for catch_up in (samples.catch_up, losses.catch_up):
            with suppress(Source.DoesNotExist), bulk_batch(), locked(pk) as source:
                catch_up(source)
    return bool(ids)


@shared_task
@skip_if_running
def measure_delays() -> None:
    deadline = time.monotonic() + LONGEST_RUN
    while time.monotonic() < deadline and measure_batch():
        live.publish("delays")


@shared_task
def rank_jobs() -> None:
    for source in Source.objects.filter(deleting=False):
        with suppress(Source.DoesNotExist):
            if rankings.refresh(source):
                live.publish("delays")
