from collections.abc import Sequence

from django import template
from django.utils.html import format_html

from dashboard.ledger.models import NodeRecord
from dashboard.limits import caps as node_caps
from dashboard.limits import usage
from dashboard.limits.caps import Cap
from dashboard.limits.models import Mode, Stage
from dashboard.limits.transaction import tickets
from dashboard.web.limits import holders, with_places
from dashboard.web.pages import ROWS, Context

register = template.Library()


@register.simple_tag
def caps_of(nodes: Sequence[NodeRecord]) -> dict[int, dict[str, Cap]]:
    return node_caps.caps_of(nodes)


@register.simple_tag
def cap(caps: dict[int, dict[str, Cap]], node: NodeRecord, kind: str) -> str:
    found = caps[node.pk].get(kind)
    if found is None:
        return ""
    how = "Enforced" if found.mode == Mode.ENFORCE else "Watched"
    return format_html('<small class="cap {}" title="{}: {}"> / {}</small>', found.mode, how, found, found.max)


@register.simple_tag
def gate_of(node: NodeRecord) -> Context:
    here = tickets().select_related("source").filter(node=node)
    line = list(here.filter(stage=Stage.WAITING).order_by("id")[: ROWS + 1])
    caps = usage.caps_on(node)
    if not caps and not line:
        return {}
    return {
        "caps": caps,
        "line": with_places(line[:ROWS]),
        "longer": len(line) > ROWS,
        "share": usage.share_of(usage.observed_starts(node.source, node)),
        **holders(here),
    }
