"""Serves `whywait export` and `whywait apply`."""

from typing import Any

from django.http import HttpResponse
from django.urls import path
from drf_spectacular.utils import extend_schema
from rest_framework import exceptions, serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from api.common.authentication import viewer_of
from api.common.base import validated
from api.configuration import applying, document, exporting


class ApplyRequestSerializer(serializers.Serializer[None]):
    text = serializers.CharField(allow_blank=True, trim_whitespace=False, help_text="The YAML file.")
    variables = serializers.DictField(
        child=serializers.CharField(allow_blank=True), default=dict, help_text="The value of each `${NAME}`, by name."
    )
    dry_run = serializers.BooleanField(default=False)
    prune = serializers.BooleanField(default=False)

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        # If a misspelt `dry_run` were ignored, the file would be applied.
        if unknown := sorted(self.initial_data.keys() - self.fields.keys()):
            raise serializers.ValidationError({unknown[0]: "There is no such field."})
        return attrs


class AppliedChangeSerializer(serializers.Serializer[Any]):
    action = serializers.ChoiceField(["add", "change", "remove"])
    section = serializers.CharField()
    name = serializers.CharField()
    details = serializers.ListField(child=serializers.CharField())


class ApplyReportSerializer(serializers.Serializer[Any]):
    changes = AppliedChangeSerializer(many=True)
    notes = serializers.ListField(child=serializers.CharField())
    expiring_failures = serializers.IntegerField(help_text="The failures that only the earlier retention rules kept.")


class MistakeSerializer(serializers.Serializer[Any]):
    line = serializers.IntegerField()
    field = serializers.CharField(allow_blank=True)
    message = serializers.CharField()


class InvalidConfigurationSerializer(serializers.Serializer[Any]):
    detail = serializers.CharField(required=False)
    mistakes = MistakeSerializer(many=True, required=False)


class ConfigurationView(APIView):
    def check_permissions(self, request: Request) -> None:
        super().check_permissions(request)
        if not viewer_of(request).operator:
            raise exceptions.PermissionDenied("This needs the admin scope.")

    @extend_schema(responses={(200, "application/yaml"): str})
    def get(self, request: Request) -> HttpResponse:
        """Returns the settings as YAML, without their secrets. It needs the admin scope."""
        return HttpResponse(exporting.export(request), content_type="application/yaml; charset=utf-8")

    @extend_schema(
        request=ApplyRequestSerializer, responses={200: ApplyReportSerializer, 400: InvalidConfigurationSerializer}
    )
    def post(self, request: Request) -> Response:
        """Makes the settings match a YAML file. If the file has a mistake, nothing is changed."""
        asked = validated(ApplyRequestSerializer, request.data)
        try:
            report = applying.apply(request, document.read(asked.pop("text")), **asked)
        except document.InvalidConfiguration as error:
            mistakes = error.mistakes[: applying.MOST_MISTAKES]
            return Response(InvalidConfigurationSerializer({"detail": mistakes[0], "mistakes": mistakes}).data, 400)
        return Response(ApplyReportSerializer(report).data)


urlpatterns = [path("configuration/", ConfigurationView.as_view())]
