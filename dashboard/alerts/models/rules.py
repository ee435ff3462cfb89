"""Stores alert rules and silences, which share their filters."""

import math
from collections.abc import Mapping

from django.core.exceptions import ValidationError
from django.core.validators import MaxValueValidator, MinValueValidator
from django.db import models
from django.utils import timezone

from dashboard.alerts.models.webhooks import Webhook
from dashboard.explain.reasons import USUAL
from dashboard.facts import Verdict
from dashboard.ledger.models import Source
from dashboard.wording import counted, duration, listed

LARGEST = MaxValueValidator(10**9)
LONGEST_SILENCE = 36525 * 86400
TERMS = ("namespace", "job", "pool", "node", "reason", "verdict")
GROUPINGS = ("namespace", "job")


def is_number(value: float) -> None:
    if math.isnan(value):
        raise ValidationError("Give a number.")


class RuleKind(models.TextChoices):
    WAIT_AGE = "wait_age", "Work waits too long"
    QUEUE_DEPTH = "queue_depth", "The queue is too deep"
    NODE_STARTING = "node_starting", "Too many start on a node, or a watch limit is passed"
    NODE_LIMITED = "node_limited", "A node is limited for too long"
    FAILURES = "failures", "Too many failures"
    SOURCE_STALE = "source_stale", "A source is stale"


TERMS_OF: Mapping[str, tuple[str, ...]] = {
    RuleKind.WAIT_AGE: TERMS,
    RuleKind.QUEUE_DEPTH: TERMS,
    RuleKind.NODE_STARTING: TERMS,
    RuleKind.NODE_LIMITED: TERMS,
    RuleKind.FAILURES: ("namespace", "job", "pool", "node"),
    RuleKind.SOURCE_STALE: (),
}


class Filters(models.Model):
    """Holds the filters that rules and silences share. Each is a name or a pattern, or is empty to match any."""

    source = models.ForeignKey(Source, models.CASCADE, related_name="+", null=True, blank=True)
    namespace = models.CharField(max_length=500, blank=True)
    job = models.CharField(max_length=500, blank=True, help_text="Also matches what is dispatched or launched from it.")
    pool = models.CharField(max_length=500, blank=True)
    node = models.CharField(max_length=500, blank=True)
    reason = models.CharField(max_length=32, blank=True, choices=[(r.value, words.label) for r, words in USUAL.items()])
    verdict = models.CharField(max_length=16, blank=True, choices=[(v.value, v.value) for v in Verdict])
    changed_by = models.CharField(max_length=200, blank=True)

    class Meta:
        abstract = True

    @property
    def terms(self) -> dict[str, str]:
        """Returns the filters that are set, except the source."""
        return {name: value for name in TERMS if (value := getattr(self, name))}

    @property
    def filters(self) -> str:
        terms = ({"source": self.source.name} if self.source else {}) | self.terms
        return ", ".join(f"{name} {value}" for name, value in terms.items())

    def check_terms(self, kind: str) -> None:
        takes = TERMS_OF.get(kind, TERMS)
        complaint = f"A {kind} alert can be filtered only by {listed(('source', *takes), 7)}."
        if unusable := {name: complaint for name in self.terms if name not in takes}:
            raise ValidationError(unusable)


