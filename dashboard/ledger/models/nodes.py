"""Stores nodes and the history of their states."""

from functools import cached_property

import msgspec
from django.db import models
from django.db.models import F
from django.db.models.functions import Greatest

from dashboard import facts
from dashboard.ledger.models.sources import Source

LEAST_BUSY_FIRST = (
    F("starting") + F("held") + F("running") + F("granted_unplaced"),
    Greatest("starting", "granted_starting"),
    F("name"),
)


class NodeRecord(models.Model):
    source = models.ForeignKey(Source, models.CASCADE, db_index=False)
    key = models.TextField()
    name = models.TextField()
    pool = models.TextField(blank=True)
    state = models.TextField(default=facts.READY)
    shape_json = models.TextField(default="{}")
    notes_json = models.TextField(default="[]")
    max_starting = models.PositiveIntegerField(null=True)
    max_active = models.PositiveIntegerField(null=True)
    booted_at = models.FloatField(null=True)
    stated_at = models.FloatField(null=True)  # This is null while the node is known only from its allocations.
    heard_at = models.FloatField(null=True)  # This is the time of a pushed node's last report, to within an hour.
    first_seen_at = models.FloatField(null=True)
    earlier_json = models.TextField(null=True)  # noqa: DJ001 - This lists a `NodeSetup` for each pool or size it had.
    # These count the node's unfinished allocations, and are updated in the transaction that changes those.
    starting = models.IntegerField(default=0)
    held = models.IntegerField(default=0)
    running = models.IntegerField(default=0)
    # On a pushed source the gate counts its grants here, so that it finds a pool's least busy free node by an index.
    granted = models.IntegerField(default=0, db_default=0)
    granted_starting = models.IntegerField(default=0, db_default=0)
    granted_unplaced = models.IntegerField(default=0, db_default=0)

    silent = False  # `limits.dispatching` sets this.

    class Meta:
        db_table = "ledger_node"
        constraints = [models.UniqueConstraint(fields=["source", "key"], name="node_key")]
        indexes = [
            models.Index(fields=["name", "source"], name="node_name"),
            models.Index(fields=["source", "pool", "name"], name="node_pool"),
            models.Index(F("starting").desc(), F("held").desc(), "name", "id", name="node_busiest"),
            models.Index(
                *("source", "pool", "state", *LEAST_BUSY_FIRST),
                *("granted", "granted_starting", "max_active", "max_starting"),
                name="node_least_busy",
            ),
        ]

    def __str__(self) -> str:
        return self.name

    def get_absolute_url(self) -> str:
        return f"/nodes/{self.pk}/"

    @cached_property
    def shape(self) -> facts.Shape:
        return msgspec.json.decode(self.shape_json, type=facts.Shape)

    @property
    def notes(self) -> list[facts.Evidence]:
        return msgspec.json.decode(self.notes_json, type=list[facts.Evidence])

    @property
    def active(self) -> int:
        return self.starting + self.held + self.running


class NodeChange(models.Model):
    """Records that a node entered a new state. A restart is recorded as the state `restarted`."""

    node = models.ForeignKey(NodeRecord, models.CASCADE, related_name="changes")
    time = models.FloatField(db_index=True)
    state = models.TextField()

    def __str__(self) -> str:
        return self.state
