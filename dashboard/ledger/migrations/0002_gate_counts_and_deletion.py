import django.db.models.expressions
import django.db.models.functions.comparison
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("ledger", "0001_initial"),
    ]

    operations = [
        migrations.AddField(
            model_name="node",
            name="granted",
            field=models.IntegerField(db_default=0, default=0),
        ),
        migrations.AddField(
            model_name="node",
            name="granted_starting",
            field=models.IntegerField(db_default=0, default=0),
        ),
        migrations.AddField(
            model_name="node",
            name="granted_unplaced",
            field=models.IntegerField(db_default=0, default=0),
        ),
        migrations.AddField(
            model_name="source",
            name="deleting",
            field=models.BooleanField(db_default=False, default=False),
        ),
        migrations.AddIndex(
            model_name="node",
            index=models.Index(
                models.F("source"),
                models.F("pool"),
                models.F("state"),
                django.db.models.expressions.CombinedExpression(
                    django.db.models.expressions.CombinedExpression(
                        django.db.models.expressions.CombinedExpression(models.F("starting"), "+", models.F("held")),
                        "+",
                        models.F("running"),
                    ),
                    "+",
                    models.F("granted_unplaced"),
                ),
                django.db.models.functions.comparison.Greatest("starting", "granted_starting"),
                models.F("name"),
                models.F("granted"),
                models.F("granted_starting"),
                models.F("max_active"),
                models.F("max_starting"),
                name="node_least_busy",
            ),
        ),
    ]
