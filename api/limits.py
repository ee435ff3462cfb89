"""Serves the limits that the gate enforces or watches."""

from typing import Any

from django.core.exceptions import ValidationError
from rest_framework import serializers
from rest_framework.routers import SimpleRouter

from api.common.base import StrictSerializer, with_changes
from api.common.filters import SourceFilters
from api.common.viewsets import EditableResource
from api.gate.views import NameField, source_for
from dashboard.limits import operator_actions, queries
from dashboard.limits.models import AT_LEAST_ONE, Limit

FILTERS = ("pool", "node", "namespace", "job")


class LimitSerializer(StrictSerializer[Limit]):
    source = NameField(help_text="A source's name.")  # type: ignore[assignment]

    class Meta:
        model = Limit
        fields = [
            "id",
            "source",
            "kind",
            "per",
            "pool",
            "node",
            "namespace",
            "job",
            "max",
            "mode",
            "order",
            "start_timeout",
        ]
        extra_kwargs = {
            **{name: {"allow_null": True} for name in FILTERS},
            "max": {"error_messages": {"min_value": AT_LEAST_ONE}},
        }

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        attrs |= {name: "" for name in FILTERS if name in attrs and attrs[name] is None}
        if "source" in attrs:
            attrs["source"] = source_for(self.context["request"], attrs["source"])
            if self.instance and attrs["source"] != self.instance.source:
                raise serializers.ValidationError({"source": "A limit cannot move to another source."})
        try:
            with_changes(self.instance or Limit(), attrs).clean()
        except ValidationError as error:
            raise serializers.ValidationError(error.message_dict) from None
        return attrs


class Limits(EditableResource):
    """A limit caps how much may be starting or active at once. A change takes effect immediately."""

    list_query = staticmethod(queries.list_limits)
    get_query = staticmethod(queries.get_limit)
    serializer_class = LimitSerializer
    filters = SourceFilters

    def store(self, instance: Limit | None, changes: dict[str, Any]) -> Limit:
        limit = with_changes(instance or Limit(), changes)
        operator_actions.save_limit(limit, self.viewer.name)
        return limit

    def remove(self, instance: Limit) -> None:
        operator_actions.delete_limit(instance, self.viewer.name)


router = SimpleRouter()
router.register("limits", Limits, basename="limits")
urlpatterns = router.urls
