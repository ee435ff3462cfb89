"""Sums the stored queue depth by namespace, and drops the rankings, which now keep each namespace's worst jobs."""

from itertools import islice
from typing import Any

from django.db import migrations
from django.db.models import Sum

from dashboard.delays.losses import ALL_JOBS, digest_of


def sum_by_namespace(apps: Any, _: Any) -> None:
    depth = apps.get_model("delays", "Depth")
    of_jobs = depth.objects.filter(by_job=True).values("source_id", "span", "start", "pool", "reason", "namespace")
    sums = of_jobs.annotate(changes=Sum("change"), moments=Sum("moment")).iterator()

    def row_of(changes: float, moments: float, **key: Any) -> Any:
        digest = digest_of((key["pool"], key["reason"], key["namespace"], ALL_JOBS), by_job=False)
        return depth(by_job=False, job=ALL_JOBS, digest=digest, change=changes, moment=moments, **key)

    while batch := [row_of(**each) for each in islice(sums, 2000)]:
        depth.objects.bulk_create(batch)
    apps.get_model("delays", "Ranking").objects.all().delete()


class Migration(migrations.Migration):
    dependencies = [("delays", "0004_one_table_of_totals")]
    operations = [migrations.RunPython(sum_by_namespace)]
