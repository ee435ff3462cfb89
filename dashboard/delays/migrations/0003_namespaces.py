from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("delays", "0002_count_failures"),
        ("ledger", "0004_pools_outcomes_and_sizes"),
    ]

    operations = [
        migrations.AddField(
            model_name="sample",
            name="namespace",
            field=models.TextField(default=""),
        ),
        migrations.RunSQL(
            "UPDATE delays_sample SET namespace = (SELECT namespace FROM ledger_work WHERE id = delays_sample.work_id)",
            migrations.RunSQL.noop,
        ),
        migrations.AddIndex(
            model_name="depth",
            index=models.Index(fields=["namespace", "source", "span", "by_job", "start"], name="depth_namespace"),
        ),
        migrations.AddIndex(
            model_name="sample",
            index=models.Index(fields=["namespace", "started_at"], name="sample_namespace"),
        ),
        migrations.AddField(
            model_name="loss",
            name="counts_json",
            field=models.TextField(null=True),
        ),
    ]
