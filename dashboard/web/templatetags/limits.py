from collections.abc import Sequence

from django import template

from dashboard.ledger.models import Node

register = template.Library()


@register.simple_tag
def caps_of(nodes: Sequence[Node]) -> dict[int, int]:
    return {}


@register.simple_tag
def cap(caps: dict[int, int], node: Node, kind: str) -> str:
    return ""
