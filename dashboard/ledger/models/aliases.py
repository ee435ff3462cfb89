"""Stores the ids by which a scheduler's users know a job."""

from django.db import models

from dashboard.ledger.models.sources import Source


class JobAliasRecord(models.Model):
    source = models.ForeignKey(Source, models.CASCADE, db_index=False)
    key = models.TextField()
    namespace = models.TextField()
    job = models.TextField()
    time = models.FloatField()

    class Meta:
        db_table = "ledger_job_alias"
        constraints = [models.UniqueConstraint(fields=["source", "key"], name="job_alias_key")]

    def __str__(self) -> str:
        return self.key
