"""Serves the record of how well start estimates have done, and defines an estimate's fields."""

from typing import Any

from django.urls import path
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from api.common.authentication import viewer_of
from api.common.base import TimeField, validated
from api.common.filters import MomentField
from api.common.selection import WindowQuery, name_parameter, sources_for
from dashboard.estimates.queries import record_of


class EstimateSerializer(serializers.Serializer[Any]):
    p50 = TimeField(help_text="Its next copy is placed, or granted, by this time five times in ten.")
    p90 = TimeField(help_text="The same, nine times in ten.")
    ahead = serializers.IntegerField(allow_null=True, help_text="Copies that come before it, where that is known.")
    basis = serializers.CharField(help_text="A sentence that says what it rests on.")
    scored = serializers.IntegerField(help_text="Recent estimates for the same queue whose outcome is known.")
    within_p90 = serializers.FloatField(allow_null=True, help_text="The share of those that started by their p90.")


class EstimatesQuery(WindowQuery):
    source = name_parameter("A source's name.")  # type: ignore[assignment]
    since = MomentField(required=False, help_text="Made at or after this. By default, all that are kept.")
    until = MomentField(required=False, help_text="Made before this.")


class EstimateRecordSerializer(serializers.Serializer[Any]):
    count = serializers.IntegerField(source="scored")
    within_p50 = serializers.FloatField(allow_null=True, help_text="The share that started by their p50.")
    within_p90 = serializers.FloatField(allow_null=True, help_text="The share that started by their p90.")
    median_error = serializers.FloatField(allow_null=True, help_text="Seconds between p50 and the start.")


class Estimates(APIView):
    """This scores a sample of the estimates that were shown, against the starts that followed."""

    per_source = True

    @extend_schema(parameters=[EstimatesQuery], responses=EstimateRecordSerializer)
    def get(self, request: Request) -> Response:
        asked = validated(EstimatesQuery, request.query_params)
        since, until = (asked[end].timestamp() if end in asked else None for end in ("since", "until"))
        sources = sources_for(request, asked.get("source", ""))
        return Response(EstimateRecordSerializer(record_of(viewer_of(request), sources, since, until)).data)


urlpatterns = [path("estimates/", Estimates.as_view())]
