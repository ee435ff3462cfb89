"""Stores limits, the tickets of work that has asked the gate, and the log of operators' changes."""

from enum import StrEnum
from typing import NamedTuple

from django.core.exceptions import ValidationError
from django.core.validators import MaxValueValidator, MinValueValidator
from django.db import models
from django.db.models import Q, Value
from django.db.models.functions import Coalesce, NullIf

from dashboard.common import patterns
from dashboard.ledger.models import NodeRecord, Source, WorkRecord

START_TIMEOUT = 600
DAY = 86400
LONGEST_NAME = 500
LONGEST_LINE = 100_000  # A source has at most this many waiters.
# To Nomad and Concourse a 0 means no limit, and to a reader it may mean no work.
AT_LEAST_ONE = "Give at least 1. To have no limit, delete it. To keep work off a node, drain it in its scheduler."
# This is `WorkRecord.family`, for a row that has a work.
FAMILY = Coalesce(NullIf("work__parent", Value("")), "work__job", output_field=models.TextField())


class LimitKind(models.TextChoices):
    STARTING = "starting", "Starting: from the grant until the main tasks run, so downloads and image pulls"
    ACTIVE = "active", "Active: from the grant until the work ends"


class Per(models.TextChoices):
    NODE = "node", "Node: each node has this many slots"
    POOL = "pool", "Pool: the nodes of each pool share this many slots"
    SOURCE = "source", "Source: all its work shares this many slots"
    NAMESPACE = "namespace", "Namespace: each namespace has this many slots"
    JOB = "job", "Job: each job has this many slots, which its dispatches share"


class Order(models.TextChoices):
    OLDEST = "oldest", "Oldest: first come, first served"
    PRIORITY = "priority", "Priority: the highest priority first, and then the oldest"
    FAIR = "fair", "Fair: the namespace that holds the fewest slots first, then priority, and then the oldest"


class Mode(models.TextChoices):
    ENFORCE = "enforce", "Enforce: work that asks the gate waits in line for a slot"
    WATCH = "watch", "Watch: only show it and alert on it"


class TicketLabels(NamedTuple):
    """Holds all that decides which limits apply to a ticket."""

    node: int | None = None
    pool: str = ""
    namespace: str = ""
    job: str = ""


class WorkFilter(NamedTuple):
    """Selects tickets by a pool's name, and by patterns for the namespace and the job. A blank selects any."""

    pool: str = ""
    namespace: str = ""
    job: str = ""

    def matches(self, labels: TicketLabels) -> bool:
        return (
            self.pool in ("", labels.pool)
            and (not self.namespace or patterns.matches(self.namespace, labels.namespace))
            and (not self.job or patterns.matches(self.job, labels.job))
        )

    def condition(self) -> Q:
        """Says the same as `matches`, in SQL."""
        named = [patterns.matching(name, getattr(self, name)) for name in ("namespace", "job") if getattr(self, name)]
        return Q(*named, Q(pool=self.pool)) if self.pool else Q(*named)


ANY_WORK = WorkFilter()


