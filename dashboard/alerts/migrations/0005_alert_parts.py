import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("alerts", "0004_more_reasons"),
    ]

    operations = [
        migrations.CreateModel(
            name="AlertPart",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("namespace", models.TextField()),
                ("count", models.IntegerField()),
                ("copies", models.BigIntegerField()),
                ("since", models.FloatField()),
                ("silenced", models.BooleanField()),
                ("verdict", models.CharField(blank=True, max_length=16)),
                ("example_json", models.TextField()),
                (
                    "alert",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="parts", to="alerts.alert"
                    ),
                ),
            ],
        ),
    ]
