"""Serves waits, and the evidence behind each one."""

from typing import Any

from django.http import HttpResponseBase
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.utils.urls import replace_query_param

from api.common.base import TimeField, absolute_url, read_only_text, validated
from api.common.filters import ChoiceFilter, SearchFilter, TextFilter, WindowFilters, WorkAndNodeFilters
from api.common.selection import stale_header
from api.common.viewsets import ReadableResource
from api.estimates import EstimateSerializer
from dashboard.facts import Reason, Verdict
from dashboard.ledger.models import WaitRecord
from dashboard.ledger.queries.sources import all_sources
from dashboard.waits import queries

NODES_AT_ONCE = 200


class WaitSerializer(serializers.ModelSerializer[WaitRecord]):
    source = read_only_text("source.name")  # type: ignore[assignment]
    namespace = read_only_text("work.namespace")
    job = read_only_text("work.job")
    name = read_only_text("work.name")
    parent = read_only_text("work.parent")  # type: ignore[assignment]
    node = read_only_text("node.name", allow_null=True)
    since = TimeField()
    waiting_since = TimeField()
    last_attempt_at = TimeField(allow_null=True)
    ended_at = TimeField(allow_null=True)
    stale = serializers.BooleanField(source="source.stale", read_only=True, help_text="Its source has gone silent.")
    approximate = serializers.BooleanField(read_only=True, help_text="For some of its time only a mean count is kept.")
    estimate = EstimateSerializer(allow_null=True, read_only=True)
    no_estimate = serializers.CharField(allow_null=True, read_only=True, help_text="Why an open wait has no estimate.")
    url = serializers.SerializerMethodField()

    class Meta:
        model = WaitRecord
        fields = [
            *("id", "source", "namespace", "job", "name", "work", "node", "pool", "reason", "verdict", "summary"),
            *("advice", "count", "since", "waiting_since", "at_least", "last_attempt_at", "ended_at", "stale", "url"),
            *("estimate", "no_estimate", "approximate", "parent"),
        ]

    def get_url(self, wait: WaitRecord) -> str:
        return absolute_url(self.context["request"], wait.work.get_absolute_url())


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
    """A holder is one work's copies on one node. Work that the reader may not see has no namespace or name."""

    namespace = read_only_text("work.namespace", default="")
    job = serializers.CharField()
    name = read_only_text("work.name", default="")
    parent = read_only_text("work.parent", default="")  # type: ignore[assignment]
    node = serializers.CharField()
    cpu = serializers.IntegerField(allow_null=True, help_text="MHz that these copies hold together.")
    memory = serializers.IntegerField(allow_null=True, help_text="MB that these copies hold together.")
    memory_unit = serializers.CharField(help_text="`MB` or `MiB`, as its scheduler calls 2**20 bytes.")
    millicores = serializers.IntegerField(allow_null=True, help_text="Their CPU on Kubernetes, where `cpu` is null.")
    kind = serializers.CharField(help_text="`batch` ends by itself and `service` does not. Empty if unknown.")
    stuck = serializers.CharField(
        allow_null=True, help_text="The reason for which it waits itself, unless that clears."
    )
    work = serializers.IntegerField(source="work.pk", read_only=True, allow_null=True)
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


class WaitFilters(WorkAndNodeFilters, WindowFilters):
    reason = ChoiceFilter(Reason)
    verdict = ChoiceFilter(Verdict)
    pool = TextFilter()
    q = SearchFilter("A job's name, a scheduler's URL, a pod's name, or the id of an allocation or evaluation.")


class Waits(ReadableResource):
    """A wait is a span of time in which copies of some work stand still for one reason."""

    list_query = staticmethod(queries.list_waits)
    get_query = staticmethod(queries.get_wait)
    serializer_class = WaitSerializer
    filters = WaitFilters

    def list(self, request: Request) -> HttpResponseBase:
        response = super().list(request)
        for header, value in stale_header(all_sources(self.viewer)).items():
            response[header] = value
        return response

    @extend_schema(responses=WaitDetailSerializer, parameters=[OpenApiParameter("nodes_offset", int)])
    def retrieve(self, request: Request, **lookup: str) -> Response:
        offset = validated(NodesOffset, request.query_params)["nodes_offset"]
        wait = self.get_object()
        found = queries.details_of(self.viewer, wait, offset, NODES_AT_ONCE)
        following = replace_query_param(request.build_absolute_uri(), "nodes_offset", offset + NODES_AT_ONCE)
        nodes_next = {"nodes_next": following if found.more_nodes else None}
        return Response(self.get_serializer(wait).data | WhySerializer(found).data | nodes_next)
