"""The whole write path."""

from collections.abc import Sequence

from dashboard.facts import Census, Fact
from dashboard.ledger import census, sources, writer
from dashboard.ledger.bulk import batches
from dashboard.ledger.models import Source
from dashboard.limits import upkeep
from dashboard.retention import keeper


class LeaseLost(Exception):
    """Another follower has taken over the source."""


def ingest(source_id: int, facts: Sequence[Fact], follower: str | None = None) -> None:
    """Stores facts in order, a batch to a transaction, so that other writers never queue for long."""
    for batch in batches(facts):
        with sources.locked(source_id) as source:
            if follower is not None and source.follower != follower:
                raise LeaseLost
            store(source, batch)
        for fact in batch:
            if isinstance(fact, Census):
                ingest(source_id, list(census.absences(source_id, fact)), follower)


def store(source: Source, facts: Sequence[Fact]) -> None:
    """The caller holds the source's lock."""
    facts = keeper.unexpired(source, facts)
    changes = writer.write(source, facts)
    keeper.keep(source, facts)
    upkeep.follow_changes(source, changes)
