"""Filters that several lists share."""

from typing import Any

import django_filters
from django import forms
from django.db.models import QuerySet

from api.common.pagination import LARGEST_ID
from dashboard.ledger.models import Source


class FlagFilter(django_filters.TypedChoiceFilter):  # type: ignore[misc]
    """Unlike django-filter's boolean, it refuses a value that it does not understand."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        choices = [(word, word) for word in ("true", "false", "True", "False", "1", "0")]
        super().__init__(*args, choices=choices, coerce=lambda word: word in ("true", "True", "1"), **kwargs)


class IdFilter(django_filters.Filter):  # type: ignore[misc]
    field_class = forms.IntegerField

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, min_value=0, max_value=LARGEST_ID, **kwargs)


class SourceFilterSet(django_filters.FilterSet):  # type: ignore[misc]
    source = django_filters.CharFilter(method="of_source", help_text="A source's name.")

    def of_source(self, rows: QuerySet[Any], _: str, name: str) -> QuerySet[Any]:
        return rows.filter(source=Source.objects.filter(name=name).values("pk")[:1])


class WorkFilterSet(SourceFilterSet):
    """For rows with a `work` and a `node`."""

    namespace = django_filters.CharFilter("work__namespace")
    job = django_filters.CharFilter("work__job")
    name = django_filters.CharFilter("work__name")
    parent = django_filters.CharFilter("work__parent", help_text="The job that it was dispatched or launched from.")
    work = IdFilter("work")
    node = django_filters.CharFilter("node__name")
    open = FlagFilter("ended_at", lookup_expr="isnull")
