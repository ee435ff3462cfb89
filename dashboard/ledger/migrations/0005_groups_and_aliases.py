import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("ledger", "0004_pools_outcomes_and_sizes"),
    ]

    operations = [
        migrations.CreateModel(
            name="GroupTally",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("key", models.BigIntegerField()),
                ("namespace", models.TextField()),
                ("parent", models.TextField(blank=True)),
                ("name", models.TextField(blank=True)),
                ("family", models.BigIntegerField()),
                ("pool", models.TextField(blank=True)),
                ("reason", models.CharField(max_length=32)),
                ("verdict", models.CharField(max_length=16)),
                ("works", models.IntegerField(default=0)),
                ("copies", models.BigIntegerField(default=0)),
            ],
            options={
                "db_table": "ledger_group_tally",
            },
        ),
        migrations.CreateModel(
            name="JobAliasRecord",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("key", models.TextField()),
                ("namespace", models.TextField()),
                ("job", models.TextField()),
                ("time", models.FloatField()),
            ],
            options={
                "db_table": "ledger_job_alias",
            },
        ),
        migrations.RemoveIndex(
            model_name="waitrecord",
            name="wait_urgent",
        ),
        migrations.RemoveIndex(
            model_name="waitrecord",
            name="wait_reason",
        ),
        migrations.AddField(
            model_name="waitrecord",
            name="family",
            field=models.BigIntegerField(db_default=0, default=0),
        ),
        migrations.AddField(
            model_name="waitrecord",
            name="namespace",
            field=models.TextField(db_default="", default=""),
        ),
        migrations.AddIndex(
            model_name="waitrecord",
            index=models.Index(
                condition=models.Q(("ended_at", None)),
                fields=["family", "rank", "waiting_since", "id"],
                name="wait_listed",
            ),
        ),
        migrations.AddIndex(
            model_name="waitrecord",
            index=models.Index(
                condition=models.Q(("ended_at", None)),
                fields=["source", "family", "rank", "waiting_since", "id"],
                name="wait_listed_source",
            ),
        ),
        migrations.AddIndex(
            model_name="waitrecord",
            index=models.Index(
                condition=models.Q(("ended_at", None)),
                fields=["namespace", "family", "rank", "waiting_since", "id"],
                name="wait_listed_namespace",
            ),
        ),
        migrations.AddIndex(
            model_name="waitrecord",
            index=models.Index(
                condition=models.Q(("ended_at", None)),
                fields=["reason", "family", "rank", "waiting_since", "id"],
                name="wait_listed_reason",
            ),
        ),
        migrations.AddField(
            model_name="grouptally",
            name="source",
            field=models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, to="ledger.source"),
        ),
        migrations.AddField(
            model_name="jobaliasrecord",
            name="source",
            field=models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, to="ledger.source"),
        ),
        migrations.AddConstraint(
            model_name="grouptally",
            constraint=models.UniqueConstraint(fields=("source", "key"), name="group_tally_key"),
        ),
        migrations.AddConstraint(
            model_name="jobaliasrecord",
            constraint=models.UniqueConstraint(fields=("source", "key"), name="job_alias_key"),
        ),
    ]
