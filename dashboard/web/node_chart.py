"""The data of the chart on a node's page."""

from django.http import HttpRequest, JsonResponse
from django.shortcuts import get_object_or_404
from django.views.decorators.http import require_safe

from dashboard.delays.models import DAY, HOUR, MINUTE
from dashboard.delays.selection import Window
from dashboard.delays.starts import starts_on
from dashboard.ledger.models import NodeRecord
from dashboard.web.pages import viewer_of

RANGES = {"1h": (HOUR, 15), "24h": (DAY, 5 * MINUTE), "7d": (7 * DAY, HOUR), "30d": (30 * DAY, 3 * HOUR)}
MOST_MARKS = 40


@require_safe
def starts(request: HttpRequest, pk: int) -> JsonResponse:
    if viewer_of(request.user) is None:
        return JsonResponse({"detail": "Sign in first."}, status=403)
    node = get_object_or_404(NodeRecord.objects.select_related("source"), pk=pk)
    length, step = RANGES.get(request.GET.get("range", ""), RANGES["1h"])
    source = node.source
    window = Window.ending(source.now, length, step, step)
    changes = node.changes.filter(time__gte=window.start).order_by("-time")[:MOST_MARKS]
    return JsonResponse(
        {
            "times": list(window.starts),
            "step": step,
            **starts_on(node, window)._asdict(),
            "cap": node.max_starting,
            "marks": list(changes.values("time", "state")),
            "unheard": (source.last_heard_at or window.start) if source.stale else None,
        }
    )
