"""Merges one connection's stream and lists into a `RegionState`. This is the CPU-heavy part of following Nomad."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from dashboard.facts import Fact, LogTail
from dashboard.sources.nomad import failures, snapshot, wire
from dashboard.sources.nomad.allocations import OUTCOMES
from dashboard.sources.nomad.lookups import LookupAnswer
from dashboard.sources.nomad.region import RegionState
from dashboard.sources.nomad.snapshot import JobKey, Snapshot

NODE_REVIEW_EVERY = 0.4
WORDED_AT_ONCE = 100
Item = list[wire.Event] | Snapshot | LookupAnswer | LogTail


class IntakeResult(NamedTuple):
    facts: list[Fact]
    earlier_failures: list[wire.NomadAllocation]  # These failures were not seen on the stream as they happened.


class Intake:
    def __init__(self, *, complete_view: bool) -> None:
        self.region = RegionState(complete_view=complete_view)
        self.region.cluster.node_review_every = NODE_REVIEW_EVERY
        self.region.cluster.worded_at_once = WORDED_AT_ONCE
        self.region.cluster.some_unseen = not complete_view
        self.snapshot_indexes: dict[
            str, int
        ] = {}  # The first snapshot already covers each topic's events up to this index.
        self.listed_index = 0
        self.listed_failures: set[str] = set()
        # While the lists are being read, this collects the keys of the objects that the stream changes.
        self.newer: set[str | JobKey] | None = None

    def process(self, items: Iterable[Item], now: float | None) -> IntakeResult:
        """Applies the items and returns their facts.

        `now` is None while older events may still be queued, so that those keep their own times.
        """
        result, region = IntakeResult([], []), self.region
        for item in items:
            if isinstance(item, list):
                self.apply(item, result)
            elif isinstance(item, Snapshot):
                self.merge(item, result)
            elif isinstance(item, LookupAnswer):
                region.apply_answer(item)
            else:
                result.facts.append(item)
        region.now = max(region.now, now or 0)
        result.facts.extend(region.flush_facts())
        return result

    def apply(self, events: list[wire.Event], result: IntakeResult) -> None:
        if self.newer is not None:
            self.newer.update(map(snapshot.subject_of, events))
        news = [event for event in events if event.Index > self.snapshot_indexes.get(event.Topic, 0)]
        self.region.apply(news)
        result.facts.extend(self.region.flush_facts(review=False))
        if len(news) < len(events):
            self.past_failures(
                [event for event in events if event.Index <= self.snapshot_indexes.get(event.Topic, 0)], result
            )

    def past_failures(self, events: list[wire.Event], result: IntakeResult) -> None:
        """Reports failures that are still in Nomad's event buffer but were garbage-collected before the snapshot."""
        past = RegionState(complete_view=False)
        for event in events:
            allocation = event.Payload.allocation
            if allocation and allocation.ID not in self.listed_failures and failures.is_failure(allocation):
                past.set_allocation(allocation)
                result.earlier_failures.append(allocation)
        result.facts.extend(past.flush_facts())

    def merge(self, lists: Snapshot, result: IntakeResult) -> None:
        self.region.now = max(self.region.now, lists.time)
        snapshot.merge(self.region, lists, self.newer or (), self.listed_index)
        failed = [
            row
            for row in lists.allocations
            if row.ClientStatus in OUTCOMES and row.ModifyIndex > self.listed_index and failures.is_failure(row)
        ]
        if not self.snapshot_indexes:
            self.snapshot_indexes, self.listed_failures = lists.indexes, {row.ID for row in failed}
        self.newer, self.listed_index = None, lists.indexes["Allocation"]
        result.earlier_failures.extend(failed)
        stops = tuple(
            (evaluation.Namespace, evaluation.JobID, evaluation.CreateTime * wire.NANO)
            for evaluation in lists.evaluations
            if evaluation.TriggeredBy == "job-deregister"
        )
        result.facts.extend([*self.region.flush_facts(), replace(self.region.census(), stops=stops)])

    def specs(self) -> dict[JobKey, wire.Job]:
        """Returns the known job specs. It reads a copy, because another thread may be in `process`."""
        return {key: spec for key, job in self.region.jobs.copy().items() if (spec := job.spec)}
