from typing import Any

from django.db import migrations
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.models import Count, Q


def count_grants(apps: Any, editor: BaseDatabaseSchemaEditor) -> None:
    """Fills the nodes' new counts from the grants that are open."""
    nodes = apps.get_model("ledger", "Node").objects.using(editor.connection.alias)
    tickets = apps.get_model("limits", "Ticket").objects.using(editor.connection.alias)
    counts = (
        tickets.filter(stage__in=["starting", "active"])
        .values_list("node")
        .annotate(
            granted=Count("id"),
            starting=Count("id", filter=Q(stage="starting")),
            unplaced=Count("id", filter=Q(placed=False)),
        )
    )
    for node, granted, starting, unplaced in counts:
        nodes.filter(pk=node).update(granted=granted, granted_starting=starting, granted_unplaced=unplaced)


class Migration(migrations.Migration):
    dependencies = [("limits", "0001_initial"), ("ledger", "0002_gate_counts_and_deletion")]
    operations = [migrations.RunPython(count_grants, migrations.RunPython.noop)]
