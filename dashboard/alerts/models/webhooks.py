"""Stores webhooks, and the deliveries of messages to them."""

import base64
import secrets
import time
from typing import Any, NamedTuple

import httpx
from django.db import models
from django.db.models import Q

from dashboard.access.models import Team
from dashboard.ledger import encryption
from dashboard.sources.base import Refused
from dashboard.wording import counted

OVERLAP = 86400  # Messages are also signed with a replaced secret for this many seconds.


class DeliveryRecord(NamedTuple):
    """Sums up one webhook's delivery log."""

    attempted_at: float | None = None
    error: str = ""  # This is set if the latest attempt failed.
    waiting: int = 0
    given_up: int = 0

    @property
    def cause(self) -> str:
        return self.error and self.error.rstrip(".") + "."

    @property
    def backlog(self) -> str:
        waiting = f"{counted(self.waiting, 'message waits', 'messages wait')}." if self.waiting else ""
        given_up = f"{counted(self.given_up, 'message was', 'messages were')} given up." if self.given_up else ""
        return f"{waiting} {given_up}".strip()


class WebhookHealth(models.TextChoices):
    UNTRIED = "untried"
    WORKING = "working"
    FAILING = "failing"
    GONE = "gone"
    OFF = "off"


class Webhook(models.Model):
    class Format(models.TextChoices):
        STANDARD = "standard", "Standard Webhooks"
        SLACK = "slack", "Slack or Mattermost"
        ALERTMANAGER = "alertmanager", "Alertmanager"

    name = models.CharField(max_length=100)
    # Whoever knows a Slack URL can post to it, so only the origin is kept in the clear.
    sealed_url = models.TextField()
    origin = models.TextField()
    format = models.CharField(max_length=16, choices=Format, default=Format.STANDARD.value)
    # Without its team the webhook would hear of everyone's work, so it is deleted too.
    team = models.ForeignKey(
        Team,
        models.CASCADE,
        null=True,
        blank=True,
        help_text="It then hears only of the work that this team is granted.",
    )
    enabled = models.BooleanField(default=True, help_text="While it is off, nothing is sent to it.")
    gone_at = models.FloatField(null=True)  # A reply of 410 turned the webhook off at this time.
    sealed_headers = models.TextField(blank=True, default="")
    sealed_secrets = models.TextField()
    rotated_at = models.FloatField(null=True)
    changed_by = models.CharField(max_length=200, blank=True)

    record = DeliveryRecord()  # `health.with_records` reads this from the log.

    class Meta:
        ordering = ["name", "id"]

    def __str__(self) -> str:
        return self.name

    def save(self, *args: Any, **kwargs: Any) -> None:
        self.gone_at = None if self.enabled else self.gone_at
        super().save(*args, **kwargs)

    @property
    def health(self) -> str:
        if not self.enabled:
            return WebhookHealth.GONE if self.gone_at else WebhookHealth.OFF
        if self.record.attempted_at is None:
            return WebhookHealth.UNTRIED
        return WebhookHealth.FAILING if self.record.error else WebhookHealth.WORKING

    @property
    def url(self) -> str:
        """Returns the URL, or an empty string if it was encrypted with another secret key."""
        return decrypt_or_empty(self.sealed_url).get("url", "")

    @url.setter
    def url(self, url: str) -> None:
        # Encrypting gives other bytes each time, and other bytes are taken for another URL.
        if url != self.url:
            self.sealed_url, self.origin = encryption.encrypt({"url": url}), origin_of(url)

    @property
    def headers(self) -> dict[str, str]:
        """Returns the extra headers, or none if they were encrypted with another secret key."""
        return decrypt_or_empty(self.sealed_headers)

    @headers.setter
    def headers(self, headers: dict[str, str]) -> None:
        self.sealed_headers = encryption.encrypt(headers)

    @property
    def secrets(self) -> list[str]:
        """Returns the secrets that messages are signed with now, newest first."""
        kept = list(decrypt_or_empty(self.sealed_secrets).values())
        return kept if self.rotated_at and time.time() < self.rotated_at + OVERLAP else kept[:1]

    @property
    def current_secret(self) -> str:
        return next(iter(self.secrets), "")

    def new_secret(self, given: str = "") -> str:
        """Sets and returns a new signing secret, by default a random one. The caller saves the webhook."""
        secret = given or f"whsec_{base64.b64encode(secrets.token_bytes(32)).decode()}"
        previous = {"previous": self.secrets[0]} if self.secrets else {}
        self.sealed_secrets = encryption.encrypt({"current": secret, **previous})
        self.rotated_at = time.time() if previous else None
        return secret


def origin_of(url: str) -> str:
    parts = httpx.URL(url)
    return f"{parts.scheme}://{parts.netloc.decode()}"


def decrypt_or_empty(sealed: str) -> dict[str, str]:
    try:
        return encryption.decrypt(sealed)
    except Refused:
        return {}


def new_message_id() -> str:
    return f"msg_{secrets.token_hex(16)}"


class Delivery(models.Model):
    """Holds one message for one webhook. Pending rows are the outbox, and the others are the delivery log."""

    class State(models.TextChoices):
        PENDING = "pending"
        DELIVERED = "delivered"
        FAILED = "failed"
        WITHHELD = "withheld"

    webhook = models.ForeignKey(Webhook, models.CASCADE, related_name="deliveries")
    alert = models.ForeignKey("Alert", models.SET_NULL, related_name="deliveries", null=True)
    message_id = models.CharField(max_length=40, default=new_message_id)
    type = models.CharField(max_length=32)
    title = models.TextField()
    body = models.TextField()
    # A message that was worded for a team lists each source id and namespace that it tells of.
    covers = models.JSONField(null=True)
    created_at = models.FloatField(default=time.time, db_index=True)
    state = models.CharField(max_length=16, choices=State, default=State.PENDING.value)
    due_at = models.FloatField(default=time.time)
    give_up_at = models.FloatField()
    claimed_until = models.FloatField(default=0)  # No value is used twice, so this also identifies a claim.
    attempts = models.IntegerField(default=0)
    holds_line = models.BooleanField(default=False)  # These go one at a time, before the webhook's others.
    keep_alive = models.BooleanField(default=False)  # It tells Alertmanager of no trouble that it has not heard of.
    withheld_because = models.TextField(blank=True, default="")  # This counts only while the state is `withheld`.
    # The remaining fields describe the latest attempt.
    attempted_at = models.FloatField(null=True)
    status = models.IntegerField(null=True)
    reply = models.TextField(blank=True)
    error = models.TextField(blank=True)

    class Meta:
        verbose_name_plural = "deliveries"
        indexes = [
            models.Index(fields=["state", "id"], name="delivery_state"),
            models.Index(fields=["alert", "webhook", "id"], name="delivery_line", condition=Q(state="pending")),
            models.Index(fields=["webhook", "id"], name="delivery_ahead", condition=Q(holds_line=True)),
            models.Index(fields=["webhook", "attempted_at"], name="delivery_attempted"),
        ]

    def __str__(self) -> str:
        return self.message_id

    @property
    def attempt_outcome(self) -> str:
        return self.error or (f"HTTP {self.status}" if self.status else "")

    @property
    def problem(self) -> str:
        return self.withheld_because if self.state == self.State.WITHHELD else self.error

    @property
    def outcome(self) -> str:
        return self.problem or self.attempt_outcome

    @property
    def next_attempt_at(self) -> float | None:
        return self.due_at if self.state == self.State.PENDING and self.webhook.enabled else None