class AlertRule(Filters):
    name = models.CharField(max_length=100)
    kind = models.CharField(max_length=32, choices=RuleKind)
    threshold = models.FloatField(
        validators=[is_number, MinValueValidator(0), LARGEST],
        help_text="It fires above this: seconds for waiting, limited and stale; otherwise a count.",
    )
    window = models.PositiveIntegerField(
        default=900,
        validators=[MinValueValidator(1), MaxValueValidator(86400)],
        help_text="Seconds over which failures are counted. Other kinds ignore it.",
    )
    hold_for = models.FloatField(
        default=0,
        validators=[is_number, MinValueValidator(0), LARGEST],
        help_text="Seconds for which it must stay true before the alert fires.",
    )
    repeat_every = models.PositiveIntegerField(
        null=True,
        blank=True,
        validators=[MinValueValidator(1), LARGEST],
        help_text="Seconds between reminders while it fires. Leave empty for none.",
    )
    group_by = models.JSONField(default=list, blank=True)
    announce_every = models.PositiveIntegerField(
        null=True,
        blank=True,
        validators=[MinValueValidator(1), LARGEST],
        help_text="Least seconds between messages about work that joins a firing alert. Leave empty for none.",
    )
    webhooks = models.ManyToManyField(Webhook, related_name="rules", blank=True, through="RuleWebhook")
    enabled = models.BooleanField(default=True, help_text="Turning it off resolves its alerts.")
    # Each edit and each evaluation that writes updates this, so a worker can tell that what it read is out of date.
    touched_at = models.DateTimeField(auto_now=True)

    class Meta:
        db_table = "alerts_rule"
        verbose_name = "alert rule"
        ordering = ["name", "id"]

    def __str__(self) -> str:
        return self.name

    def clean(self) -> None:
        self.check_terms(self.kind)
        complaint = "A source_stale alert is about a whole source, so it has no work to {}."
        if self.kind == RuleKind.SOURCE_STALE and self.group_by:
            raise ValidationError({"group_by": complaint.format("group")})
        if self.kind == RuleKind.SOURCE_STALE and self.announce_every:
            raise ValidationError({"announce_every": complaint.format("announce")})

    @property
    def condition(self) -> str:
        time, count = duration(self.threshold), int(self.threshold)
        sentences: dict[str, str] = {
            RuleKind.WAIT_AGE: f"Work waits more than {time}",
            RuleKind.QUEUE_DEPTH: f"More than {counted(count, 'copy', 'copies')} waiting",
            RuleKind.NODE_STARTING: f"More than {count:,} starting on a node, or a watch limit passed",
            RuleKind.NODE_LIMITED: f"A node is limited for more than {time}",
            RuleKind.FAILURES: f"More than {counted(count, 'failure')} in {duration(self.window)}",
            RuleKind.SOURCE_STALE: f"A source is stale for more than {time}",
        }
        held = f", held for {duration(self.hold_for)}" if self.hold_for else ""
        return sentences[self.kind] + held + (f", for each {listed(self.group_by)}" if self.group_by else "")


class RuleWebhook(models.Model):
    """This link is spelt out to keep its released column `rule_id`, which Django would name after the model."""

    rule = models.ForeignKey(AlertRule, models.CASCADE, related_name="+")
    webhook = models.ForeignKey(Webhook, models.CASCADE, related_name="+")

    class Meta:
        db_table = "alerts_rule_webhooks"
        unique_together = [("rule", "webhook")]

    def __str__(self) -> str:
        return f"{self.rule} to {self.webhook}"


class Silence(Filters):
    rule = models.ForeignKey(AlertRule, models.CASCADE, null=True, blank=True, help_text="Leave empty for every rule.")
    comment = models.CharField(max_length=500, blank=True)
    expires_at = models.DateTimeField(db_index=True, help_text="In UTC.")
    exact = models.BooleanField(default=False, help_text="A * in its filters is then part of the name.")
    saved_at = models.DateTimeField(auto_now=True, null=True)

    def __str__(self) -> str:
        return ", ".join(filter(None, [self.rule.name if self.rule else "", self.filters])) or "Every alert"

    def clean(self) -> None:
        if self.rule:
            self.check_terms(self.rule.kind)
        if self.pk is None and self.expires_at and not self.active:
            raise ValidationError({"expires_at": "This is in the past."})
        if self.expires_at and (self.expires_at - timezone.now()).total_seconds() > LONGEST_SILENCE:
            raise ValidationError({"expires_at": "A silence lasts at most 100 years."})

    @property
    def active(self) -> bool:
        return self.expires_at > timezone.now()
