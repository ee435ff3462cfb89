from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("ledger", "0010_window_history"),
    ]

    operations = [
        migrations.AddIndex(
            model_name="waitrecord",
            index=models.Index(
                condition=models.Q(("ended_at", None)),
                fields=["source", "reason", "rank", "namespace", "waiting_since"],
                name="wait_oldest_in",
            ),
        ),
    ]
