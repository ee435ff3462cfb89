"""Brings the failure counters up to date. They used to advance at each scrape, and now advance at each write."""

from typing import Any

from django.db import migrations
from django.db.models import Count, Max


def count_failures(apps: Any, schema_editor: Any) -> None:
    totals, failures = apps.get_model("delays", "FailureTotal"), apps.get_model("retention", "FailureRecord")
    for source in apps.get_model("ledger", "Source").objects.values_list("pk", flat=True):
        total = totals.objects.filter(source=source).first() or totals(source_id=source)
        new = failures.objects.filter(source=source, pk__gt=total.last_id).aggregate(count=Count("pk"), last=Max("pk"))
        if new["count"]:
            total.count, total.last_id = total.count + new["count"], new["last"]
            total.save()


class Migration(migrations.Migration):
    dependencies = [("delays", "0001_initial"), ("retention", "0002_rename_models")]
    operations = [migrations.RunPython(count_failures, migrations.RunPython.noop)]
