"""Reads whether nodes are marked busy."""

from dashboard.common.viewer import Viewer
from dashboard.ledger.models import NodeRecord
from dashboard.steering.models import Line


def busy_mark_of(viewer: Viewer, node: NodeRecord) -> Line | None:
    return viewer.shared(Line.objects.filter(node=node), "node__source").first()
