"""Stores the running totals behind the Waiting page."""

from django.db import models

from dashboard.ledger.models.sources import Source


class GroupTally(models.Model):
    """Sums open waits by namespace, and apart from those the waits of each job's dispatches and launches."""

    source = models.ForeignKey(Source, models.CASCADE, db_index=False)
    key = models.BigIntegerField()  # This hashes the six texts, so that a batch's rows are found with one short index.
    namespace = models.TextField()
    # These three are empty, or zero, for work that has no parent.
    parent = models.TextField(blank=True)
    name = models.TextField(blank=True)
    family = models.BigIntegerField()
    pool = models.TextField(blank=True)
    reason = models.CharField(max_length=32)
    verdict = models.CharField(max_length=16)
    works = models.IntegerField(default=0)
    copies = models.BigIntegerField(default=0)

    class Meta:
        db_table = "ledger_group_tally"
        constraints = [models.UniqueConstraint(fields=["source", "key"], name="group_tally_key")]

    def __str__(self) -> str:
        return f"{self.copies} {self.reason}"
