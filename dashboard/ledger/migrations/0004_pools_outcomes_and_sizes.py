import django.core.validators
import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("ledger", "0003_rename_models"),
    ]

    operations = [
        migrations.AddField(
            model_name="waitrecord",
            name="node_expected_by",
            field=models.FloatField(null=True),
        ),
        migrations.AddField(
            model_name="waitrecord",
            name="others_json",
            field=models.TextField(db_default="[]", default="[]"),
        ),
        migrations.AddField(
            model_name="waitrecord",
            name="own_verdict",
            field=models.CharField(blank=True, db_default="", default="", max_length=16),
        ),
        migrations.CreateModel(
            name="AutoscaledPool",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("pool", models.CharField(help_text="The pool's name, as on the Nodes page.", max_length=200)),
                (
                    "node_within",
                    models.PositiveIntegerField(
                        default=600,
                        help_text="Seconds. A wait that a new node would relieve clears for this long, and then needs a person.",
                        validators=[
                            django.core.validators.MinValueValidator(1),
                            django.core.validators.MaxValueValidator(86400),
                        ],
                        verbose_name="adds a node within",
                    ),
                ),
                (
                    "source",
                    models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, to="ledger.source"),
                ),
            ],
            options={
                "ordering": ["source", "pool"],
                "constraints": [models.UniqueConstraint(fields=("source", "pool"), name="autoscaled_pool")],
            },
        ),
        migrations.AddField(
            model_name="workrecord",
            name="outcome",
            field=models.CharField(max_length=16, null=True),
        ),
        migrations.AddField(model_name="waitrecord", name="due_at", field=models.FloatField(null=True)),
        migrations.AddField(model_name="workrecord", name="cpu", field=models.BigIntegerField(null=True)),
        migrations.AddField(model_name="workrecord", name="memory", field=models.BigIntegerField(null=True)),
        migrations.AddField(model_name="workrecord", name="priority", field=models.IntegerField(null=True)),
        migrations.AddField(model_name="workrecord", name="url", field=models.TextField(null=True)),
    ]
