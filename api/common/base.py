"""What the routes share."""

from datetime import UTC, datetime
from typing import Any, TypeVar

from django.conf import settings
from django.db.models import Model, QuerySet
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers, viewsets
from rest_framework.request import Request

from api.common.authentication import rights_of

M = TypeVar("M", bound=Model)


def rfc3339(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).isoformat().replace("+00:00", "Z")


def absolute(request: Request, path: str) -> str:
    return f"{settings.PUBLIC_URL}{path}" if settings.PUBLIC_URL else request.build_absolute_uri(path)


@extend_schema_field(OpenApiTypes.DATETIME)
class TimeField(serializers.ReadOnlyField):
    """Unix seconds, shown as RFC 3339."""

    def to_representation(self, value: float) -> str:
        return rfc3339(value)


def read_only_text(source: str, **options: Any) -> serializers.CharField:
    return serializers.CharField(source=source, read_only=True, **options)


class StrictSerializer(serializers.ModelSerializer[M]):
    """For settings with optional filters: a misspelt one, if ignored, would make the setting apply to everything."""

    def to_internal_value(self, data: Any) -> Any:
        if isinstance(data, dict) and (unknown := sorted(data.keys() - self.fields.keys())):
            complaint = (
                f"There is no such field. Use {', '.join(n for n, f in self.fields.items() if not f.read_only)}."
            )
            raise serializers.ValidationError({name: [complaint] for name in unknown[:10]})
        return super().to_internal_value(data)


class SourceScopedViewSet(viewsets.GenericViewSet[M]):
    """Shows a token that is bound to a source only that source's rows."""

    per_source = True
    source_field = "source"
    lookup_value_regex = "[0-9]{1,18}"

    def filter_queryset(self, queryset: QuerySet[M]) -> QuerySet[M]:  # type: ignore[override]
        bound = rights_of(self.request).source_id
        return super().filter_queryset(queryset if bound is None else queryset.filter(**{self.source_field: bound}))
