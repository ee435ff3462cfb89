"""Stores a source's facts in the ledger, keeps their failures, and lets the limits react to the changes."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from dashboard.delays import totals
from dashboard.facts import Census, Fact
from dashboard.ledger import census, sources, writer
from dashboard.ledger.bulk import BATCH, batches
from dashboard.ledger.models import Source
from dashboard.limits import reconcile, unasked
from dashboard.retention import ingestion

FOLLOWER_BATCH = 250  # The gate and the renewal of the lease may be waiting for the lock.


class LeaseLost(Exception):
    """Another follower has taken over the source."""


def ingest(source_id: int, facts: Sequence[Fact], follower: str | None = None) -> None:
    """Stores facts in order, a batch to a transaction, so that other writers never queue for long."""
    for batch in up_to_each_census(facts, FOLLOWER_BATCH if follower else BATCH):
        with sources.locked(source_id) as source:
            if follower is not None and source.follower != follower:
                raise LeaseLost
            store(source, batch)
        if isinstance(batch[-1], Census):
            ingest(source_id, list(census.absences(source_id, batch[-1])), follower)


def up_to_each_census(facts: Sequence[Fact], size: int) -> Iterator[Sequence[Fact]]:
    """Splits facts into batches. A census ends its batch, or it would close what the facts after it have opened."""
    ends = [position for position, fact in enumerate(facts, 1) if isinstance(fact, Census)]
    for start, end in pairwise([0, *ends, len(facts)]):
        yield from batches(facts[start:end], size)


def store(source: Source, facts: Sequence[Fact]) -> None:
    """Stores one batch. The caller holds the source's lock."""
    facts = ingestion.unexpired(source, facts)
    changes = writer.write(source, facts)
    if failures := ingestion.keep(source, facts):
        totals.count_failures(source, [failure.namespace for failure in failures])
    reconcile.follow_changes(source, changes)
    unasked.record(source, facts, changes.allocations)
