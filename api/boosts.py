"""Lists start-up CPU boosts, and takes the reports of the agents that give them."""

import math
import time
from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework import exceptions, serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.routers import SimpleRouter

from api.common.base import TimeField, read_only_text
from api.common.filters import FlagFilter, SourceFilters, TextFilter
from api.common.viewsets import ListResource
from dashboard.boosts import queries, reports
from dashboard.boosts.models import Boost
from dashboard.common.viewer import TokenScope

MOST_IN_A_REPORT = 500
VALUES = ("usual_weight", "raised_weight", "usual_quota", "raised_quota")
SHARED = ("namespace", "job", "name", "allocation", "task", "factor", "asked_factor", "asked_seconds", *VALUES)
TIMES = ("started_at", "until", "ended_at", "ending")


class BoostSerializer(serializers.ModelSerializer[Boost]):
    source = read_only_text("source.name")  # type: ignore[assignment]
    node = read_only_text("node_name", allow_null=True)
    state = serializers.ChoiceField(["active", "ended", "unconfirmed"], read_only=True)
    started_at = TimeField()
    until = TimeField()
    ended_at = TimeField(allow_null=True)

    class Meta:
        model = Boost
        fields = ["id", "source", "node", "state", *SHARED, *TIMES]


class AmountField(serializers.FloatField):
    def __init__(self, **options: Any) -> None:
        super().__init__(min_value=0, max_value=1e11, **options)

    def to_internal_value(self, data: Any) -> float:
        if math.isnan(value := super().to_internal_value(data)):
            self.fail("invalid")
        return value


class ReportedBoostSerializer(serializers.ModelSerializer[Boost]):
    factor = AmountField()
    asked_factor = AmountField()
    asked_seconds = AmountField()
    started_at = AmountField(help_text="Unix seconds, as are the other times.")
    until = AmountField()
    ended_at = AmountField(allow_null=True, default=None)

    class Meta:
        model = Boost
        fields = ["key", *SHARED, *TIMES]
        extra_kwargs = {
            name: {"max_length": 1000, "trim_whitespace": False} for name in ("namespace", "job", "name", "task")
        }

    def validate_started_at(self, value: float) -> float:
        if value > time.time() + 86400:
            raise serializers.ValidationError("This is more than a day ahead. Check the node's clock.")
        return value


class BoostReportSerializer(serializers.Serializer[None]):
    node = serializers.CharField(max_length=64, help_text="The Nomad client's node ID.")
    boosts = serializers.ListField(child=ReportedBoostSerializer(), max_length=MOST_IN_A_REPORT, default=list)


class BoostMaximumSerializer(serializers.Serializer[Any]):
    max_factor = serializers.FloatField(allow_null=True, help_text="Null if the source allows no boost.")
    max_seconds = serializers.IntegerField(allow_null=True)


class BoostFilters(SourceFilters):
    namespace = TextFilter()
    job = TextFilter()
    allocation = TextFilter()
    node = TextFilter()
    open = FlagFilter()


class Boosts(ListResource):
    """A boost gives a task more CPU while it starts. Both active and past boosts are listed."""

    list_query = staticmethod(queries.list_boosts)
    serializer_class = BoostSerializer
    filters = BoostFilters
    write_scope = TokenScope.GATE

    @extend_schema(request=BoostReportSerializer, responses=BoostMaximumSerializer)
    @action(detail=False, methods=["post"])
    def report(self, request: Request) -> Response:
        """Stores the boosts that `whywait agent` reports for a node, and answers with the operator's maximum.

        The source is the token's or, if the token is bound to none, the one that has the node.
        """
        if self.viewer.restricted:
            raise exceptions.PermissionDenied("An agent reports all the work on its node, so its token has no team.")
        body = BoostReportSerializer(data=request.data)
        body.is_valid(raise_exception=True)
        node = body.validated_data["node"]
        source_id = self.viewer.source_id or reports.source_of(node)
        if source_id is None:
            raise exceptions.NotFound("No source that whywait follows has this node.")
        reports.record(source_id, node, [Boost(**fields) for fields in body.validated_data["boosts"]])
        return Response(BoostMaximumSerializer(queries.maximum_of(self.viewer, source_id) or {}).data)


router = SimpleRouter()
router.register("boosts", Boosts, basename="boosts")
urlpatterns = router.urls
