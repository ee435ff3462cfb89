"""Reads start-up CPU boosts for a viewer."""

from django.db.models import OuterRef, Subquery

from dashboard.boosts.models import Boost, Maximum
from dashboard.common.paging import Cursor, CursorPage
from dashboard.common.viewer import Viewer
from dashboard.ledger.models import NodeRecord, WorkRecord
from dashboard.ledger.querysets import Filters, filtered

MOST_OPEN, MOST_PAST, MOST_ON_TIMELINE = 50, 10, 10


def list_boosts(viewer: Viewer, filters: Filters, cursor: Cursor) -> CursorPage[Boost]:
    """Each boost has a `node_name`, which is None until the ledger knows its node."""
    names = NodeRecord.objects.filter(source=OuterRef("source"), key=OuterRef("node_key")).values("name")
    rows = viewer.visible(Boost.objects.select_related("source")).annotate(node_name=Subquery(names))
    return cursor.page(filtered(rows, filters, node="node_name"))


def maximum_of(viewer: Viewer, source_id: int) -> Maximum | None:
    return viewer.shared(Maximum.objects.filter(source=source_id)).first()


def boosts_on(viewer: Viewer, node: NodeRecord) -> list[Boost]:
    """Returns the node's open boosts and then its latest ended ones, each with its work if the ledger knows that."""
    rows = viewer.visible(Boost.objects.filter(source=node.source_id, node_key=node.key)).order_by("-started_at")
    boosts = [*rows.filter(ended_at=None)[:MOST_OPEN], *rows.exclude(ended_at=None)[:MOST_PAST]]
    works = WorkRecord.objects.filter(source=node.source_id, digest__in={boost.work_digest for boost in boosts})
    by_digest = {work.digest: work for work in works}
    for boost in boosts:
        boost.work = by_digest.get(boost.work_digest)
    return boosts


def boosts_of(viewer: Viewer, work: WorkRecord, since: float) -> list[Boost]:
    """Returns the work's latest boosts, oldest first."""
    rows = viewer.visible(Boost.objects.filter(source=work.source_id, work_digest=work.digest, started_at__gte=since))
    return list(rows.order_by("-started_at")[:MOST_ON_TIMELINE])[::-1]
