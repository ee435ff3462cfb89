"""Stores the alerts that rules raise."""

import json
from enum import StrEnum
from typing import NamedTuple

import msgspec
from django.db import models
from django.db.models import Q

from dashboard.alerts.models.rules import AlertRule, RuleKind
from dashboard.alerts.models.webhooks import Webhook
from dashboard.explain.reasons import USUAL
from dashboard.facts import Reason
from dashboard.ledger.models import Source
from dashboard.wording import clipped, duration

OPEN = Q(resolved_at=None)
LABELS = ("reason", "pool", "node", "namespace", "job")


class AlertExample(msgspec.Struct, frozen=True):
    """Describes one of the waits or failures behind an alert."""

    namespace: str
    job: str
    name: str
    node: str | None
    summary: str
    advice: str
    since: float
    path: str
    count: int = 1


class AlertDetails(msgspec.Struct, frozen=True):
    """Holds the text and figures of a firing alert. It is stored as JSON."""

    title: str
    summary: str
    advice: str
    path: str
    value: float  # This figure was compared with the threshold.
    count: int  # The examples were taken from this many waits or failures.
    examples: tuple[AlertExample, ...] = ()
    verdict: str | None = None
    joined: int = 0  # In a message, this much of the work has joined since the webhook was last told.

    @property
    def others(self) -> int:
        return max(self.count - len(self.examples), 0)


class NamedJob(NamedTuple):
    namespace: str
    job: str

    @property
    def as_json(self) -> str:
        return json.dumps(self)


class Resolution(StrEnum):
    CLEARED = "cleared"
    RULE_REMOVED = "rule_removed"
    SOURCE_REMOVED = "source_removed"
    REGROUPED = "regrouped"


ENDINGS = {
    Resolution.CLEARED: "Cleared after {}.",
    Resolution.RULE_REMOVED: "Its rule or limit was changed, turned off or deleted after {}. It may not have cleared.",
    Resolution.SOURCE_REMOVED: "Its source was changed, turned off or removed after {}. It may not have cleared.",
    Resolution.REGROUPED: "What remained of it after {} has alerts of its own.",
}


class Alert(models.Model):
    """Tracks one group that a rule matches, such as one node, from when it is first seen until it resolves.

    The row outlives its rule and its source.
    """

    rule = models.ForeignKey(AlertRule, models.SET_NULL, related_name="alerts", null=True)
    source = models.ForeignKey(Source, models.SET_NULL, related_name="+", null=True)
    key = models.TextField()
    rule_name = models.TextField()
    source_name = models.TextField()
    kind = models.CharField(max_length=32, choices=RuleKind)
    threshold = models.FloatField()
    # These three are set if the whole group has them in common, and the next two if its rule groups by them.
    reason = models.CharField(max_length=32, blank=True)
    pool = models.TextField(blank=True)
    node = models.TextField(blank=True)
    namespace = models.TextField(blank=True, default="")
    job = models.TextField(blank=True, default="")
    # These hash the settings under which its condition was last true, and the silences that then applied to it.
    settings_digest = models.BigIntegerField(null=True)
    silences_digest = models.BigIntegerField(null=True)
    details_json = models.TextField(blank=True)  # This is empty until the alert fires.
    described_at = models.FloatField(default=0)
    silenced = models.BooleanField(default=False)
    told = models.JSONField(default=dict)  # This maps a webhook's id to the time of its last firing message.
    since = models.FloatField()
    seen_at = models.FloatField()
    fired_at = models.FloatField(null=True)
    resolved_at = models.FloatField(null=True, db_index=True)
    resolution = models.CharField(max_length=16, blank=True)

    covers: list[tuple[int | None, str | None]] | None = None  # In a copy for a team, this is `Delivery.covers`.

    class Meta:
        constraints = [models.UniqueConstraint(fields=["rule", "source", "key"], name="alert_open", condition=OPEN)]

    def __str__(self) -> str:
        return f"{self.rule_name} on {self.source_name}"

    @property
    def state(self) -> str:
        return "pending" if self.fired_at is None else "firing" if self.resolved_at is None else "resolved"

    @property
    def details(self) -> AlertDetails:
        return msgspec.json.decode(self.details_json, type=AlertDetails)

    @details.setter
    def details(self, details: AlertDetails) -> None:
        self.details_json = msgspec.json.encode(details).decode()

    @property
    def labels(self) -> dict[str, str]:
        return {name: value for name in LABELS if (value := getattr(self, name))}

    @property
    def named_jobs(self) -> list[NamedJob]:
        """Returns the jobs that the alert is about: all of them if it lists them all, or the only one that it lists."""
        details = self.details
        if self.job or self.kind in (RuleKind.NODE_STARTING, RuleKind.NODE_LIMITED):
            return []
        jobs = list(dict.fromkeys(NamedJob(example.namespace, example.job) for example in details.examples))
        one_job_many_times = len(jobs) == 1 and len(details.examples) > 1
        return jobs if (one_job_many_times or not details.others) and all(map(all, jobs)) else []

    @property
    def extent(self) -> str:
        """Says what a silence with this alert's rule, source and labels covers."""
        if self.kind == RuleKind.SOURCE_STALE:
            return f"this rule for {self.source_name}"
        what = f"every “{USUAL[Reason(self.reason)].label}” of this rule" if self.reason else "all of this rule"
        pool = "" if self.node else self.pool
        places = {"for job": self.job, "on node": self.node, "in pool": pool, "in namespace": self.namespace}
        where = " ".join(f"{words} {clipped(name, 40)}" for words, name in places.items() if name)
        return f"{what} {where or f'in {self.source_name}'}"

    @property
    def stale(self) -> bool:
        """Says whether its source is stale, so that nobody knows if the condition still holds."""
        return (
            self.resolved_at is None and self.kind != RuleKind.SOURCE_STALE and bool(self.source and self.source.stale)
        )

    @property
    def ending(self) -> str:
        if self.fired_at is None or self.resolved_at is None:
            return ""
        return ENDINGS[Resolution(self.resolution)].format(duration(self.resolved_at - self.fired_at))


class AlertPart(models.Model):
    """Records one namespace's part in an alert, as of its latest description. A team sees an alert through these."""

    alert = models.ForeignKey(Alert, models.CASCADE, related_name="parts")
    namespace = models.TextField()
    count = models.IntegerField()  # This many of the alert's waits or failures are in the namespace.
    copies = models.BigIntegerField()
    since = models.FloatField()
    silenced = models.BooleanField()
    verdict = models.CharField(max_length=16, blank=True)
    example_json = models.TextField()

    def __str__(self) -> str:
        return self.namespace

    @property
    def example(self) -> AlertExample:
        return msgspec.json.decode(self.example_json, type=AlertExample)


class Announcement(models.Model):
    """Records what a webhook was last told of an alert, if it is a team's or if the rule announces work that joins."""

    alert = models.ForeignKey(Alert, models.CASCADE, related_name="+", db_index=False)
    webhook = models.ForeignKey(Webhook, models.CASCADE, related_name="+")
    details_json = models.TextField()
    since = models.FloatField()
    covers = models.JSONField(null=True)  # This is the message's `Delivery.covers`.
    work = models.JSONField(null=True)  # This lists a number for each work that is not news to the webhook.

    class Meta:
        constraints = [models.UniqueConstraint(fields=["alert", "webhook"], name="announcement_key")]

    def __str__(self) -> str:
        return f"{self.alert} to {self.webhook}"
