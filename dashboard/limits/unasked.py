"""Records a bypass for each allocation whose gate task ran and never asked, as one with a wrong `--source` does."""

import logging
import time
from collections import Counter
from collections.abc import Sequence
from functools import partial

from django.db import transaction

from dashboard.common import live
from dashboard.facts import Allocation, Fact
from dashboard.ledger.models import AllocationRecord, Source
from dashboard.limits.models import DAY, Stage, Ticket, TicketEnding
from dashboard.wording import counted, printable

log = logging.getLogger(__name__)


def record(source: Source, facts: Sequence[Fact], changed: Sequence[AllocationRecord]) -> None:
    """Takes a batch that was just stored. A task's ticket is committed before it is answered, so none is on its way."""
    since = time.time() - DAY  # The ticket of an older start may have expired.
    gated = {fact.key for fact in facts if isinstance(fact, Allocation) and fact.gated}
    started = {row.key for row in changed if row.key in gated and (row.started_at or 0) > since}
    if not (started and source.followed):
        return
    # The source is filtered in Python. In SQL, that would make SQLite scan an index of all the source's tickets.
    known = Ticket.objects.filter(allocation__in=started).values_list("allocation", "source")
    if silent := started - {key for key, source_id in known if source_id == source.pk}:
        rows = AllocationRecord.objects.filter(source=source, key__in=silent).select_related("work", "node")
        bypasses = Ticket.objects.bulk_create(map(bypass_of, rows.defer("node__shape_json", "node__notes_json")))
        live.publish("limits")
        transaction.on_commit(partial(warn, source, bypasses))


def bypass_of(allocation: AllocationRecord) -> Ticket:
    started_at = allocation.started_at or allocation.placed_at
    ticket = Ticket(
        source_id=allocation.source_id,
        work=allocation.work,
        node=allocation.node,
        allocation=allocation.key,
        pool=allocation.node.pool,
        placed=True,
        stage=Stage.CLOSED.value,
        ending=TicketEnding.BYPASSED.value,
        asked_at=started_at,
        closed_at=started_at,
        never_asked=True,
    )
    ticket.copy_from_work()
    return ticket


def warn(source: Source, bypasses: Sequence[Ticket]) -> None:
    for (namespace, job), count in Counter((ticket.namespace, ticket.job) for ticket in bypasses).items():
        log.warning(
            "%s of job %s in namespace %s ran the gate's task but never asked the gate, and started without a slot. "
            "Check that the job was injected with --source %s and a WHYWAIT_URL that its node can reach.",
            counted(count, "allocation"),
            printable(job),
            printable(namespace),
            source.name,
        )
