"""Stores work, its allocations, and the time for which the gate held them."""

from enum import StrEnum
from hashlib import blake2b

import msgspec
from django.db import models
from django.db.models import F, Q

from dashboard import facts
from dashboard.ledger.models.nodes import NodeRecord
from dashboard.ledger.models.sources import Source

LONG = 3600.0  # Waits and allocations that lasted more seconds than this have an index of their own.


def lasted_long(start: str) -> Q:
    return Q(ended_at__gt=F(start) + LONG)


def digest_of(key: facts.WorkKey) -> int:
    return int.from_bytes(blake2b(msgspec.json.encode(key), digest_size=8).digest(), signed=True)


def second_key(name: str, work_digest: int) -> str:
    """Returns the key for a pushed allocation whose name another work has already used."""
    return f"{name}~{work_digest:x}"


class WorkRecord(models.Model):
    source = models.ForeignKey(Source, models.CASCADE, db_index=False)
    # This hashes the three names, so that a batch of work is found with one short index.
    digest = models.BigIntegerField()
    namespace = models.TextField()
    job = models.TextField()
    name = models.TextField()
    parent = models.TextField(blank=True)
    reference = models.TextField(blank=True)
    priority = models.IntegerField(null=True)
    cpu = models.BigIntegerField(null=True)
    memory = models.BigIntegerField(null=True)
    url = models.TextField(null=True)  # noqa: DJ001 - SQLite adds a null column without rebuilding the table.
    seen_at = models.FloatField()
    ended_at = models.FloatField(null=True)
    outcome = models.CharField(max_length=16, null=True)  # noqa: DJ001 - SQLite adds a nullable column in place.
    # These describe the work's latest unbroken run of waits.
    waiting_since = models.FloatField(null=True)
    waited_until = models.FloatField(null=True)
    at_least = models.BooleanField(default=False)

    # `dashboard.waits.standing` sets these.
    state = ""
    state_since = 0.0
    running = 0
    failure_id: int | None = None

    class Meta:
        db_table = "ledger_work"
        constraints = [models.UniqueConstraint(fields=["source", "digest"], name="work_key")]
        indexes = [
            models.Index(fields=["source", "id"], name="work_newest"),
            models.Index(fields=["job"], name="work_job"),
            models.Index(fields=["source", "seen_at"], name="work_seen"),
            models.Index(fields=["parent"], name="work_parent", condition=Q(parent__gt="")),
            models.Index(fields=["reference"], name="work_reference", condition=Q(reference__gt="")),
        ]

    def __str__(self) -> str:
        return f"{self.job} {self.name}"

    def get_absolute_url(self) -> str:
        return f"/work/{self.pk}/"

    @property
    def key(self) -> facts.WorkKey:
        return facts.WorkKey(self.namespace, self.job, self.name)

    @property
    def family(self) -> str:
        """Returns the job's name as people know it, which all dispatches and launches of one job share."""
        return self.parent or self.job

    @property
    def link(self) -> str:
        """Returns the URL of the work's page in the scheduler, or an empty string if there is none."""
        return self.url or self.source.link_to(self.key, self.reference)


class Phase(StrEnum):
    STARTING = "starting"
    HELD = "held"
    RUNNING = "running"
    ENDED = "ended"


class AllocationRecord(models.Model):
    source = models.ForeignKey(Source, models.CASCADE, db_index=False)
    work = models.ForeignKey(WorkRecord, models.CASCADE, related_name="allocations", db_index=False)
    node = models.ForeignKey(NodeRecord, models.CASCADE, related_name="allocations", db_index=False)
    key = models.TextField()
    label = models.TextField(blank=True)
    phase = models.CharField(max_length=16)
    # The source gives this reason why the allocation is not running. A hold at the gate overrides `starting`, but is
    # not recorded here.
    reason = models.CharField(max_length=32, blank=True)
    waiting_json = models.TextField(blank=True)
    reason_since = models.FloatField()
    # Before its first start, it spent this many seconds under reasons from the source other than `starting`.
    held = models.FloatField(default=0)
    wanted_at = models.FloatField(null=True)
    placed_at = models.FloatField()
    started_at = models.FloatField(null=True)
    ended_at = models.FloatField(null=True)
    outcome = models.CharField(max_length=16, blank=True)
    claim_json = models.TextField(default="{}")
    # This is cleared whenever the times change, so that `dashboard.delays` measures the allocation again.
    sampled = models.BooleanField(default=False)

    class Meta:
        db_table = "ledger_allocation"
        constraints = [models.UniqueConstraint(fields=["source", "key"], name="allocation_key")]
        indexes = [
            models.Index(fields=["source", "id"], name="allocation_newest"),
            models.Index(fields=["work", "phase"], name="allocation_work"),
            models.Index(fields=["node", "placed_at"], name="allocation_node"),
            models.Index(fields=["node"], name="allocation_open", condition=Q(ended_at=None)),
            models.Index(fields=["source", "ended_at"], name="allocation_ended"),
            models.Index(
                fields=["source", "ended_at", "placed_at"], name="allocation_long", condition=lasted_long("placed_at")
            ),
            models.Index(fields=["source"], name="allocation_unsampled", condition=Q(sampled=False)),
        ]

    def __str__(self) -> str:
        return self.key

    @property
    def claim(self) -> facts.Claim:
        return msgspec.json.decode(self.claim_json, type=facts.Claim)

    @property
    def waiting(self) -> facts.Explanation | None:
        return msgspec.json.decode(self.waiting_json, type=facts.Explanation) if self.waiting_json else None


class HoldRecord(models.Model):
    """Records a span for which the gate held an allocation. The allocation may have no row, or none yet."""

    source = models.ForeignKey(Source, models.CASCADE, db_index=False)
    work = models.ForeignKey(WorkRecord, models.CASCADE, related_name="holds")
    node = models.ForeignKey(NodeRecord, models.CASCADE, related_name="holds", null=True)
    allocation = models.TextField()
    pool = models.TextField(blank=True)
    since = models.FloatField()
    ended_at = models.FloatField(null=True)

    class Meta:
        db_table = "ledger_hold"
        indexes = [
            models.Index(fields=["source", "ended_at"], name="hold_ended"),
            models.Index(fields=["source", "allocation", "ended_at"], name="hold_allocation"),
        ]

    def __str__(self) -> str:
        return self.allocation
