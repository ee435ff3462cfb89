"""Serves the Check page, where a pasted job is tested against the nodes as they are now."""

import time
from typing import Any

from django.contrib.auth.views import redirect_to_login
from django.http import HttpRequest, HttpResponse, HttpResponseNotAllowed
from django.shortcuts import render
from django.urls import path

from dashboard.ci.checking import check_job, checkable_sources
from dashboard.sources.base import InvalidJob, JobText, SourceError
from dashboard.web.pages import Context, LivePage, signed_in_viewer

LARGEST = 1024 * 1024


class CheckPage(LivePage):
    """Only the notices about sources are live. The job is posted, so that it is in no URL and no access log."""

    def __call__(self, request: HttpRequest, **arguments: Any) -> HttpResponse:
        viewer = signed_in_viewer(request)
        if not viewer.scopes:  # A check costs the scheduler a request, so public visitors may not ask for one.
            return redirect_to_login(request.get_full_path())
        if request.method not in ("GET", "HEAD", "POST"):
            return HttpResponseNotAllowed(["GET", "HEAD", "POST"])
        # A browser sends a text area's line ends as CRLF.
        form = {name: request.POST.get(name, "").replace("\r\n", "\n") for name in ("source", "job", "variables")}
        choices = checkable_sources(viewer)
        mixed = len({source.connector.recognises_job for source in choices}) > 1
        context: Context = {"form": form, "choices": choices, "mixed": mixed, "now": time.time()}
        if request.method == "POST":
            try:
                if len(form["job"]) + len(form["variables"]) > LARGEST:
                    raise InvalidJob("The job is larger than 1 MB.")
                text = JobText(form["job"], variable_files=[form["variables"]])
                context["answer"] = check_job(viewer, form["source"], text)
            except (InvalidJob, SourceError) as error:
                context["error"] = str(error)
        response = render(request, "check/page.html", self.context(request.GET, viewer, arguments) | context)
        response["Cache-Control"] = "no-store"
        return response


urlpatterns = [path("check/", CheckPage("check", lambda request: {}, ()), name="check")]
