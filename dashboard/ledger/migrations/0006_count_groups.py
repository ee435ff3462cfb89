"""Gives stored waits their namespace and family, and tallies those that are open."""

from typing import Any

from django.db import migrations
from django.db.models import Count, F, OuterRef, Subquery, Sum, Value

from dashboard.ledger.group_tallies import WaitGroup, family_of, hashed


def count_groups(apps: Any, editor: object) -> None:
    waits, works, tallies = (apps.get_model("ledger", name) for name in ("WaitRecord", "WorkRecord", "GroupTally"))
    waits.objects.update(namespace=Subquery(works.objects.filter(pk=OuterRef("work")).values("namespace")))
    open_waits = waits.objects.filter(ended_at=None)
    singles = open_waits.filter(work__parent="").annotate(parent=Value(""), name=Value(""))
    dispatches = open_waits.exclude(work__parent="").annotate(parent=F("work__parent"), name=F("work__name"))
    for rows in (singles, dispatches):
        sums = rows.values("source_id", *WaitGroup._fields).annotate(
            works=Count("work", distinct=True), copies=Sum("count")
        )
        for row in list(sums):
            group = [row[field] for field in WaitGroup._fields]
            tallies.objects.create(key=hashed(*group), family=family_of(row["source_id"], *group[:3]), **row)
    for source, namespace, parent, name in list(
        dispatches.values_list("source", "namespace", "parent", "name").distinct()
    ):
        members = works.objects.filter(parent=parent, parent__gt="", name=name, namespace=namespace, source=source)
        open_waits.filter(work__in=members).update(family=family_of(source, namespace, parent, name))


class Migration(migrations.Migration):
    dependencies = [("ledger", "0005_groups_and_aliases")]
    operations = [migrations.RunPython(count_groups, migrations.RunPython.noop)]
