"""Stores failures, their log tails, the rules for keeping them, and the log of sweeps."""

import signal

import msgspec
from django.core.validators import MaxValueValidator, MinValueValidator
from django.db import models
from django.db.models import Q

from dashboard import facts
from dashboard.ledger.models import Source
from dashboard.wording import clock_time, duration

DAY = 86400
LONGEST_KEEP = 36500 * DAY
LONGEST_NAME = 600  # Even in four-byte characters, a name this long fits a PostgreSQL index entry.
# Other signal numbers differ between systems, and the node may run a different system from this machine.
PORTABLE_SIGNALS = {1, 2, 3, 4, 6, 8, 9, 11, 13, 14, 15}


class FailureRecord(models.Model):
    """Keeps a failure. It refers to nothing but its source, so that it outlives its allocation, work and node."""

    source = models.ForeignKey(Source, models.CASCADE, db_index=False)
    allocation = models.TextField()
    failed_at = models.FloatField()
    pinned = models.BooleanField(default=False)
    namespace = models.TextField()
    job = models.TextField()
    parent = models.TextField(blank=True)
    name = models.TextField()
    work_digest = models.BigIntegerField(default=0)
    likeness = models.BigIntegerField(default=0)  # This is the same for every failure of one crash loop.
    node_key = models.TextField(blank=True)
    node = models.TextField(blank=True)
    pool = models.TextField(blank=True)
    task = models.TextField(blank=True)
    cause = models.TextField()
    exit_code = models.BigIntegerField(null=True)
    signal = models.BigIntegerField(null=True)
    out_of_memory = models.BooleanField(default=False)
    replacement = models.TextField(blank=True)
    # The failure's context is read from the ledger, back to `began_at`, and copied here before those rows are deleted.
    began_at = models.FloatField(null=True)  # This is null once the copy is made.
    circumstances_json = models.TextField(blank=True)
    events_json = models.TextField(default="[]")

    expires_at: float  # The query functions set this. It is not stored, so a change of rule applies at once.

    class Meta:
        db_table = "retention_failure"
        constraints = [models.UniqueConstraint(fields=["source", "allocation"], name="failure_allocation")]
        indexes = [
            models.Index(fields=["source", "failed_at"], name="failure_source"),
            models.Index(fields=["source", "id"], name="failure_cursor"),
            models.Index(fields=["failed_at", "id"], name="failure_time"),
            models.Index(fields=["source", "work_digest", "failed_at"], name="failure_work"),
            models.Index(fields=["likeness", "failed_at"], name="failure_likeness"),
            models.Index(fields=["namespace", "failed_at"], name="failure_namespace"),
            models.Index(fields=["job", "source"], name="failure_job"),
            models.Index(fields=["parent", "source"], name="failure_parent", condition=Q(parent__gt="")),
            models.Index(fields=["node", "source"], name="failure_node"),
            models.Index(fields=["source", "node_key"], name="failure_node_key"),
            models.Index(fields=["failed_at"], name="failure_pinned", condition=Q(pinned=True)),
            models.Index(fields=["id"], name="failure_pinned_cursor", condition=Q(pinned=True)),
            models.Index(fields=["source", "began_at"], name="failure_began"),
        ]

    def __str__(self) -> str:
        return f"{self.job} {self.name}"

    def get_absolute_url(self) -> str:
        return f"/failures/{self.pk}/"

    @property
    def family(self) -> str:
        return self.parent or self.job

    @property
    def time_left(self) -> float:
        return self.expires_at - self.source.now

    @property
    def events(self) -> list[facts.TaskEvent]:
        return msgspec.json.decode(self.events_json, type=list[facts.TaskEvent])

    @property
    def signal_name(self) -> str:
        return signal.Signals(self.signal).name if self.signal in PORTABLE_SIGNALS else f"signal {self.signal}"


class Tail(models.Model):
    """Holds the end of one log stream of one task, or the reason why that is missing."""

    failure = models.ForeignKey(FailureRecord, models.CASCADE, related_name="tails", db_index=False)
    task = models.TextField(blank=True)
    stream = models.TextField()
    size = models.IntegerField(default=0)  # This is the length of `text` in bytes.
    first_tried_at = models.FloatField()
    discarded = models.BooleanField(default=False)  # The text was deleted on purpose, and is not fetched again.
    missing = models.TextField(blank=True)
    text = models.TextField(blank=True)
    # This is the text without control codes and in one case. It is null if `text` itself can be searched.
    searchable = models.TextField(null=True, blank=True)  # noqa: DJ001

    class Meta:
        indexes = [
            models.Index(fields=["failure", "size"], name="tail_failure"),
            models.Index(fields=["size"], name="tail_size"),
        ]

    def __str__(self) -> str:
        return f"{self.task} {self.stream}".strip()

    @property
    def truncated(self) -> bool:
        """Says whether the log was probably longer. A full tail may be short by one character that was cut in two."""
        return self.size > facts.LOG_TAIL_BYTES - 4


class RetentionRule(models.Model):
    source = models.ForeignKey(Source, models.CASCADE, null=True, blank=True, help_text="Leave empty for any source.")
    namespace = models.CharField(
        max_length=LONGEST_NAME, blank=True, help_text="A namespace, or a Concourse team. Leave empty for any."
    )
    job = models.CharField(
        max_length=LONGEST_NAME,
        blank=True,
        help_text="Its exact name. This also covers the jobs dispatched or launched from it. Leave empty for any.",
    )
    keep_failed_for = models.BigIntegerField(
        validators=[MinValueValidator(0), MaxValueValidator(LONGEST_KEEP)], help_text="Seconds from when it failed."
    )
    changed_by = models.TextField(blank=True, editable=False)
    changed_at = models.DateTimeField(auto_now=True)

    class Meta:
        db_table = "retention_rule"
        verbose_name = "retention rule"

    def __str__(self) -> str:
        parts = (("source", self.source), ("namespace", self.namespace), ("job", self.job))
        scope = ", ".join(f"{label} {value}" for label, value in parts if value) or "everything"
        return f"{duration(self.keep_failed_for)} for {scope}"


class LogAllowance(models.Model):
    """Sets the total size of all log tails. There is at most one row, and without it the default holds."""

    megabytes = models.PositiveIntegerField(
        default=1024,
        validators=[MaxValueValidator(10**9)],
        help_text="The most that all log tails may take. Beyond it, those of the oldest unpinned failures are deleted.",
    )

    class Meta:
        verbose_name = verbose_name_plural = "log storage"

    def __str__(self) -> str:
        return f"{self.megabytes:,} MB for log tails"


class Sweep(models.Model):
    """Logs one run of the retention sweep."""

    started_at = models.FloatField()
    finished_at = models.FloatField()
    deleted = models.JSONField(default=dict)  # This maps each kind of row to the number deleted.
    trouble = models.TextField(blank=True)
    idle = models.BooleanField()  # An idle sweep found nothing to do.

    def __str__(self) -> str:
        return f"sweep at {self.finished}"

    @property
    def finished(self) -> str:
        return clock_time(self.finished_at)

    @property
    def summary(self) -> str:
        counts = ", ".join(f"{label}: {count:,}" for label, count in sorted(self.deleted.items()))
        return f"Deleted {counts}." if counts else "Deleted nothing."
