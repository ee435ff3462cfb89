"""Changes the verdicts of stored waits for reasons that their source does not know, and keeps the totals in step."""

from collections.abc import Callable, Sequence

from dashboard.common import live
from dashboard.facts import Verdict
from dashboard.ledger import bulk, group_tallies, tallies
from dashboard.ledger.models import Source, WaitRecord, WorkRecord
from dashboard.ledger.sources import locked
from dashboard.ledger.timeline import RANKS


def set_verdict(wait: WaitRecord, own: Verdict, node_within: int | None, now: float) -> None:
    """Gives a wait its own verdict, unless an autoscaler still has time to add the node that would relieve it."""
    wait.node_expected_by = None if node_within is None or own is Verdict.CLEARS else wait.since + node_within
    verdict = Verdict.CLEARS if now < (wait.node_expected_by or 0) else own
    wait.verdict, wait.rank = verdict.value, RANKS[verdict]
    wait.own_verdict = "" if verdict is own else own.value


def restate(source: Source, ids: Sequence[int], change: Callable[[list[WaitRecord]], None]) -> None:
    """Lets `change` edit those of the waits that are still open, a short batch at a time, and saves them."""
    for some in bulk.batches(ids, bulk.SHORT_BATCH):
        with locked(source.pk):
            chosen, table = set(some), bulk.Table(WaitRecord, fixed=())
            works = WorkRecord.objects.filter(pk__in=WaitRecord.objects.filter(pk__in=some).values("work")).in_bulk()
            # The totals by group count works, so they need every open wait of each.
            rows = table.track(WaitRecord.objects.filter(work__in=works, ended_at=None))
            before, groups_before = tallies.of_waits(rows), group_tallies.of_waits(rows, works)
            change([row for row in rows if row.pk in chosen])
            tallies.adjust_waits(source, before, tallies.of_waits(rows))
            group_tallies.adjust(source, groups_before, group_tallies.of_waits(rows, works))
            table.save()
            live.publish("ledger")
