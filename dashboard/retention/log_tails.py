"""Stores the ends of failures' logs, and keeps their total size within the allowance."""

import time
from collections.abc import Collection, Sequence

from django.db.models import QuerySet, Sum

from dashboard.facts import LOG_TAIL_BYTES, LogTail
from dashboard.ledger import bulk
from dashboard.ledger.models import Source
from dashboard.retention.failure_writer import LONGEST_TEXT, truncated
from dashboard.retention.log_text import searchable_copy
from dashboard.retention.models import FailureRecord, LogAllowance, Tail

MB = 2**20
MOST_TAILS = 32  # One failure keeps at most this many tails.
RETRY_FOR = 3600  # A tail that could not be fetched is tried again for this many seconds.
OVER_ALLOWANCE = "It was deleted to keep all log tails within their total size."


def end_of(text: str) -> bytes:
    end = bulk.storable(text[-LOG_TAIL_BYTES:]).encode(errors="replace")[-LOG_TAIL_BYTES:]
    return end.decode(errors="ignore").encode()


def write(source: Source, stated: Sequence[LogTail]) -> bool:
    """Stores the tails, and says whether anything changed. The caller holds the source's lock."""
    failures = FailureRecord.objects.filter(
        source=source, allocation__in={truncated(fact.allocation) for fact in stated}
    )
    ids = dict(failures.values_list("allocation", "id"))
    table = bulk.Table(Tail, fixed=("failure_id", "task", "stream", "first_tried_at", "discarded"))
    kept: dict[int, dict[tuple[str, str], Tail]] = {pk: {} for pk in ids.values()}
    for row in table.track(Tail.objects.filter(failure__in=kept)):
        kept[row.failure_id][row.task, row.stream] = row
    for fact in stated:
        if (pk := ids.get(truncated(fact.allocation))) is None:
            continue
        task, stream = key = truncated(fact.task), truncated(fact.stream)
        if key in kept[pk]:
            restate(kept[pk][key], fact)
        elif len(kept[pk]) < MOST_TAILS:
            row = Tail(failure_id=pk, task=task, stream=stream, first_tried_at=time.time())
            row.missing = truncated(fact.missing, LONGEST_TEXT)
            restate(kept[pk].setdefault(key, table.add(row)), fact)
    return bool(table.save())


def restate(row: Tail, fact: LogTail) -> None:
    if row.discarded:
        return
    if fact.text:
        end = end_of(fact.text)
        row.text, row.size, row.missing = end.decode(), len(end), ""
        row.searchable = searchable_copy(row.text)
    elif row.missing:
        row.missing = truncated(fact.missing, LONGEST_TEXT)


def settled(source: Source, allocations: Collection[str]) -> set[str]:
    """Returns the allocations that have tails, of which none is worth another attempt to fetch."""
    tried, worth_trying, since = set(), set(), time.time() - RETRY_FOR
    for keys in bulk.batches([truncated(key) for key in allocations]):
        tails = Tail.objects.filter(failure__source=source, failure__allocation__in=keys)
        for key, missing, discarded, at in tails.values_list(
            "failure__allocation", "missing", "discarded", "first_tried_at"
        ):
            tried.add(key)
            if missing and not discarded and at > since:
                worth_trying.add(key)
    done = tried - worth_trying
    return {key for key in allocations if truncated(key) in done}


def size_of(tails: QuerySet[Tail]) -> int:
    return tails.aggregate(total=Sum("size"))["total"] or 0


def allowance() -> LogAllowance:
    return LogAllowance.objects.filter(pk=1).first() or LogAllowance(pk=1)


def surplus(going: Collection[QuerySet[FailureRecord]] = (), megabytes: int | None = None) -> list[int]:
    """Returns the ids of the oldest unpinned tails that exceed the allowance once the failures in `going` are gone.

    `megabytes` tries another allowance than the stored one.
    """
    staying = Tail.objects.filter(size__gt=0)
    for failures in going:
        staying = staying.exclude(failure__in=failures)
    excess = size_of(staying) - (allowance().megabytes if megabytes is None else megabytes) * MB
    if excess <= 0:
        return []
    ids = []
    oldest_first = staying.filter(failure__pinned=False).order_by("failure__failed_at", "id")
    for pk, size in oldest_first.values_list("id", "size"):
        ids.append(pk)
        if (excess := excess - size) <= 0:
            break
    return ids


def discard(tails: QuerySet[Tail], why: str) -> int:
    """Empties the tails. Their rows stay to say why, and so that the same text is not fetched again."""
    return tails.filter(discarded=False).update(text="", searchable=None, size=0, discarded=True, missing=why)
