"""Regroups stored failures, makes their logs searchable, and corrects why the log of an unstarted task is missing."""

import json
from typing import Any

from django.db import migrations

from dashboard.ledger.bulk import batches
from dashboard.retention.likeness import likeness_of
from dashboard.retention.log_text import searchable_copy

COLLECTED = "Nomad had already collected the allocation, and its log with it."
NEVER_STARTED = "The task never started, so it wrote no log."


def regroup(apps: Any, editor: object) -> None:
    failures = apps.get_model("retention", "FailureRecord").objects
    for ids in batches(list(failures.values_list("pk", flat=True))):
        for failure in failures.filter(pk__in=ids).defer("events_json", "circumstances_json"):
            if (likeness := likeness_of(failure)) != failure.likeness:
                failures.filter(pk=failure.pk).update(likeness=likeness)


def copy_logs(apps: Any, editor: object) -> None:
    tails = apps.get_model("retention", "Tail").objects
    for ids in batches(list(tails.filter(size__gt=0).values_list("pk", flat=True))):
        for pk, text in tails.filter(pk__in=ids).values_list("pk", "text"):
            if (copy := searchable_copy(text)) is not None:
                tails.filter(pk=pk).update(searchable=copy)


def correct_reasons(apps: Any, editor: object) -> None:
    tails = apps.get_model("retention", "Tail").objects
    collected = tails.filter(missing=COLLECTED).exclude(failure__cause__startswith="Lost with its node")
    for pk, task, events in list(collected.values_list("pk", "task", "failure__events_json")):
        # `Received` is a task's first event, so with it none is missing.
        types = {event["type"] for event in json.loads(events) if event["task"] == task}
        if "Received" in types and not types & {"Started", "Terminated"}:
            tails.filter(pk=pk).update(missing=NEVER_STARTED)


class Migration(migrations.Migration):
    dependencies = [("retention", "0003_searchable_logs")]
    operations = [
        migrations.RunPython(step, migrations.RunPython.noop) for step in (regroup, copy_logs, correct_reasons)
    ]
