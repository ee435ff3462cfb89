"""The home page."""

from collections import Counter

from django.db.models import QuerySet, Sum

from dashboard.facts import Verdict
from dashboard.ledger import queries
from dashboard.ledger.models import Tally, WaitRecord
from dashboard.ledger.search import find_work, is_url, matching
from dashboard.ledger.timeline import RANKS
from dashboard.limits.queue_positions import explained
from dashboard.web.pages import Context, PageRequest, live_page, paged

FILTERS = {"reason": "reason", "pool": "pool", "namespace": "work__namespace", "job": "work__job"}


@live_page("waiting", "ledger")
def waiting(visit: PageRequest) -> Context:
    search = visit.text("q")
    waits = paged(chosen_waits(visit).order_by(*queries.URGENT_FIRST), visit)
    context: Context = {
        "waits": waits._replace(rows=explained(waits.rows)),
        "filtered": any(map(visit.text, ("q", "verdict", *FILTERS))),
        "unsure": [source for source in visit.chosen_sources if source.stale],
        **totals(visit),
    }
    if search and (is_url(search) or not waits.rows):
        context["works"] = works = list(find_work(search)[:20])
        if is_url(search) and len(works) == 1:
            context["redirect"] = works[0].get_absolute_url()
    return context


def chosen_waits(visit: PageRequest) -> QuerySet[WaitRecord]:
    waits = queries.open_waits().filter(**{field: visit.text(n) for n, field in FILTERS.items() if visit.text(n)})
    if visit.text("source"):
        waits = waits.filter(source__in=visit.chosen_sources)
    if visit.text("verdict") in RANKS:
        waits = waits.filter(rank=RANKS[Verdict(visit.text("verdict"))])
    if is_url(search := visit.text("q")):
        return waits.filter(work__in=find_work(search))
    return waits.filter(matching(search, "work__"))


def totals(visit: PageRequest) -> Context:
    tallies = Tally.objects.filter(source__in=visit.chosen_sources)
    pools = sorted(filter(None, tallies.values_list("pool", flat=True).distinct()))
    if visit.text("pool"):
        tallies = tallies.filter(pool=visit.text("pool"))
    by_verdict = dict.fromkeys(map(str, Verdict), 0)
    by_reason: Counter[str] = Counter()
    for reason, verdict, copies in tallies.values_list("reason", "verdict").annotate(Sum("copies")):
        by_verdict[verdict] += copies
        if visit.text("verdict") in ("", verdict):
            by_reason[reason] += copies
    return {"verdicts": by_verdict, "reasons": by_reason.most_common(), "pools": pools}
