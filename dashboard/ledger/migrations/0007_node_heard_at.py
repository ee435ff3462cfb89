from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("ledger", "0006_count_groups"),
    ]

    operations = [
        migrations.AddField(
            model_name="noderecord",
            name="heard_at",
            field=models.FloatField(null=True),
        ),
    ]
