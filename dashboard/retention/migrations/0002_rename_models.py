"""Renames models, and changes no table."""

from django.apps.registry import Apps
from django.db import migrations
from django.db.backends.base.schema import BaseDatabaseSchemaEditor


def rename_content_type(apps: Apps, editor: BaseDatabaseSchemaEditor) -> None:
    """Keeps the admin's record of who changed each rule."""
    content_types = apps.get_model("contenttypes", "ContentType").objects.using(editor.connection.alias)
    content_types.filter(app_label="retention", model="rule").update(model="retentionrule")


class Migration(migrations.Migration):
    dependencies = [("retention", "0001_initial"), ("contenttypes", "0002_remove_content_type_name")]
    operations = [
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.RenameModel("Failure", "FailureRecord"),
                migrations.AlterModelTable("FailureRecord", "retention_failure"),
                migrations.RenameModel("Rule", "RetentionRule"),
                migrations.AlterModelTable("RetentionRule", "retention_rule"),
            ]
        ),
        migrations.RunPython(rename_content_type),
    ]
