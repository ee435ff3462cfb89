"""Sources, nodes, work and allocations."""

import django_filters
from django.db.models import QuerySet
from rest_framework import mixins, serializers

from api.base import PerSource, Time, absolute, text
from api.filters import BySource, ByWork
from dashboard.facts import GONE
from dashboard.ledger.models import Allocation, Node, Phase, Source, State, Work
from dashboard.ledger.search import find_work


class SourceSerializer(serializers.ModelSerializer[Source]):
    state = serializers.ChoiceField([state.value for state in State], read_only=True)
    last_heard_at = Time(allow_null=True)

    class Meta:
        model = Source
        fields = ["name", "kind", "state", "detail", "last_heard_at"]


class Sources(mixins.ListModelMixin, mixins.RetrieveModelMixin, PerSource[Source]):
    """Where facts come from, and whether each is current."""

    queryset = Source.objects.all()
    serializer_class = SourceSerializer
    source_field = "pk"
    lookup_field = "name"
    lookup_value_regex = "[^/]+"


class NodeSerializer(serializers.ModelSerializer[Node]):
    source = text("source.name")  # type: ignore[assignment]
    stale = serializers.BooleanField(source="source.stale", read_only=True)
    notes = serializers.SerializerMethodField()

    class Meta:
        model = Node
        fields = [
            *("id", "source", "key", "name", "pool", "state", "starting", "held", "running"),
            *("max_starting", "max_active", "notes", "stale"),
        ]

    def get_notes(self, node: Node) -> list[str]:
        return [note.text for note in node.notes]


class NodeFilter(BySource):
    pool = django_filters.CharFilter()
    name = django_filters.CharFilter()
    state = django_filters.CharFilter()


class Nodes(mixins.ListModelMixin, mixins.RetrieveModelMixin, PerSource[Node]):
    """Nomad clients, Concourse workers and other machines, while their scheduler lists them."""

    queryset = Node.objects.exclude(state=GONE).select_related("source").defer("shape_json")
    serializer_class = NodeSerializer
    filterset_class = NodeFilter


class WorkSerializer(serializers.ModelSerializer[Work]):
    source = text("source.name")  # type: ignore[assignment]
    url = serializers.SerializerMethodField()
    scheduler_url = text("link")

    class Meta:
        model = Work
        fields = ["id", "source", "namespace", "job", "name", "parent", "url", "scheduler_url"]

    def get_url(self, work: Work) -> str:
        return absolute(self.context["request"], work.get_absolute_url())


class WorkFilter(BySource):
    namespace = django_filters.CharFilter()
    job = django_filters.CharFilter()
    name = django_filters.CharFilter()
    parent = django_filters.CharFilter()
    q = django_filters.CharFilter(method="search", max_length=2000, help_text="A job's name, or a scheduler's URL.")

    def search(self, rows: QuerySet[Work], _: str, words: str) -> QuerySet[Work]:
        return rows & find_work(words)


class Works(mixins.ListModelMixin, mixins.RetrieveModelMixin, PerSource[Work]):
    """Task groups, builds and pushed work."""

    queryset = Work.objects.select_related("source")
    serializer_class = WorkSerializer
    filterset_class = WorkFilter


class AllocationSerializer(serializers.ModelSerializer[Allocation]):
    source = text("source.name")  # type: ignore[assignment]
    namespace = text("work.namespace")
    job = text("work.job")
    name = text("work.name")
    node = text("node.name")
    wanted_at = Time(allow_null=True)
    placed_at = Time()
    started_at = Time(allow_null=True)
    ended_at = Time(allow_null=True)

    class Meta:
        model = Allocation
        fields = [
            *("id", "source", "namespace", "job", "name", "work", "key", "label", "node", "phase", "outcome"),
            *("wanted_at", "placed_at", "started_at", "ended_at"),
        ]


class AllocationFilter(ByWork):
    key = django_filters.CharFilter(help_text="The scheduler's id for it.")
    phase = django_filters.ChoiceFilter(choices=[(phase.value, phase.value) for phase in Phase])


class Allocations(mixins.ListModelMixin, mixins.RetrieveModelMixin, PerSource[Allocation]):
    """Placed copies of work."""

    queryset = Allocation.objects.select_related("source", "work", "node").defer("node__shape_json")
    serializer_class = AllocationSerializer
    filterset_class = AllocationFilter
