"""Describes the filters that are in force on a page, each with the URL that removes it."""

from collections.abc import Iterable
from typing import NamedTuple

from django.http import QueryDict

from dashboard.common.moments import read_moment
from dashboard.explain.reasons import USUAL
from dashboard.web.formats import VERDICTS, moment
from dashboard.web.time_window import seconds_ago
from dashboard.wording import clipped, duration

# A filter that is not listed here is labelled with its own name.
LABELS = {"q": "Search", "parent": "Dispatches of"}
VALUE_LABELS: dict[str, dict[str, str]] = {
    "verdict": {str(verdict): label for verdict, label in VERDICTS.items()},
    "reason": {str(reason): usual.label for reason, usual in USUAL.items()},
}
# The values of these filters would mean nothing to a reader.
WITHOUT_VALUE = {"pinned": "Pinned", "like": "One kind of failure", "from": "Earlier failures"}


class FilterChip(NamedTuple):
    name: str
    label: str
    value: str
    without: str


def query_without(query: QueryDict, *names: str) -> str:
    """Returns a link to the first page of the same list, without these parameters."""
    rest = query.copy()
    for name in (*names, "page"):
        rest.pop(name, None)
    return f"?{rest.urlencode()}"


def filter_chips(query: QueryDict, names: Iterable[str]) -> list[FilterChip]:
    chips = []
    for name in names:
        if value := query.get(name, "").strip():
            label = WITHOUT_VALUE.get(name) or LABELS.get(name, name.capitalize())
            chips.append(FilterChip(name, label, shown_value(name, value), query_without(query, name)))
    return chips


def shown_value(name: str, value: str) -> str:
    if name in ("since", "until"):
        if ago := seconds_ago(value):
            return f"{duration(ago)} ago"
        if (time := read_moment(value)) is not None:
            return moment(time)
    return "" if name in WITHOUT_VALUE else clipped(VALUE_LABELS.get(name, {}).get(value, value), 40)
