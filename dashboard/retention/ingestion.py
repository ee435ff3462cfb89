"""Keeps failures and log tails as facts are ingested, and lets people pin a failure or delete its logs."""

from collections.abc import Collection, Sequence

from dashboard import facts
from dashboard.common import live
from dashboard.facts import Fact
from dashboard.ledger import sources
from dashboard.ledger.models import Source
from dashboard.retention import failure_writer, log_tails
from dashboard.retention.expired_facts import without_expired
from dashboard.retention.models import FailureRecord, Tail


def unexpired(source: Source, stated: Sequence[Fact]) -> Sequence[Fact]:
    """Leaves out the facts that are past the ledger's retention. Failures have their own rules, applied by `keep`."""
    return without_expired(source, stated)


def keep(source: Source, stated: Sequence[Fact]) -> list[FailureRecord]:
    """Stores the failures and log tails among the facts, and returns the failures that are new.

    The caller holds the source's lock, and has written the ledger.
    """
    histories = [fact for fact in stated if isinstance(fact, facts.History)]
    new: list[FailureRecord] = []
    changed = bool(histories) and failure_writer.retract(source, histories)
    if nodes := {fact.key for fact in stated if isinstance(fact, facts.Node)}:
        changed |= failure_writer.follow_nodes(source, nodes)
    if children := [fact for fact in stated if isinstance(fact, facts.Work) and fact.parent]:
        changed |= failure_writer.follow_parents(source, children)
    if failures := [fact for fact in stated if isinstance(fact, facts.Failure)]:
        new, written = failure_writer.write(source, failures, {history.work for history in histories})
        changed |= written
    if source.keep_logs and (logs := [fact for fact in stated if isinstance(fact, facts.LogTail)]):
        changed |= log_tails.write(source, logs)
    if changed:
        live.publish("failures")
    return new


def kept_logs(source: Source, allocations: Collection[str]) -> set[str]:
    """Returns those of the failed allocations whose log tails need not be fetched."""
    return log_tails.settled(source, allocations) if source.keep_logs else set(allocations)


def pin(failure: FailureRecord, *, pinned: bool) -> bool:
    """Pins or unpins the failure, and returns False if a sweep deleted it first.

    The lock keeps a sweep from deleting it just afterwards.
    """
    with sources.locked(failure.source_id):
        failure.pinned = pinned
        live.publish("failures")
        return FailureRecord.objects.filter(pk=failure.pk).update(pinned=pinned) > 0


def discard_logs(failure: FailureRecord, who: str) -> None:
    with sources.locked(failure.source_id):
        log_tails.discard(Tail.objects.filter(failure=failure), f"It was deleted by {who}.")
        live.publish("failures")
