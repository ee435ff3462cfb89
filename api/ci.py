"""Serves the two questions that a pipeline asks: would this job start, and how does its newest submission stand?"""

from typing import Any

import msgspec
from django.http import HttpResponseBase
from django.urls import path
from drf_spectacular.utils import OpenApiResponse, extend_schema
from rest_framework import exceptions, serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from api.common.authentication import viewer_of
from api.common.base import TimeField, read_only_text, validated
from api.common.downloads import FORMAT, csv_response, wants_csv
from api.common.selection import name_parameter, sources_for
from api.estimates import EstimateSerializer
from api.failures import FailureSerializer
from api.waits import EvidenceSerializer, WaitSerializer
from dashboard.ci.checking import NamespaceNotGranted, check_job
from dashboard.ci.submissions import find_submissions
from dashboard.common.viewer import TokenScope
from dashboard.facts import Reason, Verdict
from dashboard.sources.base import InvalidJob, JobText, SourceError


def untrimmed_text() -> serializers.CharField:
    return serializers.CharField(allow_blank=True, trim_whitespace=False)


class CheckQuery(serializers.Serializer[None]):
    source = name_parameter("It may be left out if only one source takes this kind of file.")  # type: ignore[assignment]
    job = serializers.JSONField(
        help_text="Nomad's job JSON or a Kubernetes object, or a string that holds HCL, YAML or JSON."
    )
    namespace = name_parameter("For a job that names none.")
    variables = serializers.DictField(child=untrimmed_text(), default=dict, help_text="As with -var.")
    variable_files = serializers.ListField(
        child=untrimmed_text(), default=list, help_text="The text of each -var-file."
    )


class GroupCheckSerializer(serializers.Serializer[Any]):
    namespace = read_only_text("work.namespace")
    job = read_only_text("work.job")
    name = serializers.CharField(help_text="A Nomad group's name, or a Kubernetes workload's kind in lower case.")
    count = serializers.IntegerField(source="copies")
    starting_now = serializers.IntegerField(help_text="This many of its copies would be placed at once.")
    reason = serializers.ChoiceField([reason.value for reason in Reason], allow_null=True)
    verdict = serializers.ChoiceField([verdict.value for verdict in Verdict])
    summary = serializers.CharField()
    advice = serializers.CharField(allow_blank=True)
    notes = serializers.ListField(child=serializers.CharField(), help_text="What the answer assumes or leaves out.")
    evidence = EvidenceSerializer(many=True)
    estimate = EstimateSerializer(allow_null=True)


class JobCheckSerializer(serializers.Serializer[Any]):
    source = read_only_text("source.name")  # type: ignore[assignment]
    now = TimeField(source="source.now")
    namespace = serializers.CharField()
    job = serializers.CharField()
    results = GroupCheckSerializer(many=True)


class CheckJob(APIView):
    """Says for each group of a job whether it would start now. The job is neither submitted nor stored."""

    per_source = True
    write_scope = TokenScope.READ

    @extend_schema(
        operation_id="check_job",
        request=CheckQuery,
        responses={200: JobCheckSerializer, 503: OpenApiResponse(description="The source is stale or unreachable.")},
    )
    def post(self, request: Request) -> Response:
        asked = validated(CheckQuery, request.data)
        content = asked["job"] if isinstance(asked["job"], str) else msgspec.json.encode(asked["job"]).decode()
        text = JobText(content, asked.get("namespace", ""), asked["variables"], asked["variable_files"])
        try:
            return Response(JobCheckSerializer(check_job(viewer_of(request), asked.get("source", ""), text)).data)
        except NamespaceNotGranted as error:
            raise exceptions.PermissionDenied(str(error)) from None
        except InvalidJob as error:
            raise exceptions.ParseError(str(error)) from None
        except SourceError as error:
            return Response({"detail": str(error)}, 503, headers={"Retry-After": "10"})


class SubmissionQuery(serializers.Serializer[None]):
    q = serializers.CharField(max_length=2000, help_text="A job's whole name, or a scheduler's URL.")
    source = name_parameter("A source's name.")  # type: ignore[assignment]
    namespace = name_parameter("A namespace's name.")


class SubmissionSerializer(serializers.Serializer[Any]):
    source = read_only_text("source.name")  # type: ignore[assignment]
    now = TimeField(source="source.now")
    namespace = read_only_text("submission.namespace")
    job = read_only_text("submission.job")
    state = serializers.ChoiceField(["waiting", "running", "succeeded", "failed", "stopped"], source="submission.state")
    detail = read_only_text("submission.detail")
    since = TimeField(source="submission.since", allow_null=True)
    confirmed = serializers.BooleanField(help_text="The scheduler itself has just given this state.")
    imported = serializers.BooleanField(help_text="Its source is a picture that does not change.")
    doubt = serializers.CharField(allow_blank=True, help_text="Why this may be out of date, if it may.")
    waits = WaitSerializer(many=True)
    failures = FailureSerializer(many=True)


class SubmissionPageSerializer(serializers.Serializer[Any]):
    results = SubmissionSerializer(many=True)
    next = serializers.URLField(allow_null=True)
    doubts = serializers.ListField(child=serializers.CharField(), help_text="Why a source may have a job not listed.")


class SubmissionList(APIView):
    """Says how the newest submission of a job stands, in each source and namespace that has a job of that name."""

    per_source = True

    @extend_schema(
        operation_id="submissions_list", parameters=[SubmissionQuery, FORMAT], responses=SubmissionPageSerializer
    )
    def get(self, request: Request) -> HttpResponseBase:
        asked = validated(SubmissionQuery, request.query_params)
        sources_for(request, asked.get("source", ""))
        reports, doubts = find_submissions(viewer_of(request), asked)
        if wants_csv(request):
            return csv_response(request, SubmissionSerializer(context={"request": request}), [reports])
        page = {"results": reports, "next": None, "doubts": doubts}
        return Response(SubmissionPageSerializer(page, context={"request": request}).data)


urlpatterns = [path("check/", CheckJob.as_view()), path("submissions/", SubmissionList.as_view())]
