"""Keeps a sample of the estimates, and compares each with the start that follows."""

import random
from collections.abc import Sequence
from contextlib import suppress

import msgspec
from django.db.models import Case, Exists, F, FloatField, OuterRef, Q, QuerySet, Subquery, When

from dashboard.common import live
from dashboard.estimates.models import EstimateSample
from dashboard.estimates.queues import QueueKey, QueueScene
from dashboard.facts import Reason
from dashboard.forecast.methods import Bounds, Estimator
from dashboard.forecast.record import Method, Trial
from dashboard.ledger import bulk
from dashboard.ledger.models import AllocationRecord, Source, WaitRecord
from dashboard.ledger.sources import locked
from dashboard.ledger.transactions import bulk_batch
from dashboard.limits.models import Ticket

RECORD_LENGTH = 600  # A queue is judged by this many of its latest samples.
SAMPLE_EVERY = 5
SAMPLED_AT_ONCE = 10
AMPLE_PER_HOUR = 300  # A queue that has this many samples from the last hour adds only one at a time.
MOST_UNSCORED = 300  # With this many, it adds none, or they would push the scored ones out of its record.
BOUNDS = msgspec.json.Decoder(dict[Method, tuple[float, float]])


def latest_samples(key: QueueKey) -> list[EstimateSample]:
    return list(EstimateSample.objects.filter(**key._asdict()).order_by("-made_at")[:RECORD_LENGTH])


def trials_of(samples: Sequence[EstimateSample], now: float) -> list[Trial]:
    return [
        Trial(
            BOUNDS.decode(s.bounds_json),
            now - s.made_at if s.waited is None else s.waited,
            s.waited is not None,
            s.made_at,
        )
        for s in samples
    ]


def choose_samples(
    key: QueueKey, read: QueueScene, estimator: Estimator, best: Sequence[Bounds | None], kept: Sequence[EstimateSample]
) -> list[EstimateSample]:
    """Picks a few estimates at random. A wait is sampled again only when its age has doubled, so none dominates."""
    now, waiters = read.scene.now, read.scene.waiters
    if sum(sample.waited is None for sample in kept) >= MOST_UNSCORED:
        return []
    last = {sample.wait_id: sample.made_at for sample in reversed(kept)}
    due = [
        (row, wait_id, bounds)
        for row, (wait_id, bounds) in enumerate(zip(read.wait_ids, best, strict=True))
        if wait_id and bounds and now + waiters[row].stalled_at >= 2 * last.get(wait_id, 0)
    ]
    ample = sum(sample.made_at > now - 3600 for sample in kept) >= AMPLE_PER_HOUR
    chosen = random.sample(due, min(len(due), 1 if ample else SAMPLED_AT_ONCE))
    answers = estimator.answers([row for row, _, _ in chosen], read.methods) if chosen else []
    return [
        EstimateSample(
            **key._asdict(),
            wait_id=wait_id,
            ticket=waiters[row].id if read.of_tickets else None,
            stalled_at=waiters[row].stalled_at,
            made_at=now,
            p50=bounds.p50,
            p90=bounds.p90,
            bounds_json=bulk.encoded(answer),
        )
        for (row, wait_id, bounds), answer in zip(chosen, answers, strict=True)
    ]


def save_samples(samples: Sequence[EstimateSample]) -> None:
    """Stores those whose waits a late event has not removed meanwhile. The caller holds the source's lock."""
    present = set(WaitRecord.objects.filter(pk__in=[s.wait_id for s in samples]).values_list("id", flat=True))
    bulk.insert(EstimateSample, [sample for sample in samples if sample.wait_id in present])


def outcomes(samples: QuerySet[EstimateSample]) -> list[tuple[int, int, float, float | None]]:
    """Returns the id, source and time of each sample whose outcome is known, with its start or None if it had none."""
    moved = samples.filter(Q(wait__ended_at__isnull=False) | Q(wait__counted_at__gt=F("stalled_at")))
    placed = AllocationRecord.objects.filter(work=OuterRef("wait__work"), placed_at__gt=OuterRef("stalled_at"))
    ticket = Ticket.objects.filter(pk=OuterRef("ticket"))
    # A wait also ends when its work is cancelled or its reason changes, so the start is looked up where it is known.
    start = Case(
        When(ticket__isnull=False, then=Subquery(ticket.values("granted_at"))),
        When(reason=Reason.CAPACITY, then=Subquery(placed.order_by("placed_at").values("placed_at")[:1])),
        When(wait__work__ended_at__lte=F("wait__ended_at"), then=None),
        default=F("wait__ended_at"),
        output_field=FloatField(),
    )
    still_waits = Exists(WaitRecord.objects.filter(work=OuterRef("wait__work"), ended_at=None))
    known = moved.annotate(start=start).filter(Q(start__isnull=False) | ~still_waits)
    return list(known.values_list("id", "source", "made_at", "start")[: bulk.SHORT_BATCH])


def score_samples() -> None:
    unscored = EstimateSample.objects.filter(waited=None)
    if not unscored.exists():
        return
    known = outcomes(unscored)
    for source_id in {source_id for _, source_id, _, _ in known}:
        own = [(pk, (start or 0) - made_at) for pk, of, made_at, start in known if of == source_id]
        with suppress(Source.DoesNotExist), bulk_batch(awaited=True), locked(source_id):
            bulk.update(EstimateSample, ["waited"], [(waited, pk) for pk, waited in own if waited >= 0])
            # If the news of a start came late, the estimate was made after it, and predicted nothing.
            EstimateSample.objects.filter(pk__in=[pk for pk, waited in own if waited < 0]).delete()
            live.publish("delays")
