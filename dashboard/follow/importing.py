"""Loads a saved stream as a frozen source."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

from dashboard.common import live
from dashboard.facts import Allocation, Census, Fact, Node, Queue
from dashboard.follow.forking import forked
from dashboard.ingest import ingest
from dashboard.ledger.bulk import BATCH
from dashboard.ledger.models import Source
from dashboard.ledger.sources import NameTaken
from dashboard.sources.base import Import, SourceError
from dashboard.wording import counted


def without_repeats(reader: Import, lines: Iterable[bytes], imported_until: float) -> Iterator[list[Fact]]:
    """Yields a stream's facts without storing a wait twice.

    For the time that an earlier import covers, it yields only the state at the end of that time.
    """
    still_open: dict[object, Fact] = {}
    for facts in reader.read(lines):
        if reader.now > imported_until:
            yield [*still_open.values(), *facts]
            still_open.clear()
            continue
        passed: list[Fact] = []
        for fact in facts:
            if isinstance(fact, Census):
                passed += still_open.values()
            if isinstance(fact, Queue):
                still_open[fact.work] = fact
                if not fact.waits:
                    del still_open[fact.work]
            elif isinstance(fact, Node) or (isinstance(fact, Allocation) and fact.ended_at is None):
                still_open[fact.key] = fact
            else:
                still_open.pop(fact.key if isinstance(fact, Allocation) else None, None)
                passed.append(fact)
        yield passed


class ImportBatch(NamedTuple):
    facts: list[Fact]
    now: float
    detail: str


def store(name: str, kind: str, batch: ImportBatch) -> None:
    source, _ = Source.objects.get_or_create(name=name, defaults={"kind": kind, "frozen_at": batch.now})
    now = max(batch.now, source.now)
    Source.objects.filter(pk=source.pk).update(frozen_at=now, last_heard_at=now, reported_detail=batch.detail)
    ingest(source.pk, batch.facts)


def import_stream(name: str, kind: str, reader: Import, lines: Iterable[bytes], *, fork: bool = False) -> Source:
    """Imports a stream. Nothing is stored until the input proves to be one, and what was read before an error stays.

    With `fork` a second process does the writing, which is safe only while this one has no other thread.
    """
    existing = Source.objects.filter(name=name).first()
    if existing and (existing.frozen_at is None or existing.kind != kind):
        raise NameTaken(f"The source {name} exists and is not an import of this kind. Choose another name.")
    pending: list[Fact] = []
    store_here = partial(store, name, kind)
    with forked(store_here) if fork else nullcontext(store_here) as write:

        def flush(detail: str) -> None:
            batch = ImportBatch(pending.copy(), reader.now, detail)
            pending.clear()
            write(batch)

        try:
            for facts in without_repeats(reader, lines, existing.now) if existing else reader.read(lines):
                pending += facts
                if len(pending) >= BATCH * 4:
                    flush("The import has not finished.")
        except (SourceError, OSError, EOFError):
            if pending:
                flush("The import stopped early, so this picture is incomplete.")
            raise
        skipped = f"{counted(reader.skipped, 'malformed event')} skipped." if reader.skipped else ""
        flush(f"{skipped} {getattr(reader, 'caveat', '')}".strip())
    live.publish("sources")
    return Source.objects.get(name=name)
