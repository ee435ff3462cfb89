"""Serves the data for the chart on a node's page."""

from django.http import HttpRequest, JsonResponse
from django.views.decorators.http import require_safe

from dashboard.delays.models import DAY, HOUR, MINUTE
from dashboard.delays.queries.history import starting_over_time
from dashboard.delays.selection import Window
from dashboard.ledger.queries.nodes import get_node, state_changes
from dashboard.web.pages import viewer_of

RANGES = {"1h": (HOUR, 15), "24h": (DAY, 5 * MINUTE), "7d": (7 * DAY, HOUR), "30d": (30 * DAY, 3 * HOUR)}
MOST_MARKS = 40


@require_safe
def starts(request: HttpRequest, pk: int) -> JsonResponse:
    if (viewer := viewer_of(request.user)) is None:
        return JsonResponse({"detail": "Sign in first."}, status=403)
    node = get_node(viewer, pk)
    length, step = RANGES.get(request.GET.get("range", ""), RANGES["1h"])
    source = node.source
    window = Window.ending(source.now, length, step, step)
    changes = state_changes(viewer, node, window.start, MOST_MARKS)
    return JsonResponse(
        {
            "times": list(window.starts),
            "step": step,
            **starting_over_time(viewer, node, window)._asdict(),
            "cap": node.max_starting,
            "marks": [{"time": change.time, "state": change.state} for change in changes],
            "unheard": (source.last_heard_at or window.start) if source.stale else None,
        }
    )
