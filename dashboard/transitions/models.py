"""These models store pushed events. The ledger is derived from them, so events may come late or twice."""

import time

from django.db import models

from dashboard.ledger.models import Source


class Transition(models.Model):
    """A transition is one event of a work, stored without its log."""

    source = models.ForeignKey(Source, models.CASCADE, db_index=False)
    digest = models.BigIntegerField()  # The digest identifies the event as it was sent.
    work = models.BigIntegerField()  # A work is identified by the digest of its key.
    allocation = models.TextField(blank=True)  # The sender used this name.
    key = models.TextField(blank=True)  # The ledger knows the allocation by this key.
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
    """A pending push is a part of a large request that has been saved and not yet applied."""

    source = models.ForeignKey(Source, models.CASCADE)
    saved_at = models.FloatField(default=time.time)
    push_json = models.TextField()

    def __str__(self) -> str:
        return f"part {self.pk}"


class Bookmark(models.Model):
    """A bookmark stores a work's queue after its latest event, so that the next event needs no replay."""

    source = models.ForeignKey(Source, models.CASCADE, db_index=False)
    work = models.BigIntegerField()
    until = models.FloatField(db_index=True)
    queue_json = models.TextField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["source", "work"], name="bookmark_work")]

    def __str__(self) -> str:
        return self.queue_json


class Sighting(models.Model):
    """A sighting stores just enough of one `node.seen` event to tell when the node was down."""

    source = models.ForeignKey(Source, models.CASCADE, db_index=False)
    node = models.TextField()
    down = models.BooleanField()
    time = models.FloatField(db_index=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["source", "node", "down", "time"], name="sighting_time")]

    def __str__(self) -> str:
        return self.node


class PushedNode(models.Model):
    """A pushed node stores the latest reported value of each of a node's fields."""

    source = models.ForeignKey(Source, models.CASCADE, db_index=False)
    node = models.TextField()
    seen_at = models.FloatField()
    standing_json = models.TextField()

    class Meta:
        db_table = "transitions_noderecord"
        constraints = [models.UniqueConstraint(fields=["source", "node"], name="node_record_node")]

    def __str__(self) -> str:
        return self.node
