"""Holds the unevaluated pieces from which the apps build their queries. Views never use these directly."""

from collections.abc import Mapping
from typing import Any, TypeVar

from django.db.models import BigIntegerField, Case, ExpressionWrapper, F, Model, Q, QuerySet, Sum, When

from dashboard.common.viewer import Viewer
from dashboard.ledger.models import Source, Tally, WaitRecord
from dashboard.ledger.models.work import LONG, lasted_long
from dashboard.ledger.timeline import RANKS

M = TypeVar("M", bound=Model)
Filters = Mapping[str, Any]  # This maps the name of each filter that is set to its value.
HALF_A_MICROSECOND = 5e-7  # Times are shown rounded to the microsecond, and come back so in filters.
URGENT_FIRST = ("rank", "waiting_since", "id")
# A tally stores a verdict, where the indexes of waits have its rank.
TALLY_RANK = Case(*(When(verdict=verdict, then=rank) for verdict, rank in RANKS.items()))
# These are the columns behind the filters on a model that refers to a work and a node.
WORK_COLUMNS = {name: f"work__{name}" for name in ("namespace", "job", "name", "parent")} | {"node": "node__name"}


def filtered(rows: QuerySet[M], filters: Filters, **columns: str) -> QuerySet[M]:
    """Applies exact filters, each to the column of its own name unless `columns` gives another.

    The filter `source` takes a source's name, and `open` says whether the row has yet to end.
    """
    columns = {"open": "ended_at__isnull"} | columns
    if "source" in filters:
        # With a subquery rather than a join, the planner uses the indexes that begin with the source.
        filters = {**filters, "source": Source.objects.filter(name=filters["source"]).values("pk")[:1]}
    return rows.filter(**{columns.get(name, name): value for name, value in filters.items()})


def open_during(rows: QuerySet[M], start: str, since: float | None, until: float | None) -> QuerySet[M]:
    """Selects the rows that were open at some time from `since` up to `until`. They begin at the column `start`."""
    if since is not None and until is not None and since > until:
        return rows.none()
    if since is not None:
        # A row that began and ended in the same instant counts as open at that instant.
        begun = Q((f"{start}__gte", since - HALF_A_MICROSECOND))
        rows = rows.filter(Q(ended_at=None) | Q(ended_at__gte=since + HALF_A_MICROSECOND) | begun)
    if until is not None:
        edge = until + HALF_A_MICROSECOND if since == until else until - HALF_A_MICROSECOND
        rows = rows.filter(Q((f"{start}__lt", edge)))
    return rows


def parts_open_during(rows: QuerySet[M], start: str, since: float, until: float) -> list[QuerySet[M]]:
    """Selects one source's rows of a window in three parts, each with an index that spares it the rest of history."""
    begun = rows.filter(Q((f"{start}__lt", until)))
    return [
        begun.filter(ended_at=None),
        begun.filter(ended_at__gt=since, ended_at__lte=until + LONG),
        begun.filter(lasted_long(start), ended_at__gt=until + LONG),
    ]


def unindexed(column: str) -> ExpressionWrapper[Any]:
    """Returns a foreign key in a form that hides its index, which SQLite would prefer to a far narrower one."""
    return ExpressionWrapper(F(column) + 0, BigIntegerField())


def of_job(job: str, prefix: str = "") -> Q:
    """Selects a job and the jobs that were dispatched or launched from it."""
    # The second condition repeats the partial index's own, without which SQLite does not use it.
    return Q((f"{prefix}job", job)) | Q((f"{prefix}parent", job), (f"{prefix}parent__gt", ""))


def waits() -> QuerySet[WaitRecord]:
    """Selects waits as they are stored. `dashboard.waits.queries.load` evaluates this and completes them."""
    return WaitRecord.objects.select_related("source", "work", "node").defer("node__shape_json")


def open_waits() -> QuerySet[WaitRecord]:
    return waits().filter(ended_at=None)


def waiting_copies(viewer: Viewer, source: Source, *columns: str) -> QuerySet[Any, Any]:
    """Selects these columns of `Tally` with their sum of copies, as `total`. A team's sums come from its own waits."""
    rows: QuerySet[Any] = viewer.visible(Tally.objects.filter(source=source))
    if viewer.restricted:
        own = WaitRecord.objects.filter(ended_at=None).alias(origin=unindexed("source")).filter(origin=source.pk)
        rows = viewer.visible(own, "origin")
    sums: QuerySet[Any, Any] = rows.values(*columns).annotate(total=Sum("count" if viewer.restricted else "copies"))
    return sums