class Limit(models.Model):
    source = models.ForeignKey(Source, models.CASCADE)
    kind = models.CharField(
        max_length=16,
        choices=LimitKind,
        help_text="What is counted. A <code>whywait run</code> is starting only until it is spawned, unless it has "
        "<code>--ready</code>.",
    )
    per = models.CharField(max_length=16, choices=Per, help_text="Who shares the slots.")
    pool = models.CharField(
        max_length=LONGEST_NAME, blank=True, help_text="Only this pool, or only its nodes. Leave empty for every pool."
    )
    node = models.CharField(
        max_length=LONGEST_NAME, blank=True, help_text="Only the node of this name. Leave empty for every node."
    )
    namespace = models.CharField(
        max_length=LONGEST_NAME,
        blank=True,
        default="",
        db_default="",
        help_text="Only work in this namespace. A * matches any text. Leave empty for every namespace.",
    )
    job = models.CharField(
        max_length=LONGEST_NAME,
        blank=True,
        default="",
        db_default="",
        help_text="Only this job, with its dispatches. A * matches any text. Leave empty for every job.",
    )
    order = models.CharField(
        max_length=16,
        choices=Order,
        default=Order.OLDEST.value,
        db_default=Order.OLDEST.value,
        help_text="Who gets a slot that is freed. Of two limits' orders, the one lower in this list wins.",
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
        help_text="Only work that asks the gate is held, or counted against an enforced limit. "
        "To pause a limit, choose watch.",
    )
    start_timeout = models.IntegerField(
        default=START_TIMEOUT,
        validators=[MinValueValidator(1), MaxValueValidator(DAY)],
        help_text="Seconds after which work that has still not started gives up its starting slot. It is not stopped.",
    )

    class Meta:
        ordering = ["id"]

    def __str__(self) -> str:
        return self.describe()

    def describe(self, *, with_patterns: bool = True) -> str:
        """Names the limit. A pattern may name other teams' work, so text for whoever it holds leaves patterns out."""
        if self.node:
            where = f"on node {self.node}"
        elif self.per == Per.SOURCE:
            where = "in all"
        elif self.per == Per.POOL and self.pool:
            where = f"in pool {self.pool}"
        else:
            where = f"per {self.per}" + (f" in pool {self.pool}" if self.pool else "")
        return f"{self.max:,} {self.kind} {where}{self.describe_work(with_patterns=with_patterns)}"

    def describe_work(self, *, with_patterns: bool) -> str:
        names = [
            f"{noun} {name}" if with_patterns or "*" not in name else f"matching {noun}s"
            for noun, name in (("job", self.job), ("namespace", self.namespace))
            if name
        ]
        return f" for {' in '.join(names)}" if names else ""

    def clean(self) -> None:
        errors = {}
        if self.node and self.per and self.per != Per.NODE:
            errors["node"] = "Only a limit per node can name a node."
        if self.pool and self.per == Per.SOURCE:
            errors["pool"] = "A limit per source covers every pool. To limit one pool, choose per pool."
        if self.source_id and self.mode == Mode.ENFORCE and not self.source.gate.applies:
            label = self.source.connector.label
            errors["mode"] = f"The gate does not apply to {label}, so a limit cannot be enforced there. Choose watch."
        elif self.source_id and self.per == Per.NODE and self.mode == Mode.ENFORCE:
            connector = self.source.connector
            if not connector.gate.enforces_node_limits:
                errors["mode"] = (
                    f"{connector.label} chooses the worker after the gate, so a limit per node cannot be enforced. "
                    "Choose watch, or a limit per pool or source."
                )
        if errors:
            raise ValidationError(errors)

    @property
    def selects_work(self) -> bool:
        """Says whether the limit treats work differently by its namespace or job."""
        return bool(self.namespace or self.job) or self.per in (Per.NAMESPACE, Per.JOB)

    @property
    def compares_namespaces(self) -> bool:
        """Says whether `fair` differs from `priority` here. A single slot is empty whenever it is granted."""
        return self.order == Order.FAIR and self.max > 1 and self.per not in (Per.NAMESPACE, Per.JOB)

    @property
    def work_filter(self) -> WorkFilter:
        return WorkFilter(self.pool, self.namespace, self.job)

    @property
    def only(self) -> WorkFilter:
        """Returns which of a scope's tickets count. The pool of a limit per node or pool only chooses the scopes."""
        return WorkFilter("" if self.per in (Per.NODE, Per.POOL) else self.pool, self.namespace, self.job)

    def covers_work(self, labels: TicketLabels) -> bool:
        return self.work_filter.matches(labels)

    def covers(self, node: NodeRecord | None, labels: TicketLabels) -> bool:
        if self.per == Per.NODE and (node is None or self.node not in ("", node.name)):
            return False
        return self.covers_work(labels)

    def condition(self) -> Q:
        """Selects the tickets that `covers` is true of."""
        on_node = Q(node__name=self.node) if self.node else Q(node__isnull=False) if self.per == Per.NODE else Q()
        return on_node & self.work_filter.condition()


class Stage(StrEnum):
    WAITING = "waiting"
    STARTING = "starting"  # The ticket holds a starting slot and an active one.
    ACTIVE = "active"
    CLOSED = "closed"


GRANTED = (Stage.STARTING.value, Stage.ACTIVE.value)
HOLDING = {LimitKind.STARTING.value: (Stage.STARTING.value,), LimitKind.ACTIVE.value: GRANTED}
OPEN = (Stage.WAITING.value, *GRANTED)


class TicketEnding(StrEnum):
    RELEASED = "released"
    ENDED = "ended"
    LAPSED = "lapsed"
    BYPASSED = "bypassed"  # It started without a grant.
    FREED = "freed"  # An operator took the slot back.


class Ticket(models.Model):
    """Records one allocation's place in line, which later becomes its grant. A lower id asked earlier."""

    source = models.ForeignKey(Source, models.CASCADE, db_index=False)
    work = models.ForeignKey(WorkRecord, models.CASCADE, related_name="tickets", db_index=False)
    node = models.ForeignKey(NodeRecord, models.CASCADE, related_name="tickets", null=True, db_index=False)
    allocation = models.TextField()
    pool = models.TextField(blank=True)
    # These three follow its work, so that a line is read from this table alone. A dispatch has its parent's name.
    namespace = models.TextField(db_default="", default="")
    job = models.TextField(db_default="", default="")
    priority = models.IntegerField(db_default=0, default=0)
    asked_priority = models.IntegerField(null=True)  # Its request gave this, which overrules the work's.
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
    gives_up_at = models.FloatField(null=True)  # Its client has said that it will then start without a slot.
    # An operator has freed it. A request before this time is a renewal, and must not take the slot back.
    freed_until = models.FloatField(null=True)
    # It is a bypass whose gate task ran without reaching the gate, so its `asked_at` is only when it started.
    never_asked = models.BooleanField(db_default=False, default=False)

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["source", "allocation"], condition=Q(closed_at=None), name="ticket_open")
        ]
        indexes = [
            models.Index(fields=["source", "stage", "id"], name="ticket_line"),
            models.Index(fields=["source", "stage", "pool", "node", "placed"], name="ticket_pool"),
            models.Index(fields=["source", "stage", "namespace", "job"], name="ticket_job"),
            models.Index(fields=["node", "stage", "source"], name="ticket_node"),
            models.Index(fields=["work", "stage"], name="ticket_work"),
            models.Index(fields=["allocation"], name="ticket_allocation"),
            models.Index(fields=["ending", "closed_at"], name="ticket_ending"),
        ]

    def __str__(self) -> str:
        return self.allocation

    @property
    def labels(self) -> TicketLabels:
        return TicketLabels(self.node_id, self.pool, self.namespace, self.job)

    def copy_from_work(self) -> None:
        self.namespace, self.job = self.work.namespace, self.work.family
        self.priority = (self.work.priority or 0) if self.asked_priority is None else self.asked_priority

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
