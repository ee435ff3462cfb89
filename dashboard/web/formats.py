"""Holds the filters that every template can use. The browser keeps the times that they write current and local."""

import re
from datetime import UTC, datetime

from django import template
from django.utils.html import escape, format_html
from django.utils.safestring import SafeString, mark_safe

from dashboard import wording
from dashboard.explain.reasons import USUAL
from dashboard.explain.units import figure, scale_of
from dashboard.facts import Reason, Room, Verdict
from dashboard.ledger.models import Source

register = template.Library()
register.filter("duration", wording.duration)
register.filter("hours", wording.hours)
register.filter("counted", wording.counted)

VERDICTS = {
    Verdict.NEEDS_ACTION: "Needs a person",
    Verdict.UNKNOWN: "Not known",
    Verdict.CLEARS: "Clears by itself",
}
CLOCK_TIME = re.compile(r"(\d{4}-\d\d-\d\d) (\d\d:\d\d:\d\d) UTC")


@register.filter
def age(since: float, source: Source | None = None) -> str:
    """Says how long ago something happened. An imported source's clock stands still."""
    if source and source.frozen_at is not None:
        return wording.duration(source.frozen_at - since)
    elapsed = wording.duration(datetime.now(UTC).timestamp() - since)
    return format_html('<time data-since="{}">{}</time>', f"{since:.1f}", elapsed)


@register.filter
def moment(time: float) -> SafeString:
    stamp = datetime.fromtimestamp(time, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return format_html('<time datetime="{}">{}</time>', stamp, wording.clock_time(time))


@register.filter
def sentence(summary: str) -> SafeString:
    """Marks up a summary, with its headline in bold."""
    headline, colon, rest = escape(summary).partition(": ")
    marked = f"<b>{headline}</b>{colon}{rest}" if len(headline) <= 90 else f"{headline}{colon}{rest}"
    return mark_safe(CLOCK_TIME.sub(r'<time datetime="\1T\2Z">\g<0></time>', marked))


@register.filter
def with_zoned_times(text: str) -> SafeString:
    """Marks up times to be shown with their date and zone, for text that will be read elsewhere and later."""
    return mark_safe(CLOCK_TIME.sub(r'<time data-zoned datetime="\1T\2Z">\g<0></time>', escape(text)))


@register.filter
def reason_label(reason: str) -> str:
    return USUAL[Reason(reason)].label


@register.filter
def verdict(name: str) -> SafeString:
    return format_html('<span class="verdict {}">{}</span>', name, VERDICTS[Verdict(name)])


@register.filter
def percent(part: float, whole: float) -> str:
    return f"{min(100 * part / whole, 100) if whole else 0:.1f}"


@register.filter
def amount(room: Room, resource: str) -> str:
    """Formats a room's `cpu` or `memory` in its scheduler's units, or gives nothing if it has none."""
    name = getattr(scale_of(room), resource)
    return figure(name, held) if (held := getattr(room, name)) else ""
