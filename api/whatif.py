"""Serves replays of the past with a limit, or with more or fewer nodes."""

from typing import Any

from django.urls import path
from drf_spectacular.utils import OpenApiResponse, extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from api.common.authentication import viewer_of
from api.common.base import validated, with_changes
from api.common.filters import MomentField
from api.common.selection import name_parameter
from api.delays import PhaseSerializer
from api.gate.views import source_for
from api.limits import LimitSerializer
from dashboard.common.ids import LARGEST_ID
from dashboard.common.viewer import TokenScope
from dashboard.ledger.models import Source
from dashboard.limits.models import Limit
from dashboard.limits.queries import get_limit
from dashboard.whatif.questions import LARGEST_NODE, MOST_ADDED_NODES, AddedNodes, Question, Unanswerable, window_of

PATIENCE = 60  # A request waits this many seconds for other replays to end.


def node_size(unit: str) -> serializers.IntegerField:
    help_text = f"{unit} of each node. By default, that of most nodes in the pool."
    return serializers.IntegerField(
        min_value=1, max_value=LARGEST_NODE, required=False, allow_null=True, help_text=help_text
    )


class AddedNodesSerializer(serializers.Serializer[None]):
    pool = name_parameter("It may be left out if the source has only one.")
    count = serializers.IntegerField(
        min_value=-MOST_ADDED_NODES, max_value=MOST_ADDED_NODES, help_text="A negative count takes nodes away."
    )
    cpu = node_size("MHz")
    millicores = node_size("On Kubernetes, in place of `cpu`, the millicores")
    memory = node_size("MB")


def added_nodes(source: Source, given: dict[str, Any]) -> AddedNodes:
    scale = source.dialect.scale
    if any(given.get(name) for name in ("cpu", "millicores") if name != scale.cpu):
        message = f"{source.connector.label} counts CPU in {scale.cpu_unit}. Give it as `{scale.cpu}`."
        raise serializers.ValidationError({"add_nodes": [message]})
    return AddedNodes(given.get("pool"), given["count"], given.get(scale.cpu), given.get("memory"))


class WhatIfQuery(serializers.Serializer[None]):
    source = name_parameter("By default, the one that the token is bound to.")  # type: ignore[assignment]
    since = MomentField(required=False, help_text="By default a week before `until`, and at most 31 days before it.")
    until = MomentField(required=False, help_text="By default now.")
    limit = serializers.DictField(
        required=False, allow_null=True, help_text="As in `limits/`. With an `id`, it takes that limit's place."
    )
    add_nodes = AddedNodesSerializer(required=False, allow_null=True)

    def validate(self, asked: dict[str, Any]) -> dict[str, Any]:
        if asked.get("limit") is None and asked.get("add_nodes") is None:
            raise serializers.ValidationError("Give a limit or add_nodes.")
        return asked


class GateHoldsSerializer(serializers.Serializer[Any]):
    count = serializers.IntegerField(source="starts")
    seconds = serializers.FloatField(help_text="Their time at the gate, added up.")
    max = serializers.FloatField(source="longest")


class CrowdEffectSerializer(serializers.Serializer[Any]):
    crowd = serializers.IntegerField(help_text="The largest crowd of starts on one node that was seen often.")
    slowdown = serializers.FloatField(help_text="A start took this many times as long in it as in the smallest.")
    suggested_max = serializers.IntegerField(help_text="For a limit of starting per node.")


class ComparisonSerializer(serializers.Serializer[Any]):
    actual = PhaseSerializer(help_text="The `total` of `delays/` for this window.")
    replayed = PhaseSerializer(help_text="The same starts, replayed with nothing changed.")
    changed = PhaseSerializer(help_text="The same starts, replayed with the change.")
    trusted = serializers.BooleanField(help_text="`replayed` is close enough to `actual` to rely on `changed`.")
    held = GateHoldsSerializer(help_text="The starts that wait at the gate with the change.")
    unstarted = serializers.IntegerField(help_text="With the change, this many never start.")
    crowding = CrowdEffectSerializer(allow_null=True, help_text="If set, `changed` assumes a gain from smaller crowds.")
    notes = serializers.ListField(child=serializers.CharField(), help_text="What the answer assumes or leaves out.")


def proposed_limit(request: Request, source: Source, fields: dict[str, Any]) -> Limit:
    """Checks a limit as `limits/` would. One with an id is the saved limit, with the given fields changed."""
    try:
        pk = serializers.IntegerField(min_value=0, max_value=LARGEST_ID, allow_null=True).run_validation(
            fields.get("id")
        )
        saved = None if pk is None else get_limit(viewer_of(request), pk)
        data, context = {"source": source.name} | fields, {"request": request}
        checked = LimitSerializer(saved, data=data, partial=bool(saved), context=context)
        checked.is_valid(raise_exception=True)
    except serializers.ValidationError as error:
        raise serializers.ValidationError({"limit": error.detail}) from None
    if checked.validated_data["source"] != source:
        raise serializers.ValidationError({"limit": {"source": ["It is not the source that is replayed."]}})
    return with_changes(saved or Limit(), checked.validated_data)


class WhatIf(APIView):
    """Replays a window of the past without a change and with it. Nothing is stored."""

    per_source = True
    write_scope = TokenScope.READ

    @extend_schema(
        operation_id="what_if",
        request=WhatIfQuery,
        responses={200: ComparisonSerializer, 503: OpenApiResponse(description="Other replays are running.")},
    )
    def post(self, request: Request) -> Response:
        from dashboard.whatif import running  # This loads NumPy, which is large.

        asked = validated(WhatIfQuery, request.data)
        source = source_for(request, asked.get("source"))
        limit = None if asked.get("limit") is None else proposed_limit(request, source, asked["limit"])
        nodes = asked.get("add_nodes")
        added = added_nodes(source, nodes) if nodes else None
        try:
            window = window_of(
                source, *(asked[end].timestamp() if end in asked else None for end in ("since", "until"))
            )
            found = running.answer(Question(viewer_of(request), source, *window, limit, added), PATIENCE)
        except Unanswerable as error:
            raise serializers.ValidationError({error.field: [error.message]}) from None
        except running.ReplayUnavailable as error:
            return Response({"detail": str(error)}, 503, headers={"Retry-After": "10"})
        return Response(ComparisonSerializer(found).data)


urlpatterns = [path("what-if/", WhatIf.as_view())]
