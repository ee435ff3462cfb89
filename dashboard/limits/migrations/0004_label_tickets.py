from typing import Any

from django.db import migrations
from django.db.models import OuterRef, Subquery, TextField, Value
from django.db.models.functions import Coalesce, NullIf


def copy_from_work(apps: Any, schema_editor: Any) -> None:
    work = apps.get_model("ledger", "WorkRecord").objects.filter(pk=OuterRef("work"))
    family = Coalesce(NullIf("parent", Value("")), "job", output_field=TextField())
    apps.get_model("limits", "Ticket").objects.update(
        namespace=Subquery(work.values("namespace")),
        job=Subquery(work.values(family=family)),
        priority=Coalesce(Subquery(work.values("priority")), 0),
    )


class Migration(migrations.Migration):
    dependencies = [("ledger", "0006_count_groups"), ("limits", "0003_namespaces_jobs_and_orders")]

    operations = [migrations.RunPython(copy_from_work, migrations.RunPython.noop)]
