"""Stores waits, the diagnoses that they share, and their running totals."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import msgspec
from django.db import models
from django.db.models import Q

from dashboard import facts
from dashboard.explain.reasons import USUAL
from dashboard.ledger import counts
from dashboard.ledger.models.nodes import NodeRecord
from dashboard.ledger.models.sources import Source
from dashboard.ledger.models.work import WorkRecord, lasted_long

OPEN = Q(ended_at=None)
IN_LIST_ORDER = ["family", "rank", "waiting_since", "id"]


class Holder(NamedTuple):
    """A holder is work that occupies the room or the slots that a wait needs."""

    work: WorkRecord
    node: str
    copies: int
    labels: Sequence[str] = ()  # These are the scheduler's names for the work's allocations on that node.


class StartEstimate(NamedTuple):
    p50: float  # By this time the next copy is placed, or granted, five times in ten, and by `p90` nine times.
    p90: float
    ahead: int | None
    basis: str
    scored: int = 0  # This many earlier estimates for the same queue have been compared with their starts.
    within_p90: float | None = None


class DiagnosisRecord(models.Model):
    """Holds the current explanation of all open waits with the same need, so one write updates a long queue."""

    source = models.ForeignKey(Source, models.CASCADE, db_index=False)
    key = models.CharField(max_length=64)
    time = models.FloatField()
    fact_json = models.TextField()

    class Meta:
        db_table = "ledger_diagnosis"
        constraints = [models.UniqueConstraint(fields=["source", "key"], name="diagnosis_key")]
        indexes = [models.Index(fields=["source", "time"], name="diagnosis_time")]

    def __str__(self) -> str:
        return self.key

    @cached_property
    def fact(self) -> facts.Diagnosis:
        return msgspec.json.decode(self.fact_json, type=facts.Diagnosis)


class WaitRecord(models.Model):
    """A wait is a span of time in which copies of some work wait for one reason."""

    source = models.ForeignKey(Source, models.CASCADE, db_index=False)
    work = models.ForeignKey(WorkRecord, models.CASCADE, related_name="waits", db_index=False)
    node = models.ForeignKey(NodeRecord, models.CASCADE, related_name="waits", null=True)
    namespace = models.TextField(default="", db_default="")  # This repeats the work's, so that an index can hold it.
    # Open waits of the same job's dispatches share this number. It is 0 if the work has no parent.
    family = models.BigIntegerField(default=0, db_default=0)
    pool = models.TextField(blank=True)
    # A derived wait is made from allocations and holds, rather than reported as a queue.
    derived = models.BooleanField()
    reason = models.CharField(max_length=32)
    verdict = models.CharField(max_length=16)
    # This is the verdict's position in `Verdict`, so waits that need a person sort first.
    rank = models.SmallIntegerField()
    summary = models.TextField()
    advice = models.TextField()
    evidence_json = models.TextField(default="[]")
    holders_json = models.TextField(default="[]")
    others_json = models.TextField(default="[]", db_default="[]")
    # While whywait expects an autoscaler to relieve the wait, `verdict` is `clears` and this is the source's verdict.
    own_verdict = models.CharField(max_length=16, blank=True, default="", db_default="")
    node_expected_by = models.FloatField(null=True)  # This is set if its pool is autoscaled and a node would help.
    diagnosis_key = models.CharField(max_length=64, blank=True)
    count = models.IntegerField()  # This many copies wait. An ended wait keeps its last count.
    counted_at = models.FloatField()
    lost = models.FloatField(default=0)  # This is copies times seconds, up to `counted_at`.
    # `dashboard.ledger.counts` describes this. It is nullable so that SQLite can add it in place.
    counts_json = models.TextField(null=True)  # noqa: DJ001
    since = models.FloatField()
    waiting_since = models.FloatField()
    at_least = models.BooleanField(default=False)
    last_attempt_at = models.FloatField(null=True)
    due_at = models.FloatField(null=True)  # The scheduler has set this time for the next try.
    ended_at = models.FloatField(null=True)
    # This is cleared whenever the times, count or pool change, so that `dashboard.delays` measures the wait again.
    sampled = models.BooleanField(default=False)

    diagnosis: facts.Diagnosis | None = None  # `dashboard.waits.queries.load` sets this.
    # The same function sets this for a wait at the gate, whose holders the ledger does not store.
    holders: Sequence[Holder] = ()
    # The same function gives an open wait either an estimate or a sentence that says why it has none.
    estimate: StartEstimate | None = None
    no_estimate: str | None = None

    class Meta:
        db_table = "ledger_wait"
        indexes = [
            models.Index(fields=["source", "id"], name="wait_newest"),
            models.Index(fields=["work", "ended_at"], name="wait_work"),
            models.Index(fields=["source", "ended_at"], name="wait_ended"),
            models.Index(fields=["source", "ended_at", "since"], name="wait_long", condition=lasted_long("since")),
            models.Index(fields=["id"], name="wait_open", condition=OPEN),
            models.Index(fields=IN_LIST_ORDER, name="wait_listed", condition=OPEN),
            models.Index(fields=["source", *IN_LIST_ORDER], name="wait_listed_source", condition=OPEN),
            models.Index(fields=["namespace", *IN_LIST_ORDER], name="wait_listed_namespace", condition=OPEN),
            models.Index(fields=["reason", *IN_LIST_ORDER], name="wait_listed_reason", condition=OPEN),
            models.Index(fields=["source", "rank", "waiting_since", "id"], name="wait_urgent_of", condition=OPEN),
            models.Index(fields=["source", "reason", "rank", "waiting_since"], name="wait_oldest", condition=OPEN),
            models.Index(
                fields=["source", "reason", "rank", "namespace", "waiting_since"], name="wait_oldest_in", condition=OPEN
            ),
            models.Index(fields=["source"], name="wait_unsampled", condition=Q(sampled=False)),
        ]

    def __str__(self) -> str:
        return self.summary

    @property
    def label(self) -> str:
        return USUAL[facts.Reason(self.reason)].label

    @property
    def approximate(self) -> bool:
        """Says whether only a mean count is known for some of the wait's time."""
        return any(isinstance(copies, float) for _, copies in counts.steps_of(self))

    @property
    def most_copies(self) -> int:
        return round(max([self.count, *(copies for _, copies in counts.steps_of(self))]))

    @property
    def others(self) -> tuple[facts.OtherWork, ...]:
        return msgspec.json.decode(self.others_json, type=tuple[facts.OtherWork, ...])

    @property
    def evidence(self) -> list[facts.Evidence]:
        shared = self.diagnosis.explanation.evidence if self.diagnosis else ()
        return [*shared, *msgspec.json.decode(self.evidence_json, type=list[facts.Evidence])]


class Tally(models.Model):
    """Sums open waits, in the transaction that changes them, so that totals cost the same for a queue of any length."""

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
