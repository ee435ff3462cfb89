"""Tells autoscalers how many nodes each pool lacks."""

from typing import Any

from django.http import HttpResponseBase
from drf_spectacular.utils import OpenApiResponse, extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from api.common.authentication import viewer_of
from api.common.base import validated
from api.common.downloads import FORMAT, csv_response, wants_csv
from api.common.pagination import PageQuery, page_response
from api.common.selection import name_parameter, sources_for
from dashboard.delays.queries.demand import Demand, demand_of


class DemandQuery(PageQuery):
    source = name_parameter("A source's name.")  # type: ignore[assignment]
    pool = name_parameter("A pool, which gets a row of zeros if nothing waits for it.")


class DemandSerializer(serializers.Serializer[Any]):
    source = serializers.CharField()  # type: ignore[assignment]
    pool = serializers.CharField(allow_blank=True)
    waiting = serializers.IntegerField(help_text="Copies that more nodes would let run.")
    cpu = serializers.IntegerField(help_text="The MHz that they ask for, where the scheduler says.")
    memory = serializers.IntegerField(help_text="The MB that they ask for, where the scheduler says.")
    nodes_wanted = serializers.IntegerField(allow_null=True, help_text="Additional nodes; null if unknown.")
    millicores = serializers.IntegerField(help_text="The CPU that they ask for on Kubernetes, where `cpu` is 0.")


class DemandPageSerializer(serializers.Serializer[Any]):
    results = DemandSerializer(many=True)
    next = serializers.URLField(allow_null=True)


class DemandList(APIView):
    """Demand is the waiting work that more nodes would let run. An autoscaler can read it."""

    per_source = True

    @extend_schema(
        operation_id="demand_list",
        parameters=[DemandQuery, FORMAT],
        responses={200: DemandPageSerializer, 503: OpenApiResponse(description="A selected source is stale.")},
    )
    def get(self, request: Request) -> HttpResponseBase:
        asked = validated(DemandQuery, request.query_params)
        sources, pool = sources_for(request, asked.get("source", "")), asked.get("pool", "")
        if stale := [f"{source.name} is {source.state}. {source.detail}".strip() for source in sources if source.stale]:
            return Response({"detail": f"Demand is not known: {' '.join(stale)}"}, 503, headers={"Retry-After": "10"})
        rows = [row for source in sources for row in demand_of(viewer_of(request), source) if pool in ("", row.pool)]
        if pool and not rows:
            rows = [Demand(source.name, pool) for source in sources]
        if wants_csv(request):
            return csv_response(request, DemandSerializer(), [rows])
        first = asked["cursor"] or 0
        last = first + asked["limit"]
        return page_response(
            request, DemandSerializer(rows[first:last], many=True).data, last if len(rows) > last else None
        )
