"""Serves the percentiles of how long work took to run."""

from typing import Any

from django.urls import path
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from api.common.authentication import viewer_of
from api.common.base import validated
from api.common.filters import MomentField
from api.common.selection import WindowQuery, name_parameter, sources_for, stale_header
from api.demand import DemandList
from dashboard.delays.queries.history import percentiles_by_phase
from dashboard.delays.selection import Selection


class DelaysQuery(WindowQuery):
    source = name_parameter("A source's name.")  # type: ignore[assignment]
    namespace = name_parameter("A namespace or team.")
    job = name_parameter("A job, with those dispatched or launched from it.")
    pool = name_parameter("The pool of the node that it ran on or, without one, that it waited for.")
    node = name_parameter("A node's name.")
    since = MomentField(required=False, help_text="Started at or after this. By default a day before `until`, or now.")
    until = MomentField(required=False, help_text="Started before this.")


class PhaseSerializer(serializers.Serializer[Any]):
    count = serializers.IntegerField(source="size")
    p50 = serializers.FloatField(allow_null=True)
    p95 = serializers.FloatField(allow_null=True)
    p99 = serializers.FloatField(allow_null=True)
    max = serializers.FloatField(allow_null=True)


class DelaysSerializer(serializers.Serializer[Any]):
    queued = PhaseSerializer(help_text="From being wanted to being placed, where that is known.")
    held = PhaseSerializer(help_text="At the gate, or on a node for any reason but starting.")
    starting = PhaseSerializer(help_text="The rest of the time from being placed to running.")
    total = PhaseSerializer()


class Delays(APIView):
    """These are exact nearest-rank percentiles of the seconds that allocations took to run, over up to 30 days."""

    per_source = True

    @extend_schema(parameters=[DelaysQuery], responses=DelaysSerializer)
    def get(self, request: Request) -> Response:
        asked = validated(DelaysQuery, request.query_params)
        since, until = (asked.pop(end).timestamp() if end in asked else None for end in ("since", "until"))
        sources = sources_for(request, asked.pop("source", ""))
        found = percentiles_by_phase(viewer_of(request), Selection(sources, **asked), since, until)
        return Response(DelaysSerializer(found).data, headers=stale_header(sources))


urlpatterns = [path("delays/", Delays.as_view()), path("demand/", DemandList.as_view())]
