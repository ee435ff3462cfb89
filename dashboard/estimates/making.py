"""Makes one queue's forecast. It reads and computes with no lock, and then writes in one short transaction."""

import time
from collections.abc import Callable, Sequence

import msgspec
from msgspec import Struct

from dashboard.common import live
from dashboard.estimates import scoring
from dashboard.estimates.forecasts import Forecast, ForecastEntry
from dashboard.estimates.models import ForecastRecord
from dashboard.estimates.queues import FRONT, OpenQueue, QueueScene
from dashboard.estimates.scenes import capacity, gate, plain, serial
from dashboard.estimates.segments import segments_of
from dashboard.facts import Reason
from dashboard.forecast.methods import Bounds, Estimator, rehearse
from dashboard.forecast.record import FEWEST_TRIALS, Method, Trial
from dashboard.ledger import bulk
from dashboard.ledger.sources import locked
from dashboard.ledger.transactions import bulk_batch
from dashboard.wording import counted

READERS: dict[str, Callable[[OpenQueue, float], QueueScene]] = {
    Reason.CAPACITY: capacity.read,
    Reason.LIMIT: gate.read,
    Reason.MAX_IN_FLIGHT: serial.read,
}


class Rehearsal(Struct, omit_defaults=True):
    """A rehearsal holds trials at past moments. They guide the estimates, but are no part of the published record."""

    spells: int = 0  # The history had this many past waits, of which the latest ended at `until`.
    until: float = 0
    trials: list[Trial] = []


def rehearsal_for(queue: OpenQueue, read: QueueScene, stored: Rehearsal) -> Rehearsal:
    """Rehearses a pushed pool, whose scheduler is not known, and does so again when a third of its history is new."""
    spells = read.scene.spells
    new = max(len(spells) - stored.spells, sum(spell.until > stored.until for spell in spells))
    if queue.source.pushed and queue.key.reason == Reason.CAPACITY and new >= max(len(spells) / 3, FEWEST_TRIALS):
        return Rehearsal(len(spells), max(spell.until for spell in spells), rehearse(read.scene, read.methods))
    return stored


def trials_from(sampled: Sequence[Trial], rehearsal: Rehearsal) -> list[Trial]:
    return [*sampled, *rehearsal.trials][: scoring.RECORD_LENGTH]


def entry_of(bounds: Bounds | None, ahead: int | None, read: QueueScene, estimator: Estimator) -> ForecastEntry | None:
    if bounds is None:
        return None
    if bounds.method is Method.SURVIVAL:
        basis = f"Based on {counted(len(read.scene.spells), 'similar wait')} and how long this one has lasted"
    else:
        order = " in strict order" if bounds.method is Method.IN_ORDER else ""
        runs = counted(estimator.simulated[bounds.method].runs, "past run")
        runs += " (some jobs have too few of their own)" if estimator.simulations.borrows_run_times else ""
        basis = f"Based on simulating {read.simulated}{order} with the times of {runs}"
    basis += ", corrected by earlier errors." if bounds.corrected else "."
    return ForecastEntry(round(bounds.p50, 3), round(bounds.p90, 3), ahead, basis)


def renew(queue: OpenQueue, record: ForecastRecord, effort: int) -> float:
    """Makes the queue's forecast and stores it, with the record's other fields as the caller has set them.

    Returns the CPU seconds that it took. A rehearsal is left out, since only the arrival of much history causes one.
    """
    began, now = time.thread_time(), queue.source.now
    read = READERS.get(queue.key.reason, plain.read)(queue, now)
    kept = scoring.latest_samples(queue.key)
    stored = ForecastRecord.objects.filter(pk=record.pk).values_list("rehearsal_json", flat=True).first()
    rehearsal = msgspec.json.decode(stored or "{}", type=Rehearsal)
    if len(kept) < scoring.RECORD_LENGTH:
        paused = time.thread_time()
        rehearsal = rehearsal_for(queue, read, rehearsal)
        began += time.thread_time() - paused
    estimator = Estimator(read.scene, effort)
    best = estimator.best(trials_from(scoring.trials_of(kept, now), rehearsal), read.methods)
    hits = [sample.waited <= sample.p90 for sample in kept if sample.waited is not None]
    forecast = Forecast(now, scored=len(hits), within_p90=sum(hits) / len(hits) if hits else None)
    for waiter, wait_id, bounds, ahead in zip(read.scene.waiters, read.wait_ids, best, read.ahead, strict=True):
        entry = entry_of(bounds, ahead, read, estimator)
        if wait_id:
            forecast.waits[wait_id] = entry
        if read.of_tickets:
            forecast.tickets[waiter.id] = entry
    if len(best) >= FRONT:
        forecast.segments = segments_of(queue, read, estimator, forecast.waits.keys())
    samples = []
    if queue.source.frozen_at is None and now >= record.sampled_at + scoring.SAMPLE_EVERY:
        samples = scoring.choose_samples(queue.key, read, estimator, best, kept)
    fields = {
        "state": record.state,
        "changed_at": record.changed_at,
        "newest_wait": None if forecast.segments else record.newest_wait,
        "sampled_at": now if samples else record.sampled_at,
        "forecast_json": bulk.encoded(forecast),
        "rehearsal_json": bulk.encoded(rehearsal),
        "cost": time.thread_time() - began,
    }
    with bulk_batch(awaited=True), locked(queue.source.pk):
        ForecastRecord.objects.update_or_create(fields | {"stored_at": time.time()}, **queue.key._asdict())
        scoring.save_samples(samples)
        live.publish("estimates")
    return time.thread_time() - began
