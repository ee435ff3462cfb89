from django import template

from dashboard.ledger.models import Node
from dashboard.steering.models import Line

register = template.Library()


@register.simple_tag
def line_of(node: Node) -> Line | None:
    return Line.objects.filter(node=node).first()
