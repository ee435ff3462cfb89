from typing import Any

import django_filters
from django.db.models import QuerySet
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import mixins, serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.utils.urls import replace_query_param

from api.common.authentication import rights_of
from api.common.base import SourceScopedViewSet, TimeField, absolute, read_only_text
from api.common.filters import WorkFilterSet
from dashboard.facts import Reason, Verdict
from dashboard.ledger import queries
from dashboard.ledger.models import Source, WaitRecord
from dashboard.ledger.search import find_work
from dashboard.ledger.wait_details import details_of
from dashboard.limits.queue_positions import explained

NODES_AT_ONCE = 200


class WaitSerializer(serializers.ModelSerializer[WaitRecord]):
    source = read_only_text("source.name")  # type: ignore[assignment]
    namespace = read_only_text("work.namespace")
    job = read_only_text("work.job")
    name = read_only_text("work.name")
    node = read_only_text("node.name", allow_null=True)
    since = TimeField()
    waiting_since = TimeField()
    last_attempt_at = TimeField(allow_null=True)
    ended_at = TimeField(allow_null=True)
    stale = serializers.BooleanField(source="source.stale", read_only=True, help_text="Its source has gone silent.")
    url = serializers.SerializerMethodField()

    class Meta:
        model = WaitRecord
        fields = [
            *("id", "source", "namespace", "job", "name", "work", "node", "pool", "reason", "verdict", "summary"),
            *("advice", "count", "since", "waiting_since", "at_least", "last_attempt_at", "ended_at", "stale", "url"),
        ]

    def get_url(self, wait: WaitRecord) -> str:
        return absolute(self.context["request"], wait.work.get_absolute_url())


class EvidenceSerializer(serializers.Serializer[Any]):
    basis = serializers.ChoiceField(["known", "inferred", "scheduler"])
    text = serializers.CharField()
    time = TimeField(allow_null=True)


class NodeFitSerializer(serializers.Serializer[Any]):
    name = read_only_text("node.name")
    fits = serializers.BooleanField(help_text="It could take a copy now.")
    matches = serializers.BooleanField(help_text="It could take one if it were empty.")
    obstacles = serializers.ListField(child=serializers.CharField())


class HolderSerializer(serializers.Serializer[Any]):
    namespace = read_only_text("work.namespace")
    job = read_only_text("work.job")
    name = read_only_text("work.name")
    node = serializers.CharField()
    count = serializers.IntegerField(source="copies")
    labels = serializers.ListField(child=serializers.CharField(), help_text="Up to 10 of its steps or copies there.")


class WhySerializer(serializers.Serializer[Any]):
    evidence = EvidenceSerializer(many=True)
    nodes = NodeFitSerializer(many=True)
    nodes_inferred = serializers.BooleanField(source="inferred", help_text="Which nodes match is a best guess.")
    holders = HolderSerializer(many=True)


class WaitDetailSerializer(WaitSerializer, WhySerializer):
    nodes_next = serializers.URLField(allow_null=True, help_text="The same wait with its next 200 nodes.")

    class Meta(WaitSerializer.Meta):
        fields = [*WaitSerializer.Meta.fields, "evidence", "nodes", "nodes_inferred", "nodes_next", "holders"]


class NodesOffset(serializers.Serializer[None]):
    nodes_offset = serializers.IntegerField(min_value=0, max_value=10**9, default=0)


class WaitFilter(WorkFilterSet):
    reason = django_filters.ChoiceFilter(choices=[(reason.value, reason.value) for reason in Reason])
    verdict = django_filters.ChoiceFilter(choices=[(verdict.value, verdict.value) for verdict in Verdict])
    pool = django_filters.CharFilter()
    q = django_filters.CharFilter(method="search", max_length=2000, help_text="A job's name, or a scheduler's URL.")

    def search(self, rows: QuerySet[WaitRecord], _: str, words: str) -> QuerySet[WaitRecord]:
        return rows.filter(work__in=find_work(words))


class Waits(mixins.ListModelMixin, SourceScopedViewSet[WaitRecord]):
    """Spans in which copies of a work stand still for one reason."""

    queryset = queries.waits()
    serializer_class = WaitSerializer
    filterset_class = WaitFilter

    def list(self, request: Request, *args: Any, **kwargs: Any) -> Response:
        page = explained(self.paginate_queryset(self.filter_queryset(self.get_queryset())) or ())
        response = self.get_paginated_response(self.get_serializer(page, many=True).data)
        bound = rights_of(request).source_id
        if stale := [source.name for source in Source.objects.all() if source.stale and bound in (None, source.pk)]:
            response["Whywait-Stale-Sources"] = ", ".join(stale)
        return response

    @extend_schema(responses=WaitDetailSerializer, parameters=[OpenApiParameter("nodes_offset", int)])
    def retrieve(self, request: Request, pk: str) -> Response:
        asked = NodesOffset(data=request.query_params)
        asked.is_valid(raise_exception=True)
        offset = asked.validated_data["nodes_offset"]
        [wait] = explained([self.get_object()])
        found = details_of(wait, offset, NODES_AT_ONCE)
        following = replace_query_param(request.build_absolute_uri(), "nodes_offset", offset + NODES_AT_ONCE)
        nodes_next = {"nodes_next": following if found.more_nodes else None}
        return Response(self.get_serializer(wait).data | WhySerializer(found).data | nodes_next)
