"""Moves the two tables of Prometheus totals into one."""

import django.db.models.deletion
from django.db import migrations, models

# Each item gives a metric, namespace, pool, phase, bucket and seconds, and the table that has them.
OLD_TOTALS = (
    ("'delays', '', pool, phase, bucket, seconds", "delays_delaytotal"),
    ("'failures', '', '', '', 0, 0", "delays_failuretotal"),
)


class Migration(migrations.Migration):
    dependencies = [("delays", "0003_namespaces")]

    operations = [
        migrations.CreateModel(
            name="Total",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "metric",
                    models.CharField(
                        choices=[
                            ("delays", "Delays"),
                            ("failures", "Failures"),
                            ("namespace_delays", "Namespace Delays"),
                            ("namespace_failures", "Namespace Failures"),
                        ],
                        max_length=32,
                    ),
                ),
                ("namespace", models.TextField(blank=True)),
                ("pool", models.TextField(blank=True)),
                ("phase", models.CharField(blank=True, max_length=16)),
                ("bucket", models.SmallIntegerField(default=0)),
                ("count", models.BigIntegerField(default=0)),
                ("seconds", models.FloatField(default=0)),
                (
                    "source",
                    models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, to="ledger.source"),
                ),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(
                        fields=("source", "metric", "namespace", "pool", "phase", "bucket"), name="total_key"
                    )
                ]
            },
        ),
        migrations.RunSQL(
            [
                "INSERT INTO delays_total (source_id, count, metric, namespace, pool, phase, bucket, seconds) "
                f"SELECT source_id, count, {values} FROM {table}"
                for values, table in OLD_TOTALS
            ]
        ),
        migrations.DeleteModel(name="DelayTotal"),
        migrations.DeleteModel(name="FailureTotal"),
    ]
