"""Parses and describes the query parameters of lists. The query functions apply them."""

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from dashboard.common.ids import LARGEST_ID
from dashboard.common.moments import FORMATS, read_moment
from dashboard.wording import listed

LONGEST_SEARCH = 2000
FLAGS = {"true": True, "True": True, "1": True, "false": False, "False": False, "0": False}


class TextFilter(serializers.CharField):
    def __init__(self, help_text: str | None = None) -> None:
        super().__init__(required=False, allow_blank=True, help_text=help_text)


class SearchFilter(TextFilter):
    def to_internal_value(self, data: str) -> str:
        return str(serializers.CharField(max_length=LONGEST_SEARCH).run_validation(data))


class IdFilter(serializers.IntegerField):
    def __init__(self) -> None:
        super().__init__(required=False)

    def to_internal_value(self, data: Any) -> int:
        return int(serializers.IntegerField(min_value=0, max_value=LARGEST_ID).run_validation(data))


class ChoiceFilter(serializers.ChoiceField):
    def __init__(self, choices: Iterable[str]) -> None:
        super().__init__([str(choice) for choice in choices], required=False, allow_blank=True)


@extend_schema_field({"oneOf": [{"type": "boolean"}, {"type": "number", "description": "1 or 0."}], "nullable": True})
class FlagFilter(ChoiceFilter):
    """Unlike DRF's boolean field, this one does not read a missing parameter as false."""

    def __init__(self) -> None:
        super().__init__(FLAGS)

    def to_internal_value(self, data: Any) -> Any:
        return FLAGS.get(super().to_internal_value(data), "")


@extend_schema_field(OpenApiTypes.DATETIME)
class MomentField(serializers.DateTimeField):
    def to_internal_value(self, value: Any) -> datetime:
        if (time := read_moment(str(value))) is None:
            raise serializers.ValidationError(FORMATS)
        return datetime.fromtimestamp(time, UTC)


@extend_schema_field(OpenApiTypes.DATETIME)
class MomentFilter(serializers.Field):  # type: ignore[type-arg]
    """Gives Unix seconds. Text that is no time leaves the filter unset, as in the releases that did not know it."""

    def __init__(self, help_text: str) -> None:
        super().__init__(required=False, help_text=help_text)

    def to_internal_value(self, data: Any) -> float | str:
        return "" if (time := read_moment(str(data))) is None else time


class WindowFilters(serializers.Serializer[None]):
    since = MomentFilter("At or after this time.")
    until = MomentFilter("Before this time.")


def window_problem(query: Mapping[str, Any]) -> str:
    """Says what is wrong with a list's window, if anything."""
    times = {end: read_moment(query[end]) for end in ("since", "until") if query.get(end)}
    if unread := [end for end, time in times.items() if time is None]:
        return f"{listed(unread)} cannot be read, and cannot narrow the list. {FORMATS}"
    since, until = times.get("since"), times.get("until")
    is_reversed = since is not None and until is not None and since > until
    return "The window is empty, because since is later than until." if is_reversed else ""


class NoFilters(serializers.Serializer[None]):
    pass


class SourceFilters(serializers.Serializer[None]):
    source = TextFilter("A source's name.")  # type: ignore[assignment]


class JobFilters(SourceFilters):
    namespace = TextFilter()
    job = TextFilter()
    name = TextFilter()
    parent = TextFilter("The job that it was dispatched or launched from.")  # type: ignore[assignment]


class WorkAndNodeFilters(JobFilters):
    work = IdFilter()
    node = TextFilter()
    open = FlagFilter()
