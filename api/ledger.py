"""Sources, nodes, work and allocations."""

import django_filters
from django.db.models import QuerySet
from rest_framework import mixins, serializers

from api.common.base import SourceScopedViewSet, TimeField, absolute, read_only_text
from api.common.filters import SourceFilterSet, WorkFilterSet
from dashboard.facts import GONE
from dashboard.ledger.models import AllocationRecord, NodeRecord, Phase, Source, SourceState, WorkRecord
from dashboard.ledger.search import find_work


class SourceSerializer(serializers.ModelSerializer[Source]):
    state = serializers.ChoiceField([state.value for state in SourceState], read_only=True)
    last_heard_at = TimeField(allow_null=True)

    class Meta:
        model = Source
        fields = ["name", "kind", "state", "detail", "last_heard_at"]


class Sources(mixins.ListModelMixin, mixins.RetrieveModelMixin, SourceScopedViewSet[Source]):
    """Where facts come from, and whether each is current."""

    queryset = Source.objects.all()
    serializer_class = SourceSerializer
    source_field = "pk"
    lookup_field = "name"
    lookup_value_regex = "[^/]+"


class NodeSerializer(serializers.ModelSerializer[NodeRecord]):
    source = read_only_text("source.name")  # type: ignore[assignment]
    stale = serializers.BooleanField(source="source.stale", read_only=True)
    notes = serializers.SerializerMethodField()

    class Meta:
        model = NodeRecord
        fields = [
            *("id", "source", "key", "name", "pool", "state", "starting", "held", "running"),
            *("max_starting", "max_active", "notes", "stale"),
        ]

    def get_notes(self, node: NodeRecord) -> list[str]:
        return [note.text for note in node.notes]


class NodeFilter(SourceFilterSet):
    pool = django_filters.CharFilter()
    name = django_filters.CharFilter()
    state = django_filters.CharFilter()


class Nodes(mixins.ListModelMixin, mixins.RetrieveModelMixin, SourceScopedViewSet[NodeRecord]):
    """Nomad clients, Concourse workers and other machines, while their scheduler lists them."""

    queryset = NodeRecord.objects.exclude(state=GONE).select_related("source").defer("shape_json")
    serializer_class = NodeSerializer
    filterset_class = NodeFilter


class WorkSerializer(serializers.ModelSerializer[WorkRecord]):
    source = read_only_text("source.name")  # type: ignore[assignment]
    url = serializers.SerializerMethodField()
    scheduler_url = read_only_text("link")

    class Meta:
        model = WorkRecord
        fields = ["id", "source", "namespace", "job", "name", "parent", "url", "scheduler_url"]

    def get_url(self, work: WorkRecord) -> str:
        return absolute(self.context["request"], work.get_absolute_url())


class WorkFilter(SourceFilterSet):
    namespace = django_filters.CharFilter()
    job = django_filters.CharFilter()
    name = django_filters.CharFilter()
    parent = django_filters.CharFilter()
    q = django_filters.CharFilter(method="search", max_length=2000, help_text="A job's name, or a scheduler's URL.")

    def search(self, rows: QuerySet[WorkRecord], _: str, words: str) -> QuerySet[WorkRecord]:
        return rows & find_work(words)


class Works(mixins.ListModelMixin, mixins.RetrieveModelMixin, SourceScopedViewSet[WorkRecord]):
    """Task groups, builds and pushed work."""

    queryset = WorkRecord.objects.select_related("source")
    serializer_class = WorkSerializer
    filterset_class = WorkFilter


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

    class Meta:
        model = AllocationRecord
        fields = [
            *("id", "source", "namespace", "job", "name", "work", "key", "label", "node", "phase", "outcome"),
            *("wanted_at", "placed_at", "started_at", "ended_at"),
        ]


class AllocationFilter(WorkFilterSet):
    key = django_filters.CharFilter(help_text="The scheduler's id for it.")
    phase = django_filters.ChoiceFilter(choices=[(phase.value, phase.value) for phase in Phase])


class Allocations(mixins.ListModelMixin, mixins.RetrieveModelMixin, SourceScopedViewSet[AllocationRecord]):
    """Placed copies of work."""

    queryset = AllocationRecord.objects.select_related("source", "work", "node").defer("node__shape_json")
    serializer_class = AllocationSerializer
    filterset_class = AllocationFilter
