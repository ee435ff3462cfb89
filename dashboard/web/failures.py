"""The list of failures, and the page of one."""

import re
from dataclasses import dataclass, field

from django.db.models import F, Q, QuerySet
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import path

from dashboard.ledger.models import NodeRecord, WorkRecord
from dashboard.ledger.queries import of_job
from dashboard.retention import failure_context, ingestion, queries
from dashboard.retention.models import FailureRecord
from dashboard.retention.rules import dated
from dashboard.web.accounts import operator_action
from dashboard.web.pages import ROWS, Context, Paged, PageRequest, live_page

GROUPED_AT_ONCE = 2000  # So that the page costs the same however many are kept.
MOST_ALIKE = 5
EXACT = ("namespace", "name", "node", "pool")
POSITION = re.compile(r"(-?[0-9]{1,12}(?:\.[0-9]{1,20})?)_([0-9]{1,18})")


@dataclass
class FailureGroup:
    """Failures that are alike, shown by the latest."""

    latest_id: int
    since: float = 0
    count: int = 0
    pinned: int = 0
    names: set[str] = field(default_factory=set)
    nodes: set[str] = field(default_factory=set)
    latest: FailureRecord | None = None


@live_page("failures", "failures")
def failures(visit: PageRequest) -> Context:
    columns = "id", "failed_at", "likeness", "pinned", "name", "node"
    window = list(chosen(visit).order_by(*queries.NEWEST_FIRST).values_list(*columns)[: GROUPED_AT_ONCE + 1])
    one_by_one = bool(visit.text("like") or visit.text("pinned"))
    groups: dict[int, FailureGroup] = {}
    for pk, failed_at, likeness, pinned, name, node in window[:GROUPED_AT_ONCE]:
        if (key := pk if one_by_one else likeness) not in groups:
            groups[key] = FailureGroup(pk)
        group = groups[key]
        group.since, group.count, group.pinned = failed_at, group.count + 1, group.pinned + pinned
        group.names.add(name)
        group.nodes.update([node] if node else [])
    start = (visit.page() - 1) * ROWS
    shown = {group.latest_id: group for group in list(groups.values())[start : start + ROWS]}
    for latest in dated(queries.failures().filter(pk__in=shown).defer("events_json", "circumstances_json")):
        shown[latest.pk].latest = latest
    filters = [(name, visit.text(name)) for name in ("job", *EXACT) if visit.text(name)]
    return {
        "groups": Paged([g for g in shown.values() if g.latest], visit.page(), len(groups) > start + ROWS),
        "total": min(len(window), GROUPED_AT_ONCE),
        "kinds": len(groups),
        "earlier": f"{window[-1][1]!r}_{window[-1][0]}" if len(window) > GROUPED_AT_ONCE else "",
        "filters": filters,
        "filtered": bool(filters or one_by_one or visit.text("q") or visit.text("from")),
        "unsure": [source for source in visit.chosen_sources if source.stale],
    }


def chosen(visit: PageRequest) -> QuerySet[FailureRecord]:
    rows = FailureRecord.objects.filter(**{name: visit.text(name) for name in EXACT if visit.text(name)})
    if visit.text("source"):
        narrower = any(map(visit.text, ("job", "node", "like", "pinned")))
        rows = rows.alias(of=queries.unindexed("source") if narrower else F("source"))
        rows = rows.filter(of__in=[source.pk for source in visit.chosen_sources])
    if visit.text("job"):
        rows = rows.filter(of_job(visit.text("job")))
    if visit.text("pinned"):
        rows = rows.filter(pinned=True)
    if like := visit.text("like"):
        rows = rows.filter(likeness=int(like)) if re.fullmatch("[0-9]{1,18}", like) else rows.none()
    if position := POSITION.fullmatch(visit.text("from")):
        time, pk = float(position[1]), int(position[2])
        rows = rows.filter(Q(failed_at__lt=time) | Q(pk__lte=pk), failed_at__lte=time)
    return queries.search(rows, visit.text("q"), logs=visit.viewer.logs)


@live_page("failure", "failures")
def failure(visit: PageRequest, pk: int) -> Context:
    [failure] = dated([get_object_or_404(queries.failures(), pk=pk)])
    source, around = failure.source, failure_context.of(failure)
    kept = FailureRecord.objects.filter(source=source).defer("events_json", "circumstances_json")
    alike = kept.filter(likeness=failure.likeness).exclude(pk=pk).order_by(*queries.NEWEST_FIRST)
    tails = queries.tails_of(failure) if visit.viewer.logs else []
    start = min((wait.since for wait in around.waits), default=0)
    return {
        "failure": failure,
        "around": around,
        "spans": [(wait, wait.since - start) for wait in around.waits],
        "extent": max((wait.until - start for wait in around.waits), default=0),
        "ran_for": None if around.started_at is None else max(failure.failed_at - around.started_at, 0),
        "tails": tails,
        "has_text": any(tail.text for tail in tails),
        "alike": list(alike[:MOST_ALIKE]),
        "replacement": kept.filter(allocation=failure.replacement).first() if failure.replacement else None,
        "work": WorkRecord.objects.filter(source=source, digest=failure.work_digest).first(),
        "node": NodeRecord.objects.filter(source=source, key=failure.node_key).defer("shape_json").first(),
    }


@operator_action
def pin(request: HttpRequest, pk: int, pinned: bool) -> HttpResponse:
    failure = get_object_or_404(FailureRecord, pk=pk)
    if not ingestion.pin(failure, pinned=pinned):
        raise Http404
    return redirect(failure)


@operator_action
def delete_logs(request: HttpRequest, pk: int) -> HttpResponse:
    failure = get_object_or_404(FailureRecord, pk=pk)
    ingestion.discard_logs(failure, request.user.get_username())
    return redirect(failure)


urlpatterns = [
    path("failures/", failures, name="failures"),
    path("failures/<id:pk>/", failure, name="failure"),
    path("failures/<id:pk>/pin/", pin, {"pinned": True}, name="pin-failure"),
    path("failures/<id:pk>/unpin/", pin, {"pinned": False}, name="unpin-failure"),
    path("failures/<id:pk>/delete-logs/", delete_logs, name="delete-logs"),
]
