"""Serves failures and their logs, and lets an admin or a team member pin one."""

from collections.abc import Mapping
from typing import Any

from django.http import HttpResponseBase
from drf_spectacular.utils import extend_schema
from rest_framework import exceptions, serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.routers import SimpleRouter

from api.common.base import TimeField, absolute_url, read_only_text
from api.common.filters import FlagFilter, JobFilters, SearchFilter, TextFilter, WindowFilters
from api.common.viewsets import ReadableResource
from api.retention import RetentionRules
from dashboard.common.moments import rfc3339
from dashboard.retention import ingestion
from dashboard.retention.models import FailureRecord
from dashboard.retention.queries import failures as queries


class NullableName(serializers.CharField):
    """Shows an empty name as null."""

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
        return absolute_url(self.context["request"], failure.get_absolute_url())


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


class FailureContextSerializer(serializers.Serializer[Any]):
    events = TaskEventSerializer(source="failure.events", many=True)
    placed_at = TimeField(source="context.placed_at", allow_null=True)
    started_at = TimeField(source="context.started_at", allow_null=True)
    waits = EarlierWaitSerializer(source="context.waits", many=True)
    others_starting = serializers.IntegerField(
        source="context.others_starting", allow_null=True, help_text="On its node, when it failed."
    )
    neighbours = NeighbourSerializer(source="context.neighbours", many=True, help_text="What those others were.")
    logs = LogTailSerializer(many=True, required=False, help_text="Only with the logs scope.")


class FailureDetailSerializer(FailureSerializer, FailureContextSerializer):
    """This describes a failure together with what led up to it."""

    class Meta:
        model = FailureRecord
        fields = [
            *FailureSerializer.Meta.fields,
            *("events", "placed_at", "started_at", "waits", "others_starting", "neighbours", "logs"),
        ]
        read_only_fields = FailureSerializer.Meta.fields


class PinSerializer(serializers.Serializer[Mapping[str, bool]]):
    pinned = serializers.BooleanField()


class FailureFilters(JobFilters, WindowFilters):
    node = TextFilter()
    pool = TextFilter()
    allocation = TextFilter()
    pinned = FlagFilter()
    q = SearchFilter("Words in its names or cause and, with the logs scope, its logs.")


class Failures(ReadableResource):
    """A failure is an allocation that failed or was lost. It is kept after its scheduler has forgotten it."""

    list_query = staticmethod(queries.list_failures)
    get_query = staticmethod(queries.get_failure)
    serializer_class = FailureSerializer
    filters = FailureFilters

    def list(self, request: Request) -> HttpResponseBase:
        page, logs_since = queries.find_failures(self.viewer, self.given_filters(), self.first_cursor())
        response = self.reply_from(page)
        if logs_since is not None:
            response["Whywait-Logs-Searched-Since"] = rfc3339(logs_since)
        return response

    team_members_write = True

    @extend_schema(responses=FailureDetailSerializer)
    def retrieve(self, request: Request, **lookup: str) -> Response:
        return self.in_full(self.get_object())

    @extend_schema(request=PinSerializer, responses=FailureDetailSerializer)
    def partial_update(self, request: Request, pk: str) -> Response:
        """Pins or unpins a failure. A pinned failure and its logs are never swept."""
        failure, asked = self.get_object(), PinSerializer(data=request.data)
        asked.is_valid(raise_exception=True)
        if not ingestion.pin(failure, pinned=asked.validated_data["pinned"]):
            raise exceptions.NotFound("This failure has just expired.")
        return self.in_full(failure)

    def in_full(self, failure: FailureRecord) -> Response:
        found = queries.details_of(self.viewer, failure)
        details = FailureContextSerializer(found).data
        if not found.may_read_logs:
            del details["logs"]
        return Response(self.get_serializer(failure).data | details)


router = SimpleRouter()
router.register("failures", Failures, basename="failures")
router.register("retention", RetentionRules, basename="retention")
urlpatterns = router.urls
