"""Deletes what is past keeping, in every app.

- Nothing open or pinned is deleted: each batch is chosen again in the transaction that deletes it, under the lock of
  its source, which ingest and pinning take too.
- Batches are small and stand alone, so a sweep may be interrupted, or run beside another.
- A failure is given its own copy of what it reads from the ledger before the ledger is swept.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import groupby
from operator import itemgetter
from typing import Any

from django.apps import apps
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
LEDGER_SWEEPERS = ("dashboard.transitions", "dashboard.ledger")
CHOSEN_AT_ONCE = 40 * BATCH
COPIED_AT_ONCE = 20
SWEEPS_KEPT = 100


def sweep(*, dry_run: bool = False) -> dict[str, int]:
    """How many rows of each kind were, or would be, deleted."""
    now = time.time()
    if dry_run:
        return foresee(now)
    deleted: Counter[str] = Counter()
    errors: list[Exception] = []

    def attempt(step: Callable[[float, Counter[str]], None]) -> bool:
        """One table's trouble must not let all the others grow."""
        try:
            step(now, deleted)
        except Exception as error:
            errors.append(error)
            return False
        return True

    attempt(sweep_failures)
    attempt(sweep_tails)
    copied = attempt(copy_circumstances)
    for name in swept_apps():
        if copied or name not in LEDGER_SWEEPERS:
            attempt(partial(sweep_app, name))
    record(now, +deleted, errors)
    if errors:
        raise errors[0]
    return dict(+deleted)


def foresee(now: float) -> dict[str, int]:
    failures = [expired_failures(source, now) for source in Source.objects.all()]
    counts = Counter(
        {"failures": sum(rows.count() for rows in failures), "log tails": len(log_tails.surplus(failures))}
    )
    for name in swept_apps():
        for label, rows in import_module(f"{name}.expiry").expired(now):
            counts[label] += rows.count()
    return dict(+counts)


def swept_apps() -> list[str]:
    """The apps that delete the ledger's rows come last, since the others' rows refer to those."""
    names = [config.name for config in apps.get_app_configs() if config.name.startswith("dashboard.")]
    return [*(name for name in names if name not in LEDGER_SWEEPERS and find_spec(f"{name}.expiry")), *LEDGER_SWEEPERS]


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


def copy_circumstances(now: float, deleted: Counter[str]) -> None:
    for source in Source.objects.all():
        # A day early, since a wait that led up to an allocation may have ended a little before it was wanted.
        soon = FailureRecord.objects.filter(source=source, began_at__lt=source.now - KEEP_HISTORY + DAY)
        for ids in batches(list(soon.values_list("id", flat=True)), COPIED_AT_ONCE):
            with suppress(Source.DoesNotExist), bulk_batch(), sources.locked(source.pk):
                for failure in soon.filter(pk__in=ids):
                    failure_context.copy(failure)


def sweep_app(name: str, now: float, deleted: Counter[str]) -> None:
    for label, rows in import_module(f"{name}.expiry").expired(now):
        for count in purge(rows.all):
            deleted[label] += count


def purge(choose: Callable[[], Rows]) -> Iterator[int]:
    """Deletes the chosen rows, and yields how many went with each batch."""
    while chosen := with_sources(choose()):
        total = 0
        for source_id, group in groupby(sorted(chosen, key=lambda pair: pair[0] or 0), itemgetter(0)):
            for ids in batches([pk for _, pk in group], SHORT_BATCH):
                count = 0
                with suppress(Source.DoesNotExist), bulk_batch(), guard(source_id):
                    rows = choose().filter(pk__in=ids).select_related(None).only("pk")
                    count = rows.delete()[1].get(rows.model._meta.label, 0)
                total += count
                yield count
        if len(chosen) < CHOSEN_AT_ONCE or not total:
            return


def with_sources(rows: Rows) -> list[tuple[int | None, Any]]:
    owner = next((field.attname for field in rows.model._meta.fields if field.related_model is Source), None)
    return list(rows.order_by().values_list(owner or Value(None, BigIntegerField()), "pk")[:CHOSEN_AT_ONCE])


def guard(source_id: int | None) -> AbstractContextManager[object]:
    return write_transaction() if source_id is None else sources.locked(source_id)


def record(began: float, deleted: Counter[str], errors: list[Exception]) -> None:
    """Keeps the last sweep, and the latest that did anything."""
    trouble = clipped("; ".join(map(repr, errors)), 2000)
    with write_transaction():
        last = Sweep.objects.create(
            started_at=began, finished_at=time.time(), deleted=deleted, trouble=trouble, idle=not (deleted or errors)
        )
        Sweep.objects.filter(pk__lt=last.pk, idle=True).delete()
        Sweep.objects.exclude(pk__in=Sweep.objects.order_by("-pk").values("pk")[:SWEEPS_KEPT]).delete()
