"""Stores each queue's current estimates, and a sample of past ones with what then happened."""

from django.db import models
from django.db.models import Q

from dashboard.ledger.models import Source, WaitRecord


class ForecastRecord(models.Model):
    """Holds the estimates of all the waits in one queue, so one write updates a queue of any length."""

    source = models.ForeignKey(Source, models.CASCADE, db_index=False)
    reason = models.CharField(max_length=32)
    pool = models.TextField(blank=True)
    stored_at = models.FloatField(default=0)
    cost = models.FloatField(default=0)  # It took this many seconds of CPU to make.
    # This sums up the state of the ledger that it was made from, which has been the same since `changed_at`.
    state = models.TextField(default="")
    changed_at = models.FloatField(default=0)
    # A later wait than the one with this id has no estimate. It is null if the estimates cover later waits too.
    newest_wait = models.BigIntegerField(null=True, default=0)
    sampled_at = models.FloatField(default=0)
    forecast_json = models.TextField(default="{}")
    rehearsal_json = models.TextField(default="{}")

    class Meta:
        db_table = "estimates_forecast"
        constraints = [models.UniqueConstraint(fields=["source", "reason", "pool"], name="forecast_queue")]

    def __str__(self) -> str:
        return f"{self.reason} {self.pool}"


class EstimateSample(models.Model):
    """Records one estimate as it was shown. It is deleted with its wait, or if the work never starts."""

    source = models.ForeignKey(Source, models.CASCADE, db_index=False)
    wait = models.ForeignKey(WaitRecord, models.CASCADE)
    ticket = models.BigIntegerField(null=True)  # At the gate, the estimate was for the ticket with this id.
    reason = models.CharField(max_length=32)
    pool = models.TextField(blank=True)
    stalled_at = models.FloatField()  # This was the wait's `counted_at`, which moves on when a copy leaves it.
    made_at = models.FloatField()
    # These three are in seconds from `made_at`.
    p50 = models.FloatField()
    p90 = models.FloatField()
    waited = models.FloatField(null=True)  # This is null until the copy has started.
    bounds_json = models.TextField()  # This has what each method said before any correction.

    class Meta:
        db_table = "estimates_sample"
        indexes = [
            models.Index(fields=["source", "reason", "pool", "made_at"], name="estimate_queue"),
            models.Index(fields=["source", "made_at"], name="estimate_time"),
            models.Index(fields=["source"], name="estimate_unscored", condition=Q(waited=None)),
        ]

    def __str__(self) -> str:
        return f"{self.p50} s to {self.p90} s"
