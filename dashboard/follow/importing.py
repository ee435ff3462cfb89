"""Loads a saved stream as a frozen source."""

from collections.abc import Iterable

from dashboard import live
from dashboard.facts import Fact
from dashboard.ingest import ingest
from dashboard.ledger.bulk import BATCH
from dashboard.ledger.models import Source
from dashboard.ledger.sources import NameTaken
from dashboard.sources.base import Import, SourceError
from dashboard.wording import counted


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
        for facts in reader.read(lines):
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
