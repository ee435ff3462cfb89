"""Serves the totals of a window of the past."""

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
from api.common.selection import sources_for, stale_header
from api.delays import DelaysQuery
from dashboard.delays.models import DAY
from dashboard.delays.selection import Selection
from dashboard.history import queries
from dashboard.history.periods import Period
from dashboard.history.rows import WindowTooLarge


class HistoryQuery(DelaysQuery):
    since = MomentField(required=False, help_text="The window's start. By default a day before its end.")
    until = MomentField(required=False, help_text="The window's end. By default, and at the latest, the present.")


class LostRowSerializer(serializers.Serializer[Any]):
    name = serializers.CharField(allow_blank=True)
    seconds = serializers.FloatField(help_text="Copies times the time that they waited inside the window.")


class LostSerializer(serializers.Serializer[Any]):
    reason = LostRowSerializer(many=True)
    namespace = LostRowSerializer(many=True)
    job = LostRowSerializer(many=True)
    pool = LostRowSerializer(many=True)
    node = LostRowSerializer(many=True)


class ReservedRowSerializer(serializers.Serializer[Any]):
    name = serializers.CharField()
    cpu = serializers.FloatField(help_text="Mean MHz over the window.")
    memory = serializers.FloatField(help_text="Mean MB over the window.")
    millicores = serializers.FloatField(help_text="Mean CPU on Kubernetes, where `cpu` is 0.")


class ReservedSerializer(serializers.Serializer[Any]):
    namespace = ReservedRowSerializer(many=True)
    job = ReservedRowSerializer(many=True)


class PastChangeSerializer(serializers.Serializer[Any]):
    time = TimeField()
    text = serializers.CharField()
    kind = serializers.CharField(help_text="`job`, `burst`, `node`, `limit` or `stale`.")


class HistorySerializer(serializers.Serializer[Any]):
    since = TimeField()
    until = TimeField()
    peak_waiting = serializers.IntegerField(help_text="The most copies that waited at once.")
    peak_at = TimeField(allow_null=True)
    approximate = serializers.BooleanField(help_text="Some waits have only a mean count, or may have been deleted.")
    lost = LostSerializer()
    reserved = ReservedSerializer()
    changes = PastChangeSerializer(many=True)


class WindowHistory(APIView):
    """Says how much waited in a window of the last 30 days, who held the room, and what changed."""

    per_source = True

    @extend_schema(parameters=[HistoryQuery], responses=HistorySerializer)
    def get(self, request: Request) -> Response:
        asked = validated(HistoryQuery, request.query_params)
        since, until = (asked.pop(end).timestamp() if end in asked else None for end in ("since", "until"))
        selection = Selection(sources_for(request, asked.pop("source", "")), **asked)
        present = queries.current_time(selection)
        until = present if until is None else min(until, present)
        period = Period(max(until - DAY, 0), until) if since is None else Period(since, max(since, until))
        try:
            waiting, reserved, changes = queries.window_totals(viewer_of(request), selection, period)
        except WindowTooLarge as error:
            raise serializers.ValidationError({"since": [str(error)]}) from error
        found = {
            **period._asdict(),
            "peak_waiting": round(waiting.peak.copies),
            "peak_at": waiting.peak.time if waiting.peak.copies else None,
            "approximate": waiting.approximate or period.since < queries.kept_since(selection),
            "lost": {by: [{"name": n, "seconds": seconds} for n, seconds in rows] for by, rows in waiting.lost.items()},
            "reserved": reserved,
            "changes": changes,
        }
        return Response(HistorySerializer(found).data, headers=stale_header(selection.sources))


urlpatterns = [path("history/", WindowHistory.as_view())]
