from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import msgspec
from django.db import models
from django.db.models import Q

from dashboard import facts
from dashboard.explain.reasons import USUAL
from dashboard.ledger.models.nodes import NodeRecord
from dashboard.ledger.models.sources import Source
from dashboard.ledger.models.work import WorkRecord

OPEN = Q(ended_at=None)


class Holder(NamedTuple):
    work: WorkRecord
    node: str
    copies: int
    labels: Sequence[str] = ()  # Its allocations there, as the scheduler calls them.


class DiagnosisRecord(models.Model):
    """The present words for all open waits with the same need, so that a long queue is rewritten in one row."""

    source = models.ForeignKey(Source, models.CASCADE, db_index=False)
    key = models.CharField(max_length=64)
    time = models.FloatField()
    fact_json = models.TextField()

    class Meta:
        db_table = "ledger_diagnosis"
        constraints = [models.UniqueConstraint(fields=["source", "key"], name="diagnosis_key")]

    def __str__(self) -> str:
        return self.key

    @cached_property
    def fact(self) -> facts.Diagnosis:
        return msgspec.json.decode(self.fact_json, type=facts.Diagnosis)


class WaitRecord(models.Model):
    source = models.ForeignKey(Source, models.CASCADE, db_index=False)
    work = models.ForeignKey(WorkRecord, models.CASCADE, related_name="waits", db_index=False)
    node = models.ForeignKey(NodeRecord, models.CASCADE, related_name="waits", null=True)
    pool = models.TextField(blank=True)
    derived = models.BooleanField()  # Made from allocations and holds, rather than stated as a queue.
    reason = models.CharField(max_length=32)
    verdict = models.CharField(max_length=16)
    rank = models.SmallIntegerField()  # The verdict's place in `Verdict`: what needs a person comes first.
    summary = models.TextField()
    advice = models.TextField()
    evidence_json = models.TextField(default="[]")
    holders_json = models.TextField(default="[]")
    diagnosis_key = models.CharField(max_length=64, blank=True)
    count = models.IntegerField()  # An ended wait keeps its last.
    counted_at = models.FloatField()
    lost = models.FloatField(default=0)  # Copies times seconds, up to `counted_at`.
    since = models.FloatField()
    waiting_since = models.FloatField()
    at_least = models.BooleanField(default=False)
    last_attempt_at = models.FloatField(null=True)
    ended_at = models.FloatField(null=True)
    sampled = models.BooleanField(default=False)  # Cleared whenever its times, count or pool change.

    diagnosis: facts.Diagnosis | None = None  # Set by `ledger.reading.explained`.
    holders: Sequence[Holder] = ()  # Set by whoever knows of holders that the ledger does not.

    class Meta:
        db_table = "ledger_wait"
        indexes = [
            models.Index(fields=["source", "id"], name="wait_newest"),
            models.Index(fields=["work", "ended_at"], name="wait_work"),
            models.Index(fields=["source", "ended_at"], name="wait_ended"),
            models.Index(fields=["id"], name="wait_open", condition=OPEN),
            models.Index(fields=["rank", "waiting_since", "id"], name="wait_urgent", condition=OPEN),
            models.Index(fields=["source", "rank", "waiting_since", "id"], name="wait_urgent_of", condition=OPEN),
            models.Index(fields=["reason", "rank", "waiting_since"], name="wait_reason", condition=OPEN),
            models.Index(fields=["source", "reason", "rank", "waiting_since"], name="wait_oldest", condition=OPEN),
            models.Index(fields=["source"], name="wait_unsampled", condition=Q(sampled=False)),
        ]

    def __str__(self) -> str:
        return self.summary

    @property
    def label(self) -> str:
        return USUAL[facts.Reason(self.reason)].label

    @property
    def evidence(self) -> list[facts.Evidence]:
        shared = self.diagnosis.explanation.evidence if self.diagnosis else ()
        return [*shared, *msgspec.json.decode(self.evidence_json, type=list[facts.Evidence])]


class Tally(models.Model):
    """Open waits summed, in the transaction that changes them, so that totals cost the same for any queue."""

    source = models.ForeignKey(Source, models.CASCADE, db_index=False)
    pool = models.TextField(blank=True)
    reason = models.CharField(max_length=32)
    verdict = models.CharField(max_length=16)
    diagnosis_key = models.CharField(max_length=64, blank=True)
    waits = models.IntegerField(default=0)
    copies = models.BigIntegerField(default=0)

    class Meta:
        indexes = [models.Index(fields=["source", "diagnosis_key"], name="tally_diagnosis")]

    def __str__(self) -> str:
        return f"{self.copies} {self.reason}"
