"""Ends pushed allocations whose client has died. The end is only presumed: one that is sent later replaces it."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from django.db.models import Exists, OuterRef, Q

from dashboard.follow import pushing
from dashboard.ledger import sources
from dashboard.ledger.bulk import batches
from dashboard.ledger.models import AllocationRecord, Source
from dashboard.ledger.transactions import bulk_batch
from dashboard.limits.models import DAY, Ticket, TicketEnding
from dashboard.sources.pushed.allocations import presumed_end
from dashboard.sources.pushed.events import Push, WorkEvent

GRACE = 60  # A client that only lost touch has a second `ttl` and this many seconds to ask again.
AFTER_WORK = 600  # A client may still be cleaning up when its server calls the work ended.


def end_orphans(now: float) -> None:
    ends: dict[int, list[WorkEvent]] = defaultdict(list)
    for row, time in orphans(now):
        name = row.key.removesuffix(f"~{row.work.digest:x}")  # This recovers the name that the sender used.
        ends[row.source_id].append(presumed_end(row.work.key, time, name, row.node.key))
    for source_id, events in ends.items():
        for batch in batches(events, pushing.PART):
            with suppress(Source.DoesNotExist), bulk_batch(), sources.locked(source_id) as source:
                pushing.apply(source, Push(works=list(batch)))


def orphans(now: float) -> Iterator[tuple[AllocationRecord, float]]:
    """Yields each orphaned allocation, with the time at which it is presumed to have ended."""
    pushed = [source.pk for source in Source.objects.all() if source.pushed]
    if not pushed:
        return
    at_gate = Ticket.objects.filter(source=OuterRef("source"), allocation=OuterRef("key"), closed_at=None)
    without_ticket = AllocationRecord.objects.filter(~Exists(at_gate), source__in=pushed, ended_at=None)
    without_ticket = without_ticket.select_related("work", "node")
    for row in without_ticket.filter(work__ended_at__lt=now - AFTER_WORK):
        yield row, row.work.ended_at or now

    silent = dict(expired_clients(now))
    for keys in batches([key for _, key in silent]):
        for row in without_ticket.filter(key__in=keys):
            if time := silent.get((row.source_id, row.key)):
                yield row, time


def expired_clients(now: float) -> Iterator[tuple[tuple[int, str], float]]:
    """Yields the source and allocation of each client that gave a `ttl` and stopped asking, with when it ran out."""
    recent = Q(closed_at__gt=now - 3 * DAY) | Q(asked_at__gt=now - 3 * DAY)
    later = Ticket.objects.filter(source=OuterRef("source"), allocation=OuterRef("allocation"), pk__gt=OuterRef("pk"))
    slotless = Ticket.objects.filter(
        ending__in=(TicketEnding.LAPSED, TicketEnding.BYPASSED, TicketEnding.FREED), placed=True
    )
    for ticket in slotless.filter(recent, ~Exists(later), ttl__isnull=False):
        if not (ticket.ttl and ticket.closed_at):
            continue
        # A client that left the queue and never asked again may be running all the same.
        goes_on_asking = ticket.asked_at >= ticket.closed_at
        ran_out = ticket.asked_at + ticket.ttl if goes_on_asking else ticket.closed_at
        if (goes_on_asking or ticket.ending == TicketEnding.LAPSED) and ran_out + ticket.ttl + GRACE < now:
            yield (ticket.source_id, ticket.allocation), ran_out
