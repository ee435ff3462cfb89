"""A live page is a function from its URL to a context, and two templates in a folder of its name.

`page.html` is the frame. `live.html` is rendered once for everybody who watches the same URL with the same rights, so
it sees no request: a POST form in it needs no CSRF token, because the page's script adds one.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from django.conf import settings
from django.contrib.auth.models import AnonymousUser, User
from django.contrib.auth.views import redirect_to_login
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseNotAllowed, QueryDict
from django.shortcuts import redirect, render
from django.template.loader import render_to_string
from django.urls import register_converter
from django.urls.converters import IntConverter

from dashboard.access import rights
from dashboard.access.queries import operators_to_ask
from dashboard.common.ids import ID_PATTERN
from dashboard.common.paging import NumberedPage
from dashboard.common.viewer import READER, Viewer
from dashboard.ledger.models import Source
from dashboard.ledger.queries.sources import all_sources
from dashboard.web.filter_chips import filter_chips, query_without

Context = dict[str, Any]


class IdConverter(IntConverter):
    regex = ID_PATTERN


# The converter is registered here because every module that has routes imports this one.
register_converter(IdConverter, "id")


def viewer_of(user: User | AnonymousUser) -> Viewer | None:
    """Returns None for a visitor who has to sign in first."""
    viewer = rights.of_user(user)
    return viewer if viewer.scopes else READER if settings.PUBLIC else None


def signed_in_viewer(request: HttpRequest) -> Viewer:
    return rights.of_user(request.user)


class PageRequest(NamedTuple):
    query: QueryDict
    viewer: Viewer
    sources: list[Source]

    def text(self, name: str) -> str:
        return self.query.get(name, "").strip()[:2000]

    def page(self) -> int:
        text = self.text("page")
        return max(int(text), 1) if text.isascii() and text.isdigit() and len(text) < 8 else 1

    def filters(self, *names: str) -> dict[str, str]:
        """Returns those of the named parameters that are set."""
        return {name: text for name in names if (text := self.text(name))}

    @property
    def chosen_sources(self) -> list[Source]:
        return [source for source in self.sources if self.text("source") in ("", source.name)]

    @property
    def source_filter(self) -> list[Source] | None:
        """Returns None if no source is named, so that a query can leave the condition out and use another index."""
        return self.chosen_sources if self.text("source") else None

    @property
    def stale_chosen_sources(self) -> list[Source]:
        return [source for source in self.chosen_sources if source.stale]


def is_past_the_end(context: Context) -> bool:
    later = [value for value in context.values() if isinstance(value, NumberedPage) and value.number > 1]
    return bool(later) and not any(paged.rows for paged in later)


@dataclass(frozen=True)
class LivePage:
    name: str
    build: Callable[..., Context]
    topics: tuple[str, ...]  # The page is rendered again when one of these is published.
    frame: Callable[[Viewer], Context] | None = None  # This gives what only `page.html` needs, which updates skip.
    filters: tuple[str, ...] = ()  # Each of these parameters is shown as a chip that removes it, while it is set.

    def context(self, query: QueryDict, viewer: Viewer, arguments: dict[str, Any]) -> Context:
        request = PageRequest(query, viewer, all_sources(viewer))
        stale = [source for source in request.sources if source.stale]
        shared = {
            "query": query,
            "viewer": viewer,
            "sources": request.sources,
            "stale_sources": stale,
            "page": self.name,
            "filter_chips": filter_chips(query, self.filters),
            "without_filters": query_without(query, *self.filters),
            "unknown_source": "source" in self.filters and request.source_filter == [],
        }
        context = self.build(request, **arguments)
        if is_past_the_end(context):
            first_page = request._replace(query=QueryDict(query_without(query)[1:]))
            context = self.build(first_page, **arguments) | {"missing_page": request.page()}
        return shared | context

    def __call__(self, request: HttpRequest, **arguments: Any) -> HttpResponse:
        viewer = viewer_of(request.user)
        if viewer is None:
            return redirect_to_login(request.get_full_path())
        if request.method not in ("GET", "HEAD"):
            return HttpResponseNotAllowed(["GET", "HEAD"])
        if viewer.restricted and not viewer.grants:
            return render(request, "access/no_team.html", {"operators": operators_to_ask()})
        context = self.context(request.GET, viewer, arguments)
        if "redirect" in context:
            return redirect(context["redirect"])
        context |= self.frame(viewer) if self.frame else {}
        return render(request, f"{self.name}/page.html", context | {"now": time.time()})

    def fragments(self, query: QueryDict, viewer: Viewer, arguments: dict[str, Any]) -> dict[str, str]:
        """Returns the HTML of the page's live elements, by their ids."""
        try:
            context = self.context(query, viewer, arguments)
        except Http404:
            return {"live": render_to_string("parts/gone.html")}
        status = render_to_string("parts/status.html", context)
        return {"status": status, "live": render_to_string("parts/live.html", context)}


def live_page(
    name: str, *topics: str, frame: Callable[[Viewer], Context] | None = None, filters: tuple[str, ...] = ()
) -> Callable[[Callable[..., Context]], LivePage]:
    return lambda build: LivePage(name, build, topics, frame, filters)
