"""Stores each source's maximum CPU boost, and the boosts that agents have reported."""

import time

from django.core.exceptions import ValidationError
from django.core.validators import MaxValueValidator, MinValueValidator
from django.db import models
from django.db.models import Q

from dashboard.ledger.models import Source, WorkRecord

GRACE = 15  # An agent should report a boost's end within this many seconds.


class Maximum(models.Model):
    """Bounds the CPU boosts of one source. A source without a maximum gets no boosts."""

    source = models.OneToOneField(Source, models.CASCADE, related_name="+")
    max_factor = models.FloatField(
        "largest factor",
        default=10,
        validators=[MinValueValidator(1.1), MaxValueValidator(1000)],
        help_text="A task's CPU weight, and its quota if it has one, are multiplied by at most this. "
        "A task that asks for more gets this much.",
    )
    max_seconds = models.PositiveIntegerField(
        "longest time",
        default=60,
        validators=[MinValueValidator(1), MaxValueValidator(3600)],
        help_text="Seconds from each start of the task. Its neighbours have less CPU meanwhile.",
    )

    class Meta:
        verbose_name, verbose_name_plural = "CPU boost maximum", "CPU boost maximums"

    def __str__(self) -> str:
        return f"{self.source}: {self.max_factor:g} times for {self.max_seconds} s"

    def clean(self) -> None:
        if self.source_id and not (self.source.kind == "nomad" and self.source.followed):
            raise ValidationError({"source": "Only a Nomad source that whywait follows has CPU boosts."})


class BoostEnding(models.TextChoices):
    ELAPSED = "elapsed", "Restored"
    TASK_ENDED = "task_ended", "Task ended"
    OVERWRITTEN = "overwritten", "Reset by something else"
    WITHDRAWN = "withdrawn", "Restored early: settings changed"
    AGENT_STOPPED = "agent_stopped", "Restored early: agent stopped"
    RECOVERED = "recovered", "Restored when the agent came back"


class Boost(models.Model):
    """Records one CPU boost of one task.

    An agent may report it before the ledger knows its node or work, so it refers to those by their keys.
    """

    source = models.ForeignKey(Source, models.CASCADE, db_index=False)
    key = models.CharField(max_length=64)
    node_key = models.CharField(max_length=64)
    work_digest = models.BigIntegerField()
    namespace = models.TextField()
    job = models.TextField()
    name = models.TextField()
    allocation = models.CharField(max_length=64)
    task = models.TextField()
    factor = models.FloatField()
    asked_factor = models.FloatField()
    asked_seconds = models.FloatField()
    usual_weight = models.BigIntegerField(null=True)
    raised_weight = models.BigIntegerField(null=True)
    usual_quota = models.BigIntegerField(null=True)  # Quotas are in microseconds of CPU for each period.
    raised_quota = models.BigIntegerField(null=True)
    started_at = models.FloatField(db_index=True)
    until = models.FloatField()
    ended_at = models.FloatField(null=True)
    ending = models.CharField(max_length=16, blank=True, choices=BoostEnding)

    work: WorkRecord | None = None  # `queries.boosts_on` sets this.

    class Meta:
        constraints = [models.UniqueConstraint(fields=["source", "key"], name="boost_key")]
        indexes = [
            models.Index(fields=["source", "node_key", "started_at"], name="boost_node"),
            models.Index(fields=["source", "work_digest", "started_at"], name="boost_work"),
            models.Index(fields=["source", "node_key"], name="boost_open", condition=Q(ended_at=None)),
        ]

    def __str__(self) -> str:
        return f"{self.task} by {self.factor:g}"

    @property
    def state(self) -> str:
        """Returns `active`, `ended`, or `unconfirmed` if the time is up and the agent has not reported the end."""
        if self.ended_at is not None:
            return "ended"
        return "active" if time.time() < self.until + GRACE else "unconfirmed"

    @property
    def length(self) -> float:
        """Returns how many seconds the boost lasted or, until it has ended, how many are planned."""
        return max((self.until if self.ended_at is None else self.ended_at) - self.started_at, 0)
