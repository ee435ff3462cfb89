"""Lets templates show the cap that applies to a node."""

from django import template
from django.utils.html import format_html

from dashboard.ledger.models import NodeRecord
from dashboard.limits.caps import Cap
from dashboard.limits.models import Mode

register = template.Library()


@register.simple_tag
def cap(caps: dict[int, dict[str, Cap]], node: NodeRecord, kind: str) -> str:
    found = caps[node.pk].get(kind)
    if found is None:
        return ""
    how = "Enforced" if found.mode == Mode.ENFORCE else "Watched"
    return format_html('<small class="cap {}" title="{}: {}"> / {}</small>', found.mode, how, found, found.max)
