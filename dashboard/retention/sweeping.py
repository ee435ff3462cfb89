"""Deletes the rows of every app that are past their retention. `dashboard.site.expiry` says which apps there are.

- Nothing open or pinned is deleted: each batch is chosen again in the transaction that deletes it, under the lock of
  its source, which ingest and pinning take too.
- Batches are small and stand alone, so a sweep may be interrupted, or run beside another.
- A failure is given its own copy of what it reads from the ledger before the ledger is swept.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from django.db.models import BigIntegerField, QuerySet, Value

from dashboard.common import live
from dashboard.ledger import sources
from dashboard.ledger.bulk import BATCH, SHORT_BATCH, batches
from dashboard.ledger.expiry import KEEP_HISTORY
from dashboard.ledger.models import Source
from dashboard.ledger.transactions import bulk_batch, write_transaction
from dashboard.retention import failure_context, log_tails
from dashboard.retention.models import DAY, FailureRecord, Sweep, Tail
from dashboard.retention.rules import RetentionPolicy
from dashboard.wording import clipped

Rows = QuerySet[Any]
# Given the time, an app's `expiry.expired` yields the rows to delete, with a label for each kind.
Expiry = Callable[[float], Iterable[tuple[str, Rows]]]
CHOSEN_AT_ONCE = 40 * BATCH
COPIED_AT_ONCE = 20
SWEEPS_KEPT = 100


class Expiries(NamedTuple):
    of_apps: Sequence[Expiry]
    of_ledger: Sequence[Expiry]  # These delete the ledger's rows. They run last, since other apps' rows refer to those.


def sweep(expiries: Expiries) -> dict[str, int]:
    """Returns how many rows of each kind it deleted."""
    now = time.time()
    deleted: Counter[str] = Counter()
    errors: list[Exception] = []

    def attempt(step: Callable[[float, Counter[str]], None]) -> bool:
        """Runs one step and saves its error for later, so that one failing table does not let all others grow."""
        try:
            step(now, deleted)
        except Exception as error:
            errors.append(error)
            return False
        return True

    attempt(sweep_failures)
    attempt(sweep_tails)
    copied = attempt(copy_failure_context)
    for expired in [*expiries.of_apps, *(expiries.of_ledger if copied else ())]:
        attempt(partial(sweep_app, expired))
    record_sweep(now, +deleted, errors)
    if errors:
        raise errors[0]
    return dict(+deleted)


def count_expired(expiries: Expiries) -> dict[str, int]:
    """Returns how many rows of each kind a sweep would delete now."""
    now = time.time()
    failures = [expired_failures(source, now) for source in Source.objects.all()]
    counts = Counter(
        {"failures": sum(rows.count() for rows in failures), "log tails": len(log_tails.surplus(failures))}
    )
    for expired in [*expiries.of_apps, *expiries.of_ledger]:
        for label, rows in expired(now):
            counts[label] += rows.count()
    return dict(+counts)


def expired_failures(source: Source, now: float) -> Rows:
    return RetentionPolicy(source).expired(now)


def sweep_failures(now: float, deleted: Counter[str]) -> None:
    for source in Source.objects.all():
        # The rules are read again for each batch, so taking back a mistaken one saves what is left.
        for count in purge(partial(expired_failures, source, now)):
            deleted["failures"] += count
            live.publish("failures")


def sweep_tails(now: float, deleted: Counter[str]) -> None:
    for ids in batches(log_tails.surplus()):
        chosen = Tail.objects.filter(pk__in=ids, failure__pinned=False)
        for source_id in set(chosen.values_list("failure__source", flat=True)):
            with suppress(Source.DoesNotExist), bulk_batch(), sources.locked(source_id):
                deleted["log tails"] += log_tails.discard(
                    chosen.filter(failure__source=source_id), log_tails.OVER_ALLOWANCE
                )
                live.publish("failures")


def copy_failure_context(now: float, deleted: Counter[str]) -> None:
    for source in Source.objects.all():
        # The copy is made a day early, since a wait that led up to an allocation may end just before it was wanted.
        soon = FailureRecord.objects.filter(source=source, began_at__lt=source.now - KEEP_HISTORY + DAY)
        for ids in batches(list(soon.values_list("id", flat=True)), COPIED_AT_ONCE):
            with suppress(Source.DoesNotExist), bulk_batch(), sources.locked(source.pk):
                for failure in soon.filter(pk__in=ids):
                    failure_context.copy(failure)


def sweep_app(expired: Expiry, now: float, deleted: Counter[str]) -> None:
    for label, rows in expired(now):
        for count in purge(rows.all):
            deleted[label] += count


def purge(choose: Callable[[], Rows]) -> Iterator[int]:
    """Deletes the chosen rows, and yields how many went with each batch."""
    while chosen := source_and_id_pairs(choose()):
        total = 0
        for source_id, group in groupby(sorted(chosen, key=lambda pair: pair[0] or 0), itemgetter(0)):
            for ids in batches([pk for _, pk in group], SHORT_BATCH):
                count = 0
                with suppress(Source.DoesNotExist), bulk_batch(), lock_for(source_id):
                    rows = choose().filter(pk__in=ids).select_related(None).only("pk")
                    count = rows.delete()[1].get(rows.model._meta.label, 0)
                total += count
                yield count
        if len(chosen) < CHOSEN_AT_ONCE or not total:
            return


def source_and_id_pairs(rows: Rows) -> list[tuple[int | None, Any]]:
    owner = next((field.attname for field in rows.model._meta.fields if field.related_model is Source), None)
    return list(rows.order_by().values_list(owner or Value(None, BigIntegerField()), "pk")[:CHOSEN_AT_ONCE])


def lock_for(source_id: int | None) -> AbstractContextManager[object]:
    return write_transaction() if source_id is None else sources.locked(source_id)


def record_sweep(began: float, deleted: Counter[str], errors: list[Exception]) -> None:
    """Logs this sweep. Of the earlier ones, only the latest that deleted something or failed are kept."""
    trouble = clipped("; ".join(map(repr, errors)), 2000)
    with write_transaction():
        last = Sweep.objects.create(
            started_at=began, finished_at=time.time(), deleted=deleted, trouble=trouble, idle=not (deleted or errors)
        )
        Sweep.objects.filter(pk__lt=last.pk, idle=True).delete()
        Sweep.objects.exclude(pk__in=Sweep.objects.order_by("-pk").values("pk")[:SWEEPS_KEPT]).delete()
