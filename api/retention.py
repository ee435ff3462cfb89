"""Serves the rules that say how long failures are kept."""

from typing import Any

from rest_framework import exceptions, serializers

from api.common.authentication import viewer_of
from api.common.base import StrictSerializer, with_changes
from api.common.filters import SourceFilters
from api.common.viewsets import EditableResource
from dashboard.ledger.models import Source
from dashboard.ledger.queries.sources import bound_source, find_source
from dashboard.retention import rules
from dashboard.retention.models import LONGEST_NAME, RetentionRule
from dashboard.retention.queries import rules as queries


class AnyName(serializers.CharField):
    """Takes a name, or null for any name. Null is stored as an empty string."""

    def __init__(self, **options: Any) -> None:
        super().__init__(max_length=LONGEST_NAME, required=False, allow_null=True, allow_blank=True, **options)

    def run_validation(self, data: Any = serializers.empty) -> Any:
        if isinstance(data, str) and data.isspace():  # A name that is trimmed to nothing would widen the rule.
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
        viewer = viewer_of(self.context["request"])
        source = find_source(viewer, name)
        if viewer.source_id is not None and name and source is None:
            raise exceptions.PermissionDenied("This token is bound to another source.")
        if name and source is None:
            raise serializers.ValidationError(f"There is no source named {name}.")
        return source

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        if self.instance is None and rules.is_full():
            raise serializers.ValidationError(rules.TOO_MANY_RULES)
        bound = bound_source(viewer_of(self.context["request"]))
        return attrs | {"source": bound} if bound else attrs


class RetentionRules(EditableResource):
    """A rule says how long failures are kept. The most specific wins, then the longest. The default is 14 days."""

    list_query = staticmethod(queries.list_rules)
    get_query = staticmethod(queries.get_rule)
    serializer_class = RetentionRuleSerializer
    filters = SourceFilters

    def store(self, instance: RetentionRule | None, changes: dict[str, Any]) -> RetentionRule:
        rule = with_changes(instance or RetentionRule(), changes)
        rules.save_rule(rule, self.viewer.name)
        return rule

    def remove(self, instance: RetentionRule) -> None:
        rules.delete_rule(instance)
