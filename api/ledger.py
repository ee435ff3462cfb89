"""Serves sources, nodes, work and allocations."""

from django.http import HttpResponseBase
from django.urls import reverse
from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from api.common.base import TimeField, absolute_url, read_only_text
from api.common.filters import (
    ChoiceFilter,
    JobFilters,
    SearchFilter,
    SourceFilters,
    TextFilter,
    WindowFilters,
    WorkAndNodeFilters,
)
from api.common.viewsets import ReadableResource
from dashboard.ledger.models import AllocationRecord, NodeRecord, Phase, Source, SourceState, WorkRecord
from dashboard.ledger.queries import nodes, sources, work
from dashboard.ledger.search import url_problem
from dashboard.waits import standing


@extend_schema_field({"type": "integer", "nullable": True})
class ResourceField(serializers.ReadOnlyField):
    """Shows an amount of a resource. The ledger has zero for one that is not known."""

    def to_representation(self, value: int) -> int | None:
        return value or None


class SourceSerializer(serializers.ModelSerializer[Source]):
    state = serializers.ChoiceField([state.value for state in SourceState], read_only=True)
    last_heard_at = TimeField(allow_null=True)

    class Meta:
        model = Source
        fields = ["name", "kind", "state", "detail", "last_heard_at"]


class Sources(ReadableResource):
    """A source is a scheduler that whywait reads. Its state says whether its data is current."""

    list_query = staticmethod(sources.list_sources)
    get_query = staticmethod(sources.get_source)
    serializer_class = SourceSerializer
    lookup_field = "name"
    lookup_value_regex = "[^/]+"


class NodeSerializer(serializers.ModelSerializer[NodeRecord]):
    source = read_only_text("source.name")  # type: ignore[assignment]
    stale = serializers.BooleanField(source="source.stale", read_only=True)
    notes = serializers.SerializerMethodField()
    cpu = ResourceField(source="shape.room.cpu", help_text="The MHz that it offers, if known.")
    millicores = ResourceField(source="shape.room.millicores", help_text="Its CPU on Kubernetes, where `cpu` is null.")
    memory = ResourceField(source="shape.room.memory", help_text="The MB that it offers, if known.")

    class Meta:
        model = NodeRecord
        fields = [
            *("id", "source", "key", "name", "pool", "state", "starting", "held", "running"),
            *("cpu", "memory", "max_starting", "max_active", "notes", "stale", "millicores"),
        ]

    def get_notes(self, node: NodeRecord) -> list[str]:
        return [note.text for note in node.notes]


class NodeFilters(SourceFilters):
    pool = TextFilter()
    name = TextFilter()
    state = TextFilter()


class Nodes(ReadableResource):
    """A node is a Nomad client, a Concourse worker, a Kubernetes node or another machine that is still listed."""

    list_query = staticmethod(nodes.list_nodes)
    get_query = staticmethod(nodes.get_listed_node)
    serializer_class = NodeSerializer
    filters = NodeFilters


class WorkSerializer(serializers.ModelSerializer[WorkRecord]):
    source = read_only_text("source.name")  # type: ignore[assignment]
    url = serializers.SerializerMethodField()
    scheduler_url = read_only_text("link")
    state = serializers.ChoiceField([state.value for state in standing.WorkState], read_only=True)
    state_since = TimeField()
    running = serializers.IntegerField(read_only=True)
    failure_url = serializers.SerializerMethodField()

    class Meta:
        model = WorkRecord
        fields = [
            *("id", "source", "namespace", "job", "name", "parent", "url", "scheduler_url"),
            *("state", "state_since", "running", "failure_url"),
        ]

    def get_failure_url(self, record: WorkRecord) -> str | None:
        path = record.failure_id and reverse("failure", args=[record.failure_id])
        return absolute_url(self.context["request"], path) if path else None

    def get_url(self, record: WorkRecord) -> str:
        return absolute_url(self.context["request"], record.get_absolute_url())


class WorkFilters(JobFilters):
    q = SearchFilter("A job's name, a scheduler's URL, or the id of an allocation or evaluation.")


class Works(ReadableResource):
    """A piece of work is a Nomad task group, a Concourse build, a pod's topmost owner or something pushed."""

    list_query = staticmethod(standing.list_work)
    get_query = staticmethod(standing.get_work)
    serializer_class = WorkSerializer
    filters = WorkFilters

    def list(self, request: Request) -> HttpResponseBase:
        response = super().list(request)
        if (
            isinstance(response, Response)
            and not response.data["results"]
            and (problem := url_problem(self.given_filters().get("q", "")))
        ):
            response.data["problem"] = problem
        return response


class AllocationSerializer(serializers.ModelSerializer[AllocationRecord]):
    source = read_only_text("source.name")  # type: ignore[assignment]
    namespace = read_only_text("work.namespace")
    job = read_only_text("work.job")
    name = read_only_text("work.name")
    node = read_only_text("node.name")
    wanted_at = TimeField(allow_null=True)
    placed_at = TimeField()
    started_at = TimeField(allow_null=True)
    ended_at = TimeField(allow_null=True)
    cpu = ResourceField(source="claim.room.cpu", help_text="The MHz that it reserves, if known.")
    millicores = ResourceField(source="claim.room.millicores", help_text="Its CPU on Kubernetes, where `cpu` is null.")
    memory = ResourceField(source="claim.room.memory", help_text="The MB that it reserves, if known.")

    class Meta:
        model = AllocationRecord
        fields = [
            *("id", "source", "namespace", "job", "name", "work", "key", "label", "node", "phase", "outcome"),
            *("wanted_at", "placed_at", "started_at", "ended_at", "cpu", "memory", "millicores"),
        ]


class AllocationFilters(WorkAndNodeFilters, WindowFilters):
    key = TextFilter("The scheduler's id for it.")
    phase = ChoiceFilter(Phase)


class Allocations(ReadableResource):
    """An allocation is a copy of some work that has been placed on a node."""

    list_query = staticmethod(work.list_allocations)
    get_query = staticmethod(work.get_allocation)
    serializer_class = AllocationSerializer
    filters = AllocationFilters
