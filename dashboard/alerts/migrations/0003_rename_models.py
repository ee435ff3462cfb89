"""Renames models, and changes no table."""

from django.apps.registry import Apps
from django.db import migrations, models
from django.db.backends.base.schema import BaseDatabaseSchemaEditor


def rename_content_type(apps: Apps, editor: BaseDatabaseSchemaEditor) -> None:
    """Keeps the admin's record of who changed each rule."""
    content_types = apps.get_model("contenttypes", "ContentType").objects.using(editor.connection.alias)
    content_types.filter(app_label="alerts", model="rule").update(model="alertrule")


class Migration(migrations.Migration):
    dependencies = [("alerts", "0002_default_rules"), ("contenttypes", "0002_remove_content_type_name")]
    operations = [
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.CreateModel(
                    "RuleWebhook",
                    fields=[
                        (
                            "id",
                            models.BigAutoField(
                                auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                            ),
                        ),
                        ("rule", models.ForeignKey("alerts.rule", models.CASCADE, related_name="+")),
                        ("webhook", models.ForeignKey("alerts.webhook", models.CASCADE, related_name="+")),
                    ],
                    options={"db_table": "alerts_rule_webhooks", "unique_together": {("rule", "webhook")}},
                ),
                migrations.AlterField(
                    "rule",
                    "webhooks",
                    models.ManyToManyField(
                        "alerts.webhook", related_name="rules", blank=True, through="alerts.RuleWebhook"
                    ),
                ),
                migrations.RenameModel("Rule", "AlertRule"),
                migrations.AlterModelTable("AlertRule", "alerts_rule"),
            ]
        ),
        migrations.RunPython(rename_content_type),
    ]
