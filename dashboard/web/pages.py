"""A live page is a function from its URL to a context, and two templates in a folder of its name.

`page.html` is the frame. `live.html` is rendered once for everybody who watches the same URL with the same rights, so
it sees no request: a POST form in it needs no CSRF token, because the page's script adds one.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from django.conf import settings
from django.contrib.auth.models import AnonymousUser, User
from django.contrib.auth.views import redirect_to_login
from django.db.models import QuerySet
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseNotAllowed, QueryDict
from django.shortcuts import redirect, render
from django.template.loader import render_to_string
from django.urls import register_converter
from django.urls.converters import IntConverter

from dashboard.access import rights
from dashboard.access.models import TokenScope
from dashboard.ledger.models import Source

T = TypeVar("T")
Context = dict[str, Any]
ROWS = 50


class IdConverter(IntConverter):
    regex = "[0-9]{1,18}"


# Here, because template tags import modules that have routes, possibly before `urls` is loaded.
register_converter(IdConverter, "id")


class Viewer(NamedTuple):
    operator: bool
    logs: bool


def viewer_of(user: User | AnonymousUser) -> Viewer | None:
    scopes = rights.of_user(user).scopes
    return Viewer(TokenScope.ADMIN in scopes, TokenScope.LOGS in scopes) if scopes or settings.PUBLIC else None


class PageRequest(NamedTuple):
    query: QueryDict
    viewer: Viewer
    sources: list[Source]

    def text(self, name: str) -> str:
        return self.query.get(name, "").strip()[:2000]

    def page(self, name: str = "page") -> int:
        text = self.text(name)
        return max(int(text), 1) if text.isascii() and text.isdigit() and len(text) < 8 else 1

    @property
    def chosen_sources(self) -> list[Source]:
        return [source for source in self.sources if self.text("source") in ("", source.name)]


class Paged(NamedTuple, Generic[T]):
    """Rows for `parts/pager.html`. There is no total, since counting costs as much as the table is long."""

    rows: list[T]
    number: int
    more: bool


def paged(rows: QuerySet[Any], visit: PageRequest, name: str = "page") -> Paged[Any]:
    start = (visit.page(name) - 1) * ROWS
    found = list(rows[start : start + ROWS + 1])
    return Paged(found[:ROWS], visit.page(name), len(found) > ROWS)


@dataclass(frozen=True)
class LivePage:
    name: str
    build: Callable[..., Context]
    topics: tuple[str, ...]  # Wake-ups that may change it.

    def context(self, query: QueryDict, viewer: Viewer, arguments: dict[str, Any]) -> Context:
        visit = PageRequest(query, viewer, list(Source.objects.all()))
        stale = [source for source in visit.sources if source.stale]
        shared = {"query": query, "viewer": viewer, "sources": visit.sources, "stale_sources": stale, "page": self.name}
        return shared | self.build(visit, **arguments)

    def __call__(self, request: HttpRequest, **arguments: Any) -> HttpResponse:
        viewer = viewer_of(request.user)
        if viewer is None:
            return redirect_to_login(request.get_full_path())
        if request.method not in ("GET", "HEAD"):
            return HttpResponseNotAllowed(["GET", "HEAD"])
        context = self.context(request.GET, viewer, arguments)
        if "redirect" in context:
            return redirect(context["redirect"])
        return render(request, f"{self.name}/page.html", context | {"now": time.time()})

    def fragments(self, query: QueryDict, viewer: Viewer, arguments: dict[str, Any]) -> dict[str, str]:
        """The HTML for the elements with these ids."""
        try:
            context = self.context(query, viewer, arguments)
        except Http404:
            return {"live": render_to_string("parts/gone.html")}
        status = render_to_string("parts/status.html", context)
        return {"status": status, "live": render_to_string(f"{self.name}/live.html", context)}


def live_page(name: str, *topics: str) -> Callable[[Callable[..., Context]], LivePage]:
    return lambda build: LivePage(name, build, topics)
