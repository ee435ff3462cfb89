from django import template

from dashboard.ledger.models import NodeRecord
from dashboard.steering.models import Line

register = template.Library()


@register.simple_tag
def line_of(node: NodeRecord) -> Line | None:
    return Line.objects.filter(node=node).first()
