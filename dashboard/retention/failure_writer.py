"""Writes failures, under their source's lock and with a fixed number of queries."""

from collections.abc import Collection, Iterable, Sequence
from math import inf
from operator import attrgetter
from typing import NamedTuple

from dashboard import facts
from dashboard.facts import TaskEvent, WorkKey
from dashboard.ledger import bulk, node_history
from dashboard.ledger.models import AllocationRecord, NodeRecord, Source, WorkRecord
from dashboard.ledger.models.work import digest_of
from dashboard.retention.likeness import likeness_of
from dashboard.retention.models import LONGEST_NAME, FailureRecord
from dashboard.retention.rules import RetentionPolicy
from dashboard.wording import clipped

LONGEST_TEXT = 4000
MOST_EVENTS = 200
FIXED = ("source_id", "allocation", "pinned", "namespace", "job", "name", "work_digest", "circumstances_json")


def truncated(text: str, most: int = LONGEST_NAME) -> str:
    return bulk.storable(clipped(text, most))


def number(value: int | None) -> int | None:
    """Returns the value, or None if it does not fit a 64-bit column."""
    return value if value is not None and -(2**63) <= value < 2**63 else None


def blank(source: Source, fact: facts.Failure) -> FailureRecord:
    namespace, job, name = map(truncated, fact.work)
    return FailureRecord(
        source_id=source.pk,
        allocation=truncated(fact.allocation),
        namespace=namespace,
        job=job,
        name=name,
        work_digest=digest_of(fact.work),
        failed_at=fact.time,
    )


def write(
    source: Source, stated: Sequence[facts.Failure], replaced: Collection[WorkKey]
) -> tuple[list[FailureRecord], bool]:
    """Stores the failures, and returns those that are new and whether anything changed.

    For a work in `replaced`, the stated task events replace the stored ones. For others they are merged.
    """
    table = bulk.Table(FailureRecord, fixed=FIXED)
    keys = {truncated(fact.allocation) for fact in stated}
    rows = {
        row.allocation: row for row in table.track(FailureRecord.objects.filter(source=source, allocation__in=keys))
    }
    for fact in stated:
        key = truncated(fact.allocation)
        if key not in rows:
            rows[key] = table.add(blank(source, fact))
        if rows[key].work_digest == digest_of(fact.work):  # As in the ledger, a key belongs to its first work.
            restate(rows[key], fact, whole=fact.work in replaced)
    describe(source, rows.values())
    policy, now = RetentionPolicy(source), source.now
    table.drop([row for row in table.new if policy.expiry_of(row) <= now])
    return table.new, bool(table.save())


def restate(row: FailureRecord, fact: facts.Failure, *, whole: bool) -> None:
    """Updates a stored failure from a fact about it."""
    row.failed_at, row.cause, row.task = fact.time, truncated(fact.cause, LONGEST_TEXT), truncated(fact.task)
    row.exit_code, row.signal, row.out_of_memory = number(fact.exit_code), number(fact.signal), fact.out_of_memory
    row.node_key = truncated(fact.node) or row.node_key
    row.replacement = truncated(fact.replacement) or row.replacement
    told = [
        TaskEvent(event.time, truncated(event.task), truncated(event.type), truncated(event.message, LONGEST_TEXT))
        for event in fact.events
    ]
    # Nomad remembers only a task's last ten events, so an earlier statement may hold some that this one has lost.
    known = set(told)
    earlier = [] if whole else [event for event in row.events if event not in known]
    row.events_json = bulk.encoded(sorted(earlier + told, key=attrgetter("time"))[-MOST_EVENTS:])


def describe(source: Source, rows: Collection[FailureRecord]) -> None:
    """Copies into the failures what the ledger knows of their nodes, works and allocations."""
    nodes = names_of(source, {row.node_key for row in rows})
    works = WorkRecord.objects.filter(source=source, digest__in={row.work_digest for row in rows})
    parents = dict(works.values_list("digest", "parent"))
    placed = AllocationRecord.objects.filter(source=source, key__in=[row.allocation for row in rows])
    began = {key: min(at, wanted or at) for key, wanted, at in placed.values_list("key", "wanted_at", "placed_at")}
    for row in rows:
        node = nodes.get(row.node_key)
        row.node, row.pool = node.at(row.failed_at) if node else (row.node or row.node_key, row.pool)
        row.parent = truncated(parents.get(row.work_digest) or row.parent)
        row.likeness = likeness_of(row)
        if not row.circumstances_json:
            row.began_at = min(began.get(row.allocation, row.failed_at), row.failed_at)


class NodeNames(NamedTuple):
    name: str
    pool: str
    earlier_json: str | None

    def at(self, time: float) -> tuple[str, str]:
        """Returns the node's name, and the pool that it had at that time."""
        pool = node_history.pool_at(node_history.setups_in(self.earlier_json), self.pool, time)
        return truncated(self.name), truncated(pool)


def names_of(source: Source, keys: Collection[str]) -> dict[str, NodeNames]:
    nodes = NodeRecord.objects.filter(source=source, key__in=keys).values_list("key", *NodeNames._fields)
    return {key: NodeNames._make(names) for key, *names in nodes}


def follow_nodes(source: Source, keys: Collection[str]) -> bool:
    """Updates the node names and pools of stored failures. A node may be described only after a failure on it."""
    on_them = FailureRecord.objects.filter(source=source, node_key__in=keys)
    copied = list(on_them.values_list("node_key", "node", "pool").distinct())
    if not copied:
        return False
    nodes = names_of(source, {key for key, _, _ in copied})
    changed = {
        key
        for key, name, pool in copied
        if key in nodes and (nodes[key].earlier_json or nodes[key].at(inf) != (name, pool))
    }
    rows = on_them.filter(node_key__in=changed).values_list("id", "node_key", "failed_at", "node", "pool")
    outdated = [(*names, pk) for pk, key, time, name, pool in rows if (names := nodes[key].at(time)) != (name, pool)]
    bulk.update(FailureRecord, ["node", "pool"], outdated)
    return bool(outdated)


def follow_parents(source: Source, stated: Iterable[facts.Work]) -> bool:
    """Gives stored failures a parent job that was learned late, so that the parent's retention rule covers them."""
    parents = {digest_of(fact.work): truncated(fact.parent) for fact in stated}
    table = bulk.Table(FailureRecord, fixed=FIXED)
    for row in table.track(FailureRecord.objects.filter(source=source, work_digest__in=parents, parent="")):
        row.parent = parents[row.work_digest]
        row.likeness = likeness_of(row)
    return bool(table.save())


def retract(source: Source, histories: Iterable[facts.History]) -> bool:
    """Deletes the unpinned failures whose allocations, by later events, succeeded or were cancelled."""
    unfailed = {
        (digest_of(history.work), fact.key)
        for history in histories
        for fact in history.facts
        if isinstance(fact, facts.Allocation) and fact.outcome in (facts.Outcome.SUCCEEDED, facts.Outcome.CANCELLED)
    }
    kept = FailureRecord.objects.filter(source=source, work_digest__in={digest for digest, _ in unfailed}, pinned=False)
    wrong = [pk for pk, digest, key in kept.values_list("id", "work_digest", "allocation") if (digest, key) in unfailed]
    for ids in bulk.batches(wrong):
        FailureRecord.objects.filter(pk__in=ids).delete()
    return bool(wrong)
