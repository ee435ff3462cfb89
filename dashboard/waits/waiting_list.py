"""Reads the Waiting page's list and totals, at a cost that does not grow with the queue.

The dispatches of one job that wait for the same reason share a row, whose figures come from `GroupTally`.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from django.db.models import Exists, F, OuterRef, Q, QuerySet, Subquery, Sum

from dashboard.common.paging import ROWS, NumberedPage
from dashboard.common.viewer import Viewer
from dashboard.facts import Verdict
from dashboard.ledger import querysets
from dashboard.ledger.models import GroupTally, Source, WaitRecord, WorkRecord
from dashboard.ledger.querysets import TALLY_RANK, URGENT_FIRST, Filters
from dashboard.ledger.search import NOTHING, WorkSearch, is_url, read_search, url_problem, visible_work
from dashboard.ledger.timeline import RANKS
from dashboard.waits.queries import waits_by_id

MOST_COUNTED = 2000  # A search counts this many waits one by one, and beyond that its totals are lower bounds.
MOST_NAMESPACES = 500
MOST_WORKS, WORKS_CHECKED = 20, 200
Position = tuple[int, float, int]  # These are a wait's values of `URGENT_FIRST`, the last of which is its id.


class MatchingWait(NamedTuple):
    rank: int
    waiting_since: float
    id: int
    work: int
    family: int
    pool: str
    reason: str
    verdict: str
    copies: int


@dataclass
class DispatchGroup:
    oldest: Position
    jobs: int = 0
    copies: int = 0
    at_least: bool = False


class WaitingRow(NamedTuple):
    wait: WaitRecord  # In a group, this is the oldest.
    group: DispatchGroup | None  # This is set if the row stands for more than its wait.


class WaitingList(NamedTuple):
    waits: NumberedPage[WaitingRow]
    verdicts: dict[str, int]  # These are the waiting copies for each verdict.
    reasons: list[tuple[str, int]]  # These are the chosen verdict's copies for each reason, with the most first.
    pools: list[str]
    at_least: bool  # More waits match than were counted.
    namespaces: list[str]  # Work waits in these, whatever the filters.
    named: Sequence[WorkRecord] = ()  # This work's job has exactly the name that was searched for, and no row.
    others: Sequence[WorkRecord] = ()  # This work matches the search too, and has no row.
    only_work: WorkRecord | None = None  # This is set if the search is the URL of just one work.
    problem: str = ""


def waiting_list(viewer: Viewer, sources: Sequence[Source] | None, filters: Filters, page: int) -> WaitingList:
    """Returns open waits, the most urgent first. If `sources` is None, the waits of every source are included.

    The filter `parent` lists a job's dispatches one by one. The filters `verdict` and `reason` narrow only the rows.
    """
    among = Q() if sources is None else Q(source__in=sources)
    scope = Q(**{name: filters[name] for name in ("namespace", "pool") if name in filters})
    search = read_search(viewer, filters["q"]) if "q" in filters else None
    waits = open_waits_matching(viewer, sources, search, filters).filter(scope)
    tallies = viewer.visible(GroupTally.objects.filter(among))
    namespaces = list(tallies.values_list("namespace", flat=True).order_by("namespace").distinct()[:MOST_NAMESPACES])
    tallies = tallies.filter(scope)
    if "parent" in filters:
        tallies = tallies.filter(parent=filters["parent"])
        singles, families = waits.filter(family__in=set(tallies.values_list("family", flat=True))), tallies.none()
    else:
        singles, families = waits.filter(family=0), tallies.exclude(family=0)

    # The tallies know nothing of a job's own name, so what a search finds by that is counted wait by wait.
    searching = search is not None or "job" in filters
    counted: list[MatchingWait] = []
    dispatches: list[MatchingWait] = []
    if searching:
        whole = search.families if search and "job" not in filters else NOTHING
        partly = set(families.exclude(whole).values_list("family", flat=True)) if whole else set()
        tallies = families = families.filter(whole)
        counted = matching_waits(singles.order_by(*URGENT_FIRST))
        dispatches = matching_waits(waits.filter(family__in=partly))

    totals = list(tallies.values_list("pool", "reason", "verdict").annotate(Sum("copies")))
    for found in (counted, dispatches):
        totals += [(wait.pool, wait.reason, wait.verdict, wait.copies) for wait in found[:MOST_COUNTED]]
    by_verdict = dict.fromkeys(map(str, Verdict), 0)
    by_reason: Counter[str] = Counter()
    for _, reason, verdict, copies in totals:
        by_verdict[verdict] += copies
        if filters.get("verdict", verdict) == verdict:
            by_reason[reason] += copies

    chosen = {name: filters[name] for name in ("reason", "verdict") if name in filters}
    groups = [*tallied_groups(families.filter(**chosen), filters.get("pool")), *counted_groups(dispatches, chosen)]
    if searching and len(counted) <= MOST_COUNTED:
        positions: Any = [wait[:3] for wait in counted if is_chosen(wait, chosen)]
    else:
        positions = positions_of(singles, chosen)
    listed = WaitingList(
        waits=page_of(viewer, positions, groups, page),
        verdicts=by_verdict,
        reasons=by_reason.most_common(),
        pools=sorted({pool for pool, *_ in totals if pool}),
        at_least=max(len(counted), len(dispatches)) > MOST_COUNTED,
        namespaces=namespaces,
    )
    return with_other_work(viewer, search, listed) if search and page == 1 else listed


def open_waits_matching(
    viewer: Viewer, sources: Sequence[Source] | None, search: WorkSearch | None, filters: Filters
) -> QuerySet[WaitRecord]:
    # The index of a reason or a namespace is narrower than that of a source.
    origin = querysets.unindexed("source") if filters.keys() & {"reason", "namespace"} else F("source")
    waits = WaitRecord.objects.filter(ended_at=None).alias(origin=origin)
    if (job := filters.get("job")) or (search and search.selective):
        works = WorkRecord.objects.filter(search.works() if search else Q(), Q(job=job) if job else Q())
        # The outer query does not say that the waits are open. That keeps SQLite off the indexes of all open waits,
        # which it would read through for the sake of their order.
        found = waits.filter(work__in=works).values("pk")
        waits = WaitRecord.objects.filter(pk__in=found).alias(origin=querysets.unindexed("source"))
    elif search:
        waits = waits.filter(search.works("work__"))
    among = Q() if sources is None else Q(origin__in=[source.pk for source in sources])
    return viewer.visible(waits.filter(among), "origin")


def matching_waits(waits: QuerySet[WaitRecord]) -> list[MatchingWait]:
    rows = waits.values_list(*MatchingWait._fields[:-1], "count")
    return list(map(MatchingWait._make, rows[: MOST_COUNTED + 1]))


def is_chosen(wait: MatchingWait, chosen: Filters) -> bool:
    return all(getattr(wait, name) == value for name, value in chosen.items())


def positions_of(waits: QuerySet[WaitRecord], chosen: Filters) -> QuerySet[WaitRecord, Any]:
    if "verdict" in chosen:
        waits = waits.filter(rank=RANKS.get(chosen["verdict"], -1))
    if "reason" in chosen:
        waits = waits.filter(reason=chosen["reason"])
    return waits.order_by(*URGENT_FIRST).values_list(*URGENT_FIRST)


def tallied_groups(families: QuerySet[GroupTally], pool: str | None) -> Iterable[DispatchGroup]:
    ranked = families.annotate(rank=TALLY_RANK)
    same = {name: OuterRef(name) for name in ("family", "reason", "rank", *(["pool"] if pool else []))}
    oldest = WaitRecord.objects.filter(ended_at=None, **same).order_by("waiting_since", "id")[:1]
    rows = ranked.values_list(
        "rank", Subquery(oldest.values("waiting_since")), Subquery(oldest.values("id")), "works", "copies"
    )
    groups: dict[int, DispatchGroup] = {}
    for rank, since, pk, works, copies in rows:
        group = groups.setdefault(pk, DispatchGroup((rank, since, pk)))
        group.jobs += works
        group.copies += copies
    return groups.values()


def counted_groups(dispatches: list[MatchingWait], chosen: Filters) -> Iterable[DispatchGroup]:
    members: dict[tuple[int, str, str], list[MatchingWait]] = {}
    for wait in dispatches[:MOST_COUNTED]:
        if is_chosen(wait, chosen):
            members.setdefault((wait.family, wait.reason, wait.verdict), []).append(wait)
    for waits in members.values():
        jobs, copies = len({wait.work for wait in waits}), sum(wait.copies for wait in waits)
        yield DispatchGroup(min(waits)[:3], jobs, copies, at_least=len(dispatches) > MOST_COUNTED)


def page_of(
    viewer: Viewer, singles: Sequence[Position], groups: list[DispatchGroup], number: int
) -> NumberedPage[WaitingRow]:
    """Merges the groups into the sorted single waits, of which it reads only those that can be on the page."""
    start = (number - 1) * ROWS
    skipped = max(start - len(groups), 0)
    merged = sorted([*singles[skipped : start + ROWS + 1], *(group.oldest for group in groups)])[start - skipped :]
    ids = [pk for _, _, pk in merged[:ROWS]]
    waits = {wait.pk: wait for wait in waits_by_id(viewer, ids)}
    larger = {g.oldest[2]: g for g in groups if (wait := waits.get(g.oldest[2])) and g.copies > wait.count}
    return NumberedPage(
        [WaitingRow(waits[pk], larger.get(pk)) for pk in ids if pk in waits], number, len(merged) > ROWS
    )


def with_other_work(viewer: Viewer, search: WorkSearch, listed: WaitingList) -> WaitingList:
    """Adds the work that matches and has no row, so that waiting work with a similar name cannot hide it."""
    text, rows, everything = search.text, listed.waits.rows, visible_work(viewer)
    names = {text, text.lower()} - {row.wait.work.job for row in rows}
    named = list(everything.filter(job__in=names)[:MOST_WORKS]) if rows and not search.exact else []
    if listed.waits.more:
        return listed._replace(named=named)
    ids = list(everything.filter(search.works()).values_list("pk", flat=True)[:WORKS_CHECKED])
    others = everything.filter(pk__in=set(ids) - {work.pk for work in named})
    if rows:
        others = others.exclude(Exists(querysets.open_waits().filter(work=OuterRef("pk"))))
    return listed._replace(
        named=named,
        others=list(others[:MOST_WORKS]),
        only_work=everything.filter(pk__in=ids).first() if is_url(text) and len(ids) == 1 else None,
        problem="" if ids or rows else url_problem(text),
    )
