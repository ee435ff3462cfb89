from typing import Any

from rest_framework import exceptions, serializers, viewsets

from api.common.authentication import rights_of
from api.common.base import SourceScopedViewSet, StrictSerializer
from api.common.filters import SourceFilterSet
from dashboard.common import live
from dashboard.ledger.models import Source
from dashboard.retention import rules
from dashboard.retention.models import LONGEST_NAME, RetentionRule


class AnyName(serializers.CharField):
    """A name, or null for any, which is stored as empty."""

    def __init__(self, **options: Any) -> None:
        super().__init__(max_length=LONGEST_NAME, required=False, allow_null=True, allow_blank=True, **options)

    def run_validation(self, data: Any = serializers.empty) -> Any:
        if isinstance(data, str) and data.isspace():  # Trimmed to nothing, it would widen the rule.
            raise serializers.ValidationError("Give a name, or null for any.")
        return super().run_validation(data) or ""

    def get_attribute(self, instance: Any) -> Any:
        return super().get_attribute(instance) or None


class RetentionRuleSerializer(StrictSerializer[RetentionRule]):
    source = AnyName(help_text="A source's name.")  # type: ignore[assignment]
    namespace = AnyName()
    job = AnyName(help_text="Also covers the jobs dispatched or launched from it.")

    class Meta:
        model = RetentionRule
        fields = ["id", "source", "namespace", "job", "keep_failed_for", "changed_by", "changed_at"]
        extra_kwargs = {"keep_failed_for": {"error_messages": {"invalid": "Give a whole number of seconds."}}}

    def validate_source(self, name: str) -> Source | None:
        bound = rights_of(self.context["request"]).source_id
        source = Source.objects.filter(name=name).first()
        if bound is not None and name and (source is None or source.pk != bound):
            raise exceptions.PermissionDenied("This token is bound to another source.")
        if name and source is None:
            raise serializers.ValidationError(f"There is no source named {name}.")
        return source

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        if self.instance is None and rules.is_full():
            raise serializers.ValidationError(rules.TOO_MANY_RULES)
        held = rights_of(self.context["request"])
        bound = {} if held.source_id is None else {"source": Source.objects.get(pk=held.source_id)}
        return attrs | bound | {"changed_by": held.name}


class RetentionRules(SourceScopedViewSet[RetentionRule], viewsets.ModelViewSet[RetentionRule]):
    """How long failures are kept. The most specific rule wins, then the longest. Without one it is 14 days."""

    queryset = RetentionRule.objects.select_related("source")
    serializer_class = RetentionRuleSerializer
    filterset_class = SourceFilterSet

    def perform_create(self, serializer: serializers.BaseSerializer[RetentionRule]) -> None:
        serializer.save()
        live.publish("failures")

    perform_update = perform_create

    def perform_destroy(self, instance: RetentionRule) -> None:
        instance.delete()
        live.publish("failures")
