from django import template

from dashboard.ledger.models import WorkRecord
from dashboard.retention.models import FailureRecord
from dashboard.retention.queries import NEWEST_FIRST
from dashboard.web.ansi import coloured

register = template.Library()
register.filter("coloured", coloured)
MOST_OF_WORK = 5


@register.simple_tag
def failures_of(work: WorkRecord) -> list[FailureRecord]:
    failures = FailureRecord.objects.filter(source=work.source_id, work_digest=work.digest).defer("events_json")
    return list(failures.order_by(*NEWEST_FIRST)[:MOST_OF_WORK])
