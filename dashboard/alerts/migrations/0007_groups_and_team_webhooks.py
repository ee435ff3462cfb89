import django.core.validators
import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("access", "0003_identity"),
        ("alerts", "0006_headers_and_alertmanager"),
    ]

    operations = [
        migrations.AddField(
            model_name="alert",
            name="job",
            field=models.TextField(blank=True, default=""),
        ),
        migrations.AddField(
            model_name="alert",
            name="namespace",
            field=models.TextField(blank=True, default=""),
        ),
        migrations.AddField(
            model_name="alert",
            name="settings_digest",
            field=models.BigIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="alert",
            name="silences_digest",
            field=models.BigIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="alertrule",
            name="announce_every",
            field=models.PositiveIntegerField(
                blank=True,
                help_text="Least seconds between messages about work that joins a firing alert. Leave empty for none.",
                null=True,
                validators=[
                    django.core.validators.MinValueValidator(1),
                    django.core.validators.MaxValueValidator(1000000000),
                ],
            ),
        ),
        migrations.AddField(
            model_name="alertrule",
            name="group_by",
            field=models.JSONField(blank=True, default=list),
        ),
        migrations.AddField(
            model_name="delivery",
            name="covers",
            field=models.JSONField(null=True),
        ),
        migrations.AddField(
            model_name="silence",
            name="exact",
            field=models.BooleanField(default=False, help_text="A * in its filters is then part of the name."),
        ),
        migrations.AddField(
            model_name="silence",
            name="saved_at",
            field=models.DateTimeField(auto_now=True, null=True),
        ),
        migrations.AddField(
            model_name="webhook",
            name="team",
            field=models.ForeignKey(
                blank=True,
                help_text="It then hears only of the work that this team is granted.",
                null=True,
                on_delete=django.db.models.deletion.CASCADE,
                to="access.team",
            ),
        ),
        migrations.AlterField(
            model_name="delivery",
            name="state",
            field=models.CharField(
                choices=[
                    ("pending", "Pending"),
                    ("delivered", "Delivered"),
                    ("failed", "Failed"),
                    ("withheld", "Withheld"),
                ],
                default="pending",
                max_length=16,
            ),
        ),
        migrations.CreateModel(
            name="Announcement",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("details_json", models.TextField()),
                ("since", models.FloatField()),
                ("covers", models.JSONField(null=True)),
                ("work", models.JSONField(null=True)),
                (
                    "alert",
                    models.ForeignKey(
                        db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name="+", to="alerts.alert"
                    ),
                ),
                (
                    "webhook",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="+", to="alerts.webhook"
                    ),
                ),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("alert", "webhook"), name="announcement_key")],
            },
        ),
        migrations.AddField(
            model_name="delivery",
            name="withheld_because",
            field=models.TextField(blank=True, default=""),
        ),
    ]
