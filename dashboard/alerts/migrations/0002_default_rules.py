from django.apps.registry import Apps
from django.db import migrations

RULES = [
    {"name": "Needs a person", "kind": "wait_age", "threshold": 300, "hold_for": 60, "verdict": "needs_action"},
    {"name": "Long wait", "kind": "wait_age", "threshold": 1800, "hold_for": 60, "verdict": "clears"},
    {"name": "Unexplained wait", "kind": "wait_age", "threshold": 900, "hold_for": 60, "verdict": "unknown"},
    {"name": "Deep queue", "kind": "queue_depth", "threshold": 500, "hold_for": 300},
    {"name": "Crowded node", "kind": "node_starting", "threshold": 10, "hold_for": 60},
    {"name": "Limited node", "kind": "node_limited", "threshold": 900},
    {"name": "Many failures", "kind": "failures", "threshold": 10},
    {"name": "Stale source", "kind": "source_stale", "threshold": 120},
]


def add_rules(apps: Apps, schema_editor: object) -> None:
    for fields in RULES:
        apps.get_model("alerts", "Rule").objects.create(**fields)


class Migration(migrations.Migration):
    dependencies = [("alerts", "0001_initial")]
    operations = [migrations.RunPython(add_rules, migrations.RunPython.noop)]
