import time

import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("ledger", "0002_gate_counts_and_deletion"),
        ("transitions", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="PendingPush",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("saved_at", models.FloatField(default=time.time)),
                ("push_json", models.TextField()),
                ("source", models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, to="ledger.source")),
            ],
        ),
    ]
