"""Renames models, and changes no table."""

from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [("transitions", "0002_pending_push")]
    operations = [
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.RenameModel("NodeRecord", "PushedNode"),
                migrations.AlterModelTable("PushedNode", "transitions_noderecord"),
            ]
        ),
    ]
