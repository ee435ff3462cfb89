"""Writes `SourceChange` rows."""

import time
from collections.abc import Iterable

from dashboard import facts
from dashboard.ledger import bulk
from dashboard.ledger.models import Source, SourceChange
from dashboard.ledger.models.work import digest_of
from dashboard.wording import listed

SHORTEST_SILENCE = 10  # A shorter one is only a reconnection.


def write_versions(source: Source, works: Iterable[facts.Work]) -> None:
    versions = {(fact.work.namespace, fact.work.job, fact.version) for fact in works if fact.version}
    bulk.execute(
        f'INSERT INTO {SourceChange._meta.db_table} (source_id, "key", "time", namespace, job, "text") '
        "VALUES (%s, %s, %s, %s, %s, %s) ON CONFLICT DO NOTHING",
        [
            (
                source.pk,
                digest_of(facts.WorkKey(namespace, job, str(each.number))),
                each.time,
                namespace,
                job,
                described(each),
            )
            for namespace, job, each in versions
        ],
    )


def described(version: facts.JobVersion) -> str:
    if version.scaled:
        groups = [f"{name} from {before:,} to {after:,}" for name, before, after in version.scaled]
        return f"scaled {listed(groups)} in version {version.number}"
    return f"was updated to version {version.number}" if version.number else "was submitted"


def silent_since(source: Source) -> float | None:
    """Returns the time from which a stale source's data is in doubt, or None if it is not stale or never had any."""
    if not source.stale or source.last_heard_at is None:
        return None
    return source.last_heard_at + (0 if source.followed else source.stale_after or 0)


def end_silence(source: Source) -> None:
    """Records how long the source was stale, if it was. Call this before marking it as heard from."""
    since, now = silent_since(source), time.time()
    if since is not None and now - (source.last_heard_at or now) >= (SHORTEST_SILENCE if source.followed else 0):
        silence = SourceChange(source=source, key=0, time=since, until=now)
        SourceChange.objects.bulk_create([silence], ignore_conflicts=True)
