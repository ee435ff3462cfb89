from collections.abc import Mapping
from typing import Any

import django_filters
from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema
from rest_framework import exceptions, mixins, serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.routers import SimpleRouter

from api.common.authentication import rights_of
from api.common.base import SourceScopedViewSet, TimeField, absolute, read_only_text
from api.common.filters import FlagFilter, SourceFilterSet
from api.retention import RetentionRules
from dashboard.access.models import TokenScope
from dashboard.retention import failure_context, ingestion, queries
from dashboard.retention.models import FailureRecord
from dashboard.retention.rules import dated


class NullableName(serializers.CharField):
    """Null when there is none."""

    def __init__(self, **options: Any) -> None:
        super().__init__(read_only=True, allow_null=True, **options)

    def get_attribute(self, instance: Any) -> Any:
        return super().get_attribute(instance) or None


class FailureSerializer(serializers.ModelSerializer[FailureRecord]):
    source = read_only_text("source.name")  # type: ignore[assignment]
    node = NullableName()
    replacement = NullableName(help_text="The allocation that took its place.")
    failed_at = TimeField()
    expires_at = TimeField(help_text="When its retention ends. A pinned failure stays beyond it.")
    url = serializers.SerializerMethodField()

    class Meta:
        model = FailureRecord
        fields = [
            *("id", "source", "namespace", "job", "parent", "name", "allocation", "node", "pool", "task", "cause"),
            *("exit_code", "signal", "out_of_memory", "replacement", "failed_at", "expires_at", "pinned", "url"),
        ]
        read_only_fields = fields

    def get_url(self, failure: FailureRecord) -> str:
        return absolute(self.context["request"], failure.get_absolute_url())


class TaskEventSerializer(serializers.Serializer[Any]):
    time = TimeField()
    task = serializers.CharField()
    type = serializers.CharField()
    message = serializers.CharField()


class EarlierWaitSerializer(serializers.Serializer[Any]):
    reason = serializers.CharField()
    summary = serializers.CharField()
    since = TimeField()
    until = TimeField()


class NeighbourSerializer(serializers.Serializer[Any]):
    namespace = serializers.CharField()
    job = serializers.CharField()
    name = serializers.CharField()
    count = serializers.IntegerField()


class LogTailSerializer(serializers.Serializer[Any]):
    task = serializers.CharField()
    stream = serializers.CharField()
    text = serializers.CharField(help_text="As the task wrote it, colour codes included.")
    truncated = serializers.BooleanField(help_text="Only its last 64 KB are kept.")
    missing = NullableName(help_text="Why there is no text.")


class FailureDetailSerializer(FailureSerializer):
    events = TaskEventSerializer(many=True)
    placed_at = TimeField(source="circumstances.placed_at", allow_null=True)
    started_at = TimeField(source="circumstances.started_at", allow_null=True)
    waits = EarlierWaitSerializer(source="circumstances.waits", many=True)
    others_starting = serializers.IntegerField(
        source="circumstances.others_starting", allow_null=True, help_text="On its node, when it failed."
    )
    neighbours = NeighbourSerializer(source="circumstances.neighbours", many=True, help_text="What those others were.")
    logs = LogTailSerializer(many=True, required=False, help_text="Only with the logs scope.")

    class Meta:
        model = FailureRecord
        fields = [
            *FailureSerializer.Meta.fields,
            *("events", "placed_at", "started_at", "waits", "others_starting", "neighbours", "logs"),
        ]
        read_only_fields = FailureSerializer.Meta.fields


class PinSerializer(serializers.Serializer[Mapping[str, bool]]):
    pinned = serializers.BooleanField()


class FailureFilter(SourceFilterSet):
    namespace = django_filters.CharFilter()
    job = django_filters.CharFilter()
    name = django_filters.CharFilter()
    parent = django_filters.CharFilter(help_text="The job that it was dispatched or launched from.")
    node = django_filters.CharFilter()
    pool = django_filters.CharFilter()
    allocation = django_filters.CharFilter()
    pinned = FlagFilter()
    q = django_filters.CharFilter(
        method="search", max_length=2000, help_text="Words in its names or cause and, with the logs scope, its logs."
    )

    def search(self, rows: QuerySet[FailureRecord], _: str, words: str) -> QuerySet[FailureRecord]:
        return queries.search(rows, words, logs=TokenScope.LOGS in rights_of(self.request).scopes)


class Failures(mixins.ListModelMixin, SourceScopedViewSet[FailureRecord]):
    """Allocations that failed or were lost, kept after their scheduler has forgotten them."""

    queryset = queries.failures()
    serializer_class = FailureSerializer
    filterset_class = FailureFilter

    def list(self, request: Request, *args: Any, **kwargs: Any) -> Response:
        rows = self.filter_queryset(self.get_queryset()).defer("events_json", "circumstances_json")
        page = dated(self.paginate_queryset(rows) or ())
        return self.get_paginated_response(self.get_serializer(page, many=True).data)

    @extend_schema(responses=FailureDetailSerializer)
    def retrieve(self, request: Request, pk: str) -> Response:
        return self.in_full(self.get_object())

    @extend_schema(request=PinSerializer, responses=FailureDetailSerializer)
    def partial_update(self, request: Request, pk: str) -> Response:
        """Pins or unpins it. A pinned failure and its logs are never swept."""
        failure, asked = self.get_object(), PinSerializer(data=request.data)
        asked.is_valid(raise_exception=True)
        if not ingestion.pin(failure, pinned=asked.validated_data["pinned"]):
            raise exceptions.NotFound("This failure has just expired.")
        return self.in_full(failure)

    def in_full(self, failure: FailureRecord) -> Response:
        dated([failure])
        vars(failure)["circumstances"] = failure_context.of(failure)
        if TokenScope.LOGS in rights_of(self.request).scopes:
            vars(failure)["logs"] = queries.tails_of(failure)
        return Response(FailureDetailSerializer(failure, context=self.get_serializer_context()).data)


router = SimpleRouter()
router.register("failures", Failures)
router.register("retention", RetentionRules, basename="retention")
urlpatterns = router.urls
