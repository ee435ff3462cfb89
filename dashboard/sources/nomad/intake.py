"""Joins one connection's stream and lists in a picture. This is the part of following that takes CPU time."""

from collections.abc import Iterable
from typing import NamedTuple

from dashboard.facts import Fact, LogTail
from dashboard.sources.nomad import failures, snapshot, wire
from dashboard.sources.nomad.region import OUTCOMES, RegionState
from dashboard.sources.nomad.snapshot import JobKey, Snapshot

NODE_REVIEW_EVERY = 0.4
Item = list[wire.Event] | Snapshot | LogTail


class IntakeResult(NamedTuple):
    facts: list[Fact]
    earlier_failures: list[wire.NomadAllocation]  # The stream did not tell of these as they happened.


class Intake:
    def __init__(self, *, whole: bool) -> None:
        self.region = RegionState(whole=whole)
        self.region.cluster.node_review_every = NODE_REVIEW_EVERY
        self.floors: dict[str, int] = {}  # The first lists already tell each topic's story up to this index.
        self.listed_index = 0
        self.listed_failures: set[str] = set()
        self.newer: set[str | JobKey] | None = None  # While lists are being read, this gathers what the stream says.

    def digest(self, items: Iterable[Item], now: float | None) -> IntakeResult:
        """`now` is None while older events may still be waiting, so that they keep their own times."""
        digest, region = IntakeResult([], []), self.region
        for item in items:
            if isinstance(item, list):
                self.apply(item, digest)
            elif isinstance(item, Snapshot):
                self.merge(item, digest)
            else:
                digest.facts.append(item)
        region.now = max(region.now, now or 0)
        digest.facts.extend(region.flush_facts())
        return digest

    def apply(self, events: list[wire.Event], digest: IntakeResult) -> None:
        if self.newer is not None:
            self.newer.update(map(snapshot.subject_of, events))
        news = [event for event in events if event.Index > self.floors.get(event.Topic, 0)]
        self.region.apply(news)
        digest.facts.extend(self.region.flush_facts(review=False))
        if len(news) < len(events):
            self.past_failures([event for event in events if event.Index <= self.floors.get(event.Topic, 0)], digest)

    def past_failures(self, events: list[wire.Event], digest: IntakeResult) -> None:
        """Nomad's buffer may still tell of a failure that was collected before the lists were read."""
        past = RegionState(whole=False)
        for event in events:
            allocation = event.Payload.allocation
            if allocation and allocation.ID not in self.listed_failures and failures.is_failure(allocation):
                past.set_allocation(allocation)
                digest.earlier_failures.append(allocation)
        digest.facts.extend(past.flush_facts())

    def merge(self, lists: Snapshot, digest: IntakeResult) -> None:
        self.region.now = max(self.region.now, lists.time)
        snapshot.merge(self.region, lists, self.newer or (), self.listed_index)
        failed = [
            row
            for row in lists.allocations
            if row.ClientStatus in OUTCOMES and row.ModifyIndex > self.listed_index and failures.is_failure(row)
        ]
        if not self.floors:
            self.floors, self.listed_failures = lists.indexes, {row.ID for row in failed}
        self.newer, self.listed_index = None, lists.indexes["Allocation"]
        digest.earlier_failures.extend(failed)
        digest.facts.extend([*self.region.flush_facts(), self.region.census()])

    def specs(self) -> dict[JobKey, wire.Job]:
        """This may be called while another thread is in `digest`, so it reads a copy."""
        return {key: spec for key, job in self.region.jobs.copy().items() if (spec := job.spec)}
