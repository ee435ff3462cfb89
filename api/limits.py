from copy import copy
from typing import Any

from django.core.exceptions import ValidationError
from rest_framework import mixins, serializers
from rest_framework.routers import SimpleRouter

from api.common.authentication import rights_of
from api.common.base import SourceScopedViewSet, StrictSerializer
from api.common.filters import SourceFilterSet
from api.gate.views import NameField, source_for
from dashboard.limits import operator_actions
from dashboard.limits.models import AT_LEAST_ONE, Limit


class LimitSerializer(StrictSerializer[Limit]):
    source = NameField(help_text="A source's name.")  # type: ignore[assignment]

    class Meta:
        model = Limit
        fields = ["id", "source", "kind", "per", "pool", "node", "max", "mode", "start_timeout"]
        extra_kwargs = {
            "pool": {"allow_null": True},
            "node": {"allow_null": True},
            "max": {"error_messages": {"min_value": AT_LEAST_ONE}},
        }

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        attrs |= {name: "" for name in ("pool", "node") if name in attrs and attrs[name] is None}
        if "source" in attrs:
            attrs["source"] = source_for(self.context["request"], attrs["source"])
            if self.instance and attrs["source"] != self.instance.source:
                raise serializers.ValidationError({"source": "A limit cannot move to another source."})
        try:
            self.applied(attrs).clean()
        except ValidationError as error:
            raise serializers.ValidationError(error.message_dict) from None
        return attrs

    def applied(self, attrs: dict[str, Any]) -> Limit:
        limit = copy(self.instance) or Limit()
        for name, value in attrs.items():
            setattr(limit, name, value)
        return limit

    def save(self, **kwargs: Any) -> Limit:
        self.instance = self.applied(self.validated_data)
        operator_actions.save_limit(self.instance, rights_of(self.context["request"]).name)
        return self.instance


class Limits(
    mixins.ListModelMixin,
    mixins.CreateModelMixin,
    mixins.RetrieveModelMixin,
    mixins.UpdateModelMixin,
    mixins.DestroyModelMixin,
    SourceScopedViewSet[Limit],
):
    """Caps on how much may be starting or active at once. A change acts at once."""

    queryset = Limit.objects.select_related("source")
    serializer_class = LimitSerializer
    filterset_class = SourceFilterSet

    def perform_destroy(self, instance: Limit) -> None:
        operator_actions.delete_limit(instance, rights_of(self.request).name)


router = SimpleRouter()
router.register("limits", Limits)
urlpatterns = router.urls
