"""Leases decide which process follows which source. A lease that is not renewed passes to another."""

import time
from collections.abc import Collection

from django.db.models import Q, QuerySet

from dashboard.common import live
from dashboard.ledger import changes
from dashboard.ledger.bulk import storable
from dashboard.ledger.models import Source, SourceState
from dashboard.ledger.transactions import write_transaction

LEASE = 15
RENEW_AFTER = 4


def renew(follower: str, from_environment: Collection[str]) -> list[Source]:
    """Takes the free leases, renews its own, and returns the sources that are now this follower's."""
    now, mine = time.time(), []
    for source in Source.objects.filter(enabled=True):
        if not source.followed or (source.from_environment and source.name not in from_environment):
            continue
        row = Source.objects.filter(pk=source.pk)
        if source.follower == follower:
            fresh = source.lease_until > now + LEASE - RENEW_AFTER
            held = fresh or update(row.filter(follower=follower), lease_until=now + LEASE)
        elif not source.follower or source.lease_until < now:
            free = row.filter(Q(follower="") | Q(lease_until__lt=now))
            taken = {"follower": follower, "reported_state": SourceState.CONNECTING, "reported_detail": ""}
            held = update(free, lease_until=now + LEASE, **taken)
        else:
            held = False
        if held:
            mine.append(source)
    return mine


def update(rows: QuerySet[Source], **values: object) -> bool:
    with write_transaction(urgent=True):
        return rows.update(**values) > 0


def release(follower: str | None = None) -> None:
    """Gives up one follower's leases, or everybody's."""
    held = Source.objects.exclude(follower="")
    (held.filter(follower=follower) if follower else held).update(follower="", lease_until=time.time())


def report(source_id: int, follower: str, state: SourceState, detail: str, *, changed: bool) -> None:
    heard = {"last_heard_at": time.time()} if state is SourceState.LIVE else {}
    row = Source.objects.filter(pk=source_id, follower=follower)
    with write_transaction(urgent=True):
        if heard and (source := row.first()):
            changes.end_silence(source)
        row.update(reported_state=state, reported_detail=storable(detail), **heard)
    if changed:
        live.publish("sources")
