"""Deletes a source a batch at a time, so that its history never keeps other writers out for long."""

import time
from contextlib import suppress
from graphlib import TopologicalSorter
from typing import Any

from django.db.models import CASCADE, ForeignObjectRel, Model, QuerySet

from dashboard.common import live
from dashboard.ledger.bulk import SHORT_BATCH
from dashboard.ledger.models import Source
from dashboard.ledger.transactions import bulk_batch, write_transaction


def delete_source(source_id: int) -> None:
    """Ends all writing to the source and frees its name. `continue_deletions` deletes what one batch does not."""
    with write_transaction():
        source = Source.objects.select_for_update().filter(pk=source_id, deleting=False).first()
        if source:
            name = f"{source.name[:32]}.deleted-{source.pk}"
            Source.objects.filter(pk=source_id).update(deleting=True, enabled=False, name=name)
            delete_batch(source)
            live.publish("sources")


def continue_deletions(seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for source_id in Source.objects.filter(deleting=True).values_list("id", flat=True):
        with suppress(Source.DoesNotExist):
            while time.monotonic() < deadline:
                with bulk_batch(), write_transaction():
                    delete_batch(Source.objects.select_for_update().get(pk=source_id))


def delete_batch(source: Source) -> None:
    live.publish("ledger")
    allowance = SHORT_BATCH
    for rows in rows_of(source):
        if ids := list(rows.order_by().values_list("pk", flat=True)[:allowance]):
            rows.model._base_manager.filter(pk__in=ids).only("pk").delete()
            allowance -= len(ids)
        if not allowance:
            return
    source.delete()
    live.publish("sources")


def rows_of(source: Source) -> list[QuerySet[Any]]:
    """Lists the source's rows in every app. Rows that refer to others come first, so that little cascades."""
    owned = {rel.related_model: rel.field.name for rel in relations_to(Source) if rel.on_delete is CASCADE}
    order = TopologicalSorter({model: [rel.related_model for rel in relations_to(model)] for model in owned})
    return [model._base_manager.filter(**{owned[model]: source}) for model in order.static_order() if model in owned]


def relations_to(model: type[Model]) -> list[Any]:
    return [field for field in model._meta.get_fields(include_hidden=True) if isinstance(field, ForeignObjectRel)]
