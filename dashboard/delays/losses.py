"""Keeps the queue depth roll-ups (`Depth`) in step with the ledger's waits."""

import time
from collections import defaultdict
from collections.abc import Iterator
from hashlib import blake2b
from typing import Any

import msgspec

from dashboard.delays.models import KEPT_FOR, Depth, Loss
from dashboard.delays.samples import horizon
from dashboard.ledger import bulk, counts, sampling
from dashboard.ledger.models import Source, WaitRecord

PRESENT = 0  # A `Depth` row with this span holds the number of copies that are waiting now.
# Such a row has this start, which is after any window's, so one index range finds it together with the changes.
LAST = 2**62
ALL_JOBS = "*"  # A `Depth` row that sums a namespace has this job. One that sums a source has none.
NEEDED = ("pool", "reason", *counts.COLUMNS)
OF_WORK = ("work__namespace", "work__job", "work__parent")
Names = tuple[str, str, str, str]  # The parts are a pool, a reason, a namespace and a job.


def hashed(value: object) -> int:
    return int.from_bytes(blake2b(msgspec.json.encode(value), digest_size=4).digest())


def digests_of(job: str) -> tuple[int, int]:
    """Returns the lowest and highest digest that this job's rows can have."""
    first = (hashed(job) - 2**31) << 32
    return first, first + 2**32 - 1


def digest_of(names: Names, *, by_job: bool) -> int:
    """Hashes names that are too long to index. One job's digests are adjacent, so the same index also finds a job."""
    _, _, namespace, job = names
    return digests_of(job if by_job else namespace)[0] + hashed(names)


def loss_of(source: Source, wait: Any) -> Loss:
    now = time.time()  # A scheduler's clock may be ahead.
    return Loss(
        source_id=source.pk,
        wait_id=wait.id,
        pool=wait.pool,
        reason=wait.reason,
        namespace=wait.work__namespace,
        job=wait.work__parent or wait.work__job,
        since=min(wait.since, now),
        until=min(wait.counted_at, now),
        lost=wait.lost,
        counts_json=wait.counts_json,
        copies=wait.count if wait.ended_at is None else 0,
    )


def steps(loss: Loss) -> Iterator[tuple[float, float]]:
    """Yields each time at which the number waiting changed, and the change."""
    if loss.counts_json:
        start = loss.since
        for until, copies in counts.decode(loss.counts_json):
            end = min(until, loss.until)
            yield from ((start, copies), (end, -copies))
            start = end
    elif loss.until - loss.since >= counts.SHORTEST_WAIT:
        mean = loss.lost / (loss.until - loss.since)
        yield from ((loss.since, mean), (loss.until, -mean))
    if loss.copies:
        yield loss.until, loss.copies


def catch_up(source: Source) -> None:
    """Applies one batch of changed or deleted waits to `Depth`. The caller holds the source's lock."""
    waits = sampling.take(source, WaitRecord, *NEEDED, *OF_WORK)
    new = [loss_of(source, wait) for wait in waits]
    old = list(Loss.objects.filter(wait__in=[wait.id for wait in waits]))
    old += Loss.objects.filter(source=source, wait=None)[: sampling.batch_size()]
    Loss.objects.filter(pk__in=[loss.pk for loss in old]).delete()
    bulk.insert(Loss, new)
    # A wait that was deleted for its age stays counted. One that was deleted sooner was corrected by later facts.
    oldest = horizon(source)
    withdrawn = [loss for loss in old if loss.wait_id or loss.copies or loss.until >= oldest]
    save(source, [(loss, -1) for loss in withdrawn] + [(loss, 1) for loss in new])


def net_steps(signed: list[tuple[Loss, int]]) -> dict[Names, defaultdict[float, float]]:
    """Sums the changes at each time, so that those which a wait had before cancel. `LAST` has the present number."""
    sums: dict[Names, defaultdict[float, float]] = defaultdict(lambda: defaultdict(float))
    for loss, sign in signed:
        net = sums[loss.pool, loss.reason, loss.namespace, loss.job]
        for when, step in (*steps(loss), (LAST, loss.copies)):
            net[when] += sign * step
    return sums


def save(source: Source, signed: list[tuple[Loss, int]]) -> None:
    changes: defaultdict[tuple[bool, Names], dict[tuple[int, int], tuple[float, float]]] = defaultdict(dict)
    oldest = [(span, source.now - seconds) for span, seconds in KEPT_FOR.items()]
    for names, net in net_steps(signed).items():
        deltas: list[tuple[tuple[int, int], float, float]] = [((PRESENT, LAST), net.pop(LAST), 0)]
        deltas += [
            ((span, int(when // span * span)), step, step * (when % span))
            for when, step in net.items()
            if step
            for span, first in oldest
            if when >= first
        ]
        of_source, of_namespace = changes[False, (*names[:2], "", "")], changes[False, (*names[:3], ALL_JOBS)]
        for rows in (of_source, of_namespace, changes[True, names]):
            for period, change, weighted_change in deltas:
                before = rows.get(period, (0, 0))
                rows[period] = before[0] + change, before[1] + weighted_change
    values, decreased = [], []
    for (by_job, names), rows in changes.items():
        digest = digest_of(names, by_job=by_job)
        values += [(source.pk, by_job, *period, digest, *names, *sums) for period, sums in rows.items() if any(sums)]
        decreased += [digest] if rows[PRESENT, LAST][0] < 0 else []
    columns = bulk.columns_of(Depth)
    bulk.execute(
        f"INSERT INTO {Depth._meta.db_table} AS old ({', '.join(columns)}) VALUES ({', '.join(['%s'] * len(columns))}) "
        "ON CONFLICT (source_id, span, by_job, start, digest) "
        "DO UPDATE SET change = old.change + excluded.change, moment = old.moment + excluded.moment",
        values,
    )
    present = Depth.objects.filter(source=source, span=PRESENT, by_job__in=[False, True], start=LAST)
    present.filter(digest__in=decreased, change=0).delete()
