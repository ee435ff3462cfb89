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


def unrepeated(reader: Import, lines: Iterable[bytes], told_until: float) -> Iterator[list[Fact]]:
    """Of the time that an earlier import covers, gives only how things stood at its end, so no wait is stored twice."""
    standing: dict[object, Fact] = {}
    for facts in reader.read(lines):
        if reader.now > told_until:
            yield [*standing.values(), *facts]
            standing.clear()
            continue
        passed: list[Fact] = []
        for fact in facts:
            if isinstance(fact, Census):
                passed += standing.values()
            if isinstance(fact, Queue):
                standing[fact.work] = fact
                if not fact.waits:
                    del standing[fact.work]
            elif isinstance(fact, Node) or (isinstance(fact, Allocation) and fact.ended_at is None):
                standing[fact.key] = fact
            else:
                standing.pop(fact.key if isinstance(fact, Allocation) else None, None)
                passed.append(fact)
        yield passed


class Instalment(NamedTuple):
    facts: list[Fact]
    now: float
    detail: str


def store(name: str, kind: str, instalment: Instalment) -> None:
    source, _ = Source.objects.get_or_create(name=name, defaults={"kind": kind, "frozen_at": instalment.now})
    now = max(instalment.now, source.now)
    Source.objects.filter(pk=source.pk).update(frozen_at=now, last_heard_at=now, reported_detail=instalment.detail)
    ingest(source.pk, instalment.facts)


def import_stream(name: str, kind: str, reader: Import, lines: Iterable[bytes], *, fork: bool = False) -> Source:
    """Nothing is stored until the input has shown itself to be such a stream. What was read before an error stays.

    With `fork` a second process does the writing, which is safe only while this one has no other thread.
    """
    existing = Source.objects.filter(name=name).first()
    if existing and (existing.frozen_at is None or existing.kind != kind):
        raise NameTaken(f"The source {name} exists and is not an import of this kind. Choose another name.")
    pending: list[Fact] = []
    store_here = partial(store, name, kind)
    with forked(store_here) if fork else nullcontext(store_here) as write:

        def flush(detail: str) -> None:
            instalment = Instalment(pending.copy(), reader.now, detail)
            pending.clear()
            write(instalment)

        try:
            for facts in unrepeated(reader, lines, existing.now) if existing else reader.read(lines):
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
