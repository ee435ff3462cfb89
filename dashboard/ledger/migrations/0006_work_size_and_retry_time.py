from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("ledger", "0005_work_outcome"),
    ]

    operations = [
        migrations.AddField(model_name="waitrecord", name="due_at", field=models.FloatField(null=True)),
        migrations.AddField(model_name="workrecord", name="cpu", field=models.BigIntegerField(null=True)),
        migrations.AddField(model_name="workrecord", name="memory", field=models.BigIntegerField(null=True)),
        migrations.AddField(model_name="workrecord", name="priority", field=models.IntegerField(null=True)),
        migrations.AddField(model_name="workrecord", name="url", field=models.TextField(null=True)),
    ]
