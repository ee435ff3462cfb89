"""Words a start estimate in templates."""

import math

from django import template
from django.utils.html import format_html
from django.utils.safestring import SafeString

from dashboard import wording
from dashboard.ledger.models import Source
from dashboard.ledger.models.waits import StartEstimate
from dashboard.web.formats import moment

register = template.Library()


@register.filter
def likely_start(estimate: StartEstimate, source: Source) -> SafeString:
    """An imported source's times lie in the past, so it gets a duration where others get a time of day."""
    now = source.now
    latest = format_html("by {}", moment(math.ceil(estimate.p90)))
    if source.frozen_at is not None:
        latest = format_html("within {}", wording.roughly(estimate.p90 - now))
    return format_html(
        "<b>Likely to start in about {}</b>; 9 times in 10 {}.", wording.roughly(estimate.p50 - now), latest
    )


@register.filter
def notes(estimate: StartEstimate) -> str:
    return wording.estimate_notes(estimate.ahead, estimate.basis, estimate.scored, estimate.within_p90)
