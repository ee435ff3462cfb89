"""Renames models, and changes no table."""

from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [
        ("delays", "0001_initial"),
        ("ledger", "0002_gate_counts_and_deletion"),
        ("limits", "0002_count_grants"),
        ("steering", "0001_initial"),
    ]
    operations = [
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.RenameModel("Node", "NodeRecord"),
                migrations.AlterModelTable("NodeRecord", "ledger_node"),
                migrations.RenameModel("Diagnosis", "DiagnosisRecord"),
                migrations.AlterModelTable("DiagnosisRecord", "ledger_diagnosis"),
                migrations.RenameModel("Wait", "WaitRecord"),
                migrations.AlterModelTable("WaitRecord", "ledger_wait"),
                migrations.RenameModel("Work", "WorkRecord"),
                migrations.AlterModelTable("WorkRecord", "ledger_work"),
                migrations.RenameModel("Allocation", "AllocationRecord"),
                migrations.AlterModelTable("AllocationRecord", "ledger_allocation"),
                migrations.RenameModel("Hold", "HoldRecord"),
                migrations.AlterModelTable("HoldRecord", "ledger_hold"),
            ]
        ),
    ]
