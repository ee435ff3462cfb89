"""Stores events that may explain an incident, and that no other row records."""

from django.db import models

from dashboard.ledger.models.sources import Source


class SourceChange(models.Model):
    """Records a new version of a job or, if `until` is set, a time for which the source was stale."""

    source = models.ForeignKey(Source, models.CASCADE, db_index=False)
    key = models.BigIntegerField()  # This hashes what changed, so that a change that is reported again is stored once.
    time = models.FloatField()
    until = models.FloatField(null=True)
    namespace = models.TextField(blank=True)
    job = models.TextField(blank=True)
    text = models.TextField(blank=True)  # This follows the job's name in a sentence.

    class Meta:
        db_table = "ledger_source_change"
        constraints = [models.UniqueConstraint(fields=["source", "time", "key"], name="source_change_key")]
        indexes = [models.Index(fields=["source", "until"], name="source_change_until")]

    def __str__(self) -> str:
        return f"{self.job} {self.text}"
