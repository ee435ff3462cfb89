from enum import StrEnum

from django.core.exceptions import ValidationError
from django.core.validators import MaxValueValidator, MinValueValidator
from django.db import models
from django.db.models import Q

from dashboard.ledger.models import NodeRecord, Source, WorkRecord

START_TIMEOUT = 600
DAY = 86400
LONGEST_NAME = 500
LONGEST_LINE = 100_000  # A source has at most this many waiters.
# To Nomad and Concourse a 0 means no limit, and to a reader it may mean no work.
AT_LEAST_ONE = "Give at least 1. To have no limit, delete it. To keep work off a node, drain it in its scheduler."


class LimitKind(models.TextChoices):
    STARTING = "starting", "Starting: from the grant until the main tasks run, so downloads and image pulls"
    ACTIVE = "active", "Active: from the grant until the work ends"


class Per(models.TextChoices):
    NODE = "node", "Node: each node has this many slots"
    POOL = "pool", "Pool: the nodes of each pool share this many slots"
    SOURCE = "source", "Source: all its work shares this many slots"


class Mode(models.TextChoices):
    ENFORCE = "enforce", "Enforce: work that asks the gate waits in line for a slot"
    WATCH = "watch", "Watch: only show it and alert on it"


class Limit(models.Model):
    source = models.ForeignKey(Source, models.CASCADE)
    kind = models.CharField(max_length=16, choices=LimitKind, help_text="What is counted.")
    per = models.CharField(max_length=16, choices=Per, help_text="Who shares the slots.")
    pool = models.CharField(
        max_length=LONGEST_NAME, blank=True, help_text="Only this pool, or only its nodes. Leave empty for every pool."
    )
    node = models.CharField(
        max_length=LONGEST_NAME, blank=True, help_text="Only the node of this name. Leave empty for every node."
    )
    max = models.IntegerField(
        validators=[MinValueValidator(1, AT_LEAST_ONE), MaxValueValidator(1_000_000)],
        help_text="How many at once. Where limits overlap, or a node advertises its own, the lowest wins. "
        "Lowering it stops nothing that runs.",
    )
    mode = models.CharField(
        max_length=16,
        choices=Mode,
        default=Mode.ENFORCE.value,
        help_text="Only work that asks the gate is held, or counted against an enforced limit.",
    )
    start_timeout = models.IntegerField(
        default=START_TIMEOUT,
        validators=[MinValueValidator(1), MaxValueValidator(DAY)],
        help_text="Seconds after which work that has still not started gives up its starting slot. It is not stopped.",
    )

    class Meta:
        ordering = ["id"]

    def __str__(self) -> str:
        if self.node:
            return f"{self.max:,} {self.kind} on node {self.node}"
        if self.per == Per.SOURCE:
            return f"{self.max:,} {self.kind} in all"
        if self.per == Per.POOL and self.pool:
            return f"{self.max:,} {self.kind} in pool {self.pool}"
        return f"{self.max:,} {self.kind} per {self.per}" + (f" in pool {self.pool}" if self.pool else "")

    def clean(self) -> None:
        errors = {}
        if self.node and self.per in (Per.POOL, Per.SOURCE):
            errors["node"] = "Only a limit per node can name a node."
        if self.pool and self.per == Per.SOURCE:
            errors["pool"] = "A limit per source covers every pool. To limit one pool, choose per pool."
        if self.source_id and self.per == Per.NODE and self.mode == Mode.ENFORCE:
            connector = self.source.connector
            if not connector.gate.enforces_node_limits:
                errors["mode"] = (
                    f"{connector.label} chooses the worker after the gate, so a limit per node cannot be enforced. "
                    "Choose watch, or a limit per pool or source."
                )
        if errors:
            raise ValidationError(errors)

    def covers(self, node: NodeRecord | None, pool: str) -> bool:
        if self.per == Per.NODE and (node is None or self.node not in ("", node.name)):
            return False
        return self.pool in ("", pool)


class Stage(StrEnum):
    WAITING = "waiting"
    STARTING = "starting"  # The ticket holds a starting slot and an active one.
    ACTIVE = "active"
    CLOSED = "closed"


GRANTED = (Stage.STARTING.value, Stage.ACTIVE.value)
OPEN = (Stage.WAITING.value, *GRANTED)


class TicketEnding(StrEnum):
    RELEASED = "released"
    ENDED = "ended"
    LAPSED = "lapsed"
    BYPASSED = "bypassed"  # It started without a grant.
    FREED = "freed"  # An operator took the slot back.


class Ticket(models.Model):
    """Records one allocation's place in line, which later becomes its grant. The line is in the order of ids."""

    source = models.ForeignKey(Source, models.CASCADE, db_index=False)
    work = models.ForeignKey(WorkRecord, models.CASCADE, related_name="tickets", db_index=False)
    node = models.ForeignKey(NodeRecord, models.CASCADE, related_name="tickets", null=True, db_index=False)
    allocation = models.TextField()
    pool = models.TextField(blank=True)
    placed = models.BooleanField(default=False)  # The ledger has its allocation.
    stage = models.CharField(max_length=16, default=Stage.WAITING.value)
    ending = models.CharField(max_length=16, blank=True)
    ttl = models.FloatField(null=True)
    earlier_end = models.FloatField(null=True)  # If the work had ended before it asked, that end is ignored.
    asked_at = models.FloatField()
    granted_at = models.FloatField(null=True)
    start_by = models.FloatField(null=True, db_index=True)
    expires_at = models.FloatField(null=True, db_index=True)
    closed_at = models.FloatField(null=True)

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["source", "allocation"], condition=Q(closed_at=None), name="ticket_open")
        ]
        indexes = [
            models.Index(fields=["source", "stage", "id"], name="ticket_line"),
            models.Index(fields=["source", "stage", "pool", "node", "placed"], name="ticket_pool"),
            models.Index(fields=["node", "stage", "source"], name="ticket_node"),
            models.Index(fields=["work", "stage"], name="ticket_work"),
            models.Index(fields=["allocation"], name="ticket_allocation"),
            models.Index(fields=["ending", "closed_at"], name="ticket_ending"),
        ]

    def __str__(self) -> str:
        return self.allocation

    @property
    def topic(self) -> str:
        """Returns the topic that is published when the ticket leaves the line."""
        return f"ticket {self.pk}"

    @property
    def grant_topic(self) -> str:
        """Returns the topic that is published at its grant. It names the node, so a waiter need not read the row."""
        return f"ticket {self.pk} granted on {self.node_id}"


class Change(models.Model):
    """Records who changed a limit or overruled the gate. Django's own admin log cannot name a token."""

    source = models.ForeignKey(Source, models.CASCADE)
    time = models.FloatField(db_index=True)
    author = models.TextField()
    text = models.TextField()

    def __str__(self) -> str:
        return self.text
