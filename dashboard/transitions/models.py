"""What pushed sources said. The ledger is derived from it, so that late and repeated events land in their place."""

import time

from django.db import models

from dashboard.ledger.models import Source


class Transition(models.Model):
    """One event of a work, without its log."""

    source = models.ForeignKey(Source, models.CASCADE, db_index=False)
    digest = models.BigIntegerField()  # Of the event as it was sent.
    work = models.BigIntegerField()  # The digest of its work.
    allocation = models.TextField(blank=True)  # As it was sent.
    key = models.TextField(blank=True)  # The allocation's key in the ledger.
    time = models.FloatField(db_index=True)
    event_json = models.TextField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["source", "digest"], name="transition_digest")]
        indexes = [
            models.Index(fields=["source", "work"], name="transition_work"),
            models.Index(fields=["source", "allocation"], name="transition_allocation"),
        ]

    def __str__(self) -> str:
        return self.event_json


class PendingPush(models.Model):
    """A part of a large request that has been saved and not yet applied."""

    source = models.ForeignKey(Source, models.CASCADE)
    saved_at = models.FloatField(default=time.time)
    push_json = models.TextField()

    def __str__(self) -> str:
        return f"part {self.pk}"


class Bookmark(models.Model):
    """A work's queue after its latest event."""

    source = models.ForeignKey(Source, models.CASCADE, db_index=False)
    work = models.BigIntegerField()
    until = models.FloatField(db_index=True)
    queue_json = models.TextField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["source", "work"], name="bookmark_work")]

    def __str__(self) -> str:
        return self.queue_json


class Sighting(models.Model):
    """One `node.seen`, of which only this much is needed to tell when the node was down."""

    source = models.ForeignKey(Source, models.CASCADE, db_index=False)
    node = models.TextField()
    down = models.BooleanField()
    time = models.FloatField(db_index=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["source", "node", "down", "time"], name="sighting_time")]

    def __str__(self) -> str:
        return self.node


class PushedNode(models.Model):
    """The latest word on each of a node's fields."""

    source = models.ForeignKey(Source, models.CASCADE, db_index=False)
    node = models.TextField()
    seen_at = models.FloatField()
    standing_json = models.TextField()

    class Meta:
        db_table = "transitions_noderecord"
        constraints = [models.UniqueConstraint(fields=["source", "node"], name="node_record_node")]

    def __str__(self) -> str:
        return self.node
