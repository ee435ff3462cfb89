from django import template

from dashboard.ledger.models import Work
from dashboard.retention.models import Failure
from dashboard.retention.reading import NEWEST_FIRST
from dashboard.web.colours import coloured

register = template.Library()
register.filter("coloured", coloured)
MOST_OF_WORK = 5


@register.simple_tag
def failures_of(work: Work) -> list[Failure]:
    failures = Failure.objects.filter(source=work.source_id, work_digest=work.digest).defer("events_json")
    return list(failures.order_by(*NEWEST_FIRST)[:MOST_OF_WORK])
