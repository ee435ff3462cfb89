"""Holds the serializer fields that refer to another object."""

from collections.abc import Callable
from typing import Any

from django.http import Http404
from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from api.common.authentication import viewer_of
from dashboard.common.ids import LARGEST_ID
from dashboard.common.viewer import Viewer
from dashboard.ledger.models import Source
from dashboard.ledger.queries.sources import find_source


class QueriedRelation(serializers.RelatedField[Any, Any, Any]):
    """Refers to another object, which is looked up with a query function rather than in a queryset."""

    def get_queryset(self) -> Any:
        return None


@extend_schema_field(str)
class SourceName(QueriedRelation):
    def to_internal_value(self, data: Any) -> Source:
        name = serializers.CharField(max_length=64).run_validation(data)
        if source := find_source(viewer_of(self.context["request"]), name):
            return source
        raise serializers.ValidationError(f"There is no source named {name}.")

    def to_representation(self, value: Any) -> str:
        return str(value.name)


@extend_schema_field(int)
class RelatedById(QueriedRelation):
    def __init__(self, get_query: Callable[[Viewer, int], Any], **options: Any) -> None:
        super().__init__(**options)
        self.get_query = get_query

    def use_pk_only_optimization(self) -> bool:
        return True

    def to_internal_value(self, data: Any) -> Any:
        pk = serializers.IntegerField(min_value=1, max_value=LARGEST_ID).run_validation(data)
        try:
            return self.get_query(viewer_of(self.context["request"]), pk)
        except Http404:
            raise serializers.ValidationError(f"There is none with the id {pk}.") from None

    def to_representation(self, value: Any) -> Any:
        return value.pk
