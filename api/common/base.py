"""Holds the serializer fields and helpers that several routes share."""

from collections.abc import Callable, Mapping
from copy import copy
from functools import cache
from typing import Any, TypeVar

from django.conf import settings
from django.db.models import Model
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.utils.serializer_helpers import BindingDict

from dashboard.common.moments import rfc3339

M = TypeVar("M", bound=Model)


def absolute_url(request: Request, path: str) -> str:
    return f"{settings.PUBLIC_URL}{path}" if settings.PUBLIC_URL else request.build_absolute_uri(path)


@extend_schema_field(OpenApiTypes.DATETIME)
class TimeField(serializers.ReadOnlyField):
    """Shows Unix seconds as RFC 3339."""

    def to_representation(self, value: float) -> str:
        return rfc3339(value)


@cache
def fields_of(serializer: Callable[[], serializers.Serializer[None]]) -> BindingDict:
    """Builds a serializer's fields once. DRF would copy them for each request, which costs more than checking it."""
    return serializer().fields


def validated(serializer: type[serializers.Serializer[None]], data: Any) -> dict[str, Any]:
    checked = serializer(data=data)
    checked.fields = fields_of(serializer)
    checked.is_valid(raise_exception=True)
    return dict(checked.validated_data)


def read_only_text(source: str, **options: Any) -> serializers.CharField:
    return serializers.CharField(source=source, read_only=True, **options)


class StrictSerializer(serializers.ModelSerializer[M]):
    """Refuses unknown fields, because ignoring a misspelt filter would make a setting apply to everything."""

    def to_internal_value(self, data: Any) -> Any:
        if isinstance(data, dict) and (unknown := sorted(data.keys() - self.fields.keys())):
            complaint = (
                f"There is no such field. Use {', '.join(n for n, f in self.fields.items() if not f.read_only)}."
            )
            raise serializers.ValidationError({name: [complaint] for name in unknown[:10]})
        return super().to_internal_value(data)


def with_changes(instance: M, changes: Mapping[str, Any]) -> M:
    """Returns an unsaved copy of the instance with these fields changed."""
    changed = copy(instance)
    for name, value in changes.items():
        setattr(changed, name, value)
    return changed
