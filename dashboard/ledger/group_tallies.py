"""Keeps the totals of open waits by namespace and parent job, by comparing a batch's rows before and after."""

from collections import Counter
from collections.abc import Iterable, Mapping
from hashlib import blake2b
from typing import NamedTuple

import msgspec

from dashboard.ledger import bulk
from dashboard.ledger.models import GroupTally, Source, WaitRecord, WorkRecord


class WaitGroup(NamedTuple):
    namespace: str
    parent: str
    name: str
    pool: str
    reason: str
    verdict: str


class GroupSums(NamedTuple):
    works: Counter[WaitGroup]
    copies: Counter[WaitGroup]


def hashed(*parts: object) -> int:
    return int.from_bytes(blake2b(msgspec.json.encode(parts), digest_size=8).digest(), signed=True)


def family_of(source_id: int, namespace: str, parent: str, name: str) -> int:
    """Returns a number that the same task group of all a job's dispatches shares, or 0 for work with no parent."""
    return hashed(source_id, namespace, parent, name) if parent else 0


def of_waits(rows: Iterable[WaitRecord], works: Mapping[int, WorkRecord]) -> GroupSums:
    """Sums the open waits. They must include all of each work's, so that a work on several nodes counts once."""
    members: set[tuple[WaitGroup, int]] = set()
    copies: Counter[WaitGroup] = Counter()
    for wait in rows:
        if wait.ended_at is None:
            work = works[wait.work_id]
            name = work.name if work.parent else ""
            group = WaitGroup(work.namespace, work.parent, name, wait.pool, wait.reason, wait.verdict)
            members.add((group, wait.work_id))
            copies[group] += wait.count
    return GroupSums(Counter(group for group, _ in members), copies)


def mark_families(rows: Iterable[WaitRecord], works: Mapping[int, WorkRecord]) -> None:
    """Gives open waits the family of their work, whose parent may be learned after they began."""
    for wait in rows:
        if wait.ended_at is None:
            work = works[wait.work_id]
            wait.family = family_of(work.source_id, work.namespace, work.parent, work.name)


def adjust(source: Source, before: GroupSums, after: GroupSums) -> None:
    changed = {
        hashed(*group): group
        for group in before.works.keys() | after.works.keys()
        if (before.works[group], before.copies[group]) != (after.works[group], after.copies[group])
    }
    if not changed:
        return
    table = bulk.Table(GroupTally, fixed=("source_id", "key", "family", *WaitGroup._fields))
    stored = {row.key: row for row in table.track(GroupTally.objects.filter(source=source, key__in=changed))}
    for key, group in changed.items():
        row = stored.get(key) or table.add(
            GroupTally(source_id=source.pk, key=key, family=family_of(source.pk, *group[:3]), **group._asdict())
        )
        row.works += after.works[group] - before.works[group]
        row.copies += after.copies[group] - before.copies[group]
    table.drop([row for row in table.rows() if not row.works])
    table.save()
