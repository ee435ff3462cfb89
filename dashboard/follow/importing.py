"""Loads a saved stream as a frozen source."""

from collections.abc import Iterable, Iterator

from dashboard import live
from dashboard.facts import Allocation, Census, Fact, Node, Queue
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


def import_stream(name: str, kind: str, reader: Import, lines: Iterable[bytes]) -> Source:
    """Nothing is stored until the input has shown itself to be such a stream. What was read before an error stays."""
    existing = Source.objects.filter(name=name).first()
    if existing and (existing.frozen_at is None or existing.kind != kind):
        raise NameTaken(f"The source {name} exists and is not an import of this kind. Choose another name.")
    pending: list[Fact] = []

    def flush(detail: str) -> Source:
        source, _ = Source.objects.get_or_create(name=name, defaults={"kind": kind, "frozen_at": reader.now})
        now = max(reader.now, source.now)
        Source.objects.filter(pk=source.pk).update(frozen_at=now, last_heard_at=now, reported_detail=detail)
        ingest(source.pk, pending)
        pending.clear()
        return source

    try:
        for facts in unrepeated(reader, lines, existing.now) if existing else reader.read(lines):
            pending += facts
            if len(pending) >= BATCH * 4:
                flush("The import has not finished.")
    except (SourceError, OSError, EOFError):
        if pending:
            flush("The import stopped early, so this picture is incomplete.")
        raise
    source = flush(f"{counted(reader.skipped, 'malformed event')} skipped." if reader.skipped else "")
    live.wake("sources")
    return source
