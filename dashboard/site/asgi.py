"""Builds the ASGI application that `whywait up` and `whywait web` serve."""

from typing import Any

from asgiref.sync import sync_to_async
from channels.routing import ProtocolTypeRouter, URLRouter
from channels.sessions import CookieMiddleware
from django.core.handlers.asgi import ASGIHandler
from django.http import HttpRequest, HttpResponseBase
from django.urls import re_path

from api.gate import long_poll
from dashboard.site.admission import BodyLimit, ConcurrencyLimit
from dashboard.web.sockets import PageSocket


class Handler(ASGIHandler):
    """Runs a request's middleware and view in one call on its thread.

    All of them are synchronous. Django would return to the event loop between them, at a third more CPU time.
    """

    def __init__(self) -> None:
        self.load_middleware(is_async=False)

    async def get_response_async(self, request: HttpRequest) -> HttpResponseBase:
        return await sync_to_async(self.get_response)(request)


django: Any = Handler()
limited: Any = ConcurrencyLimit(django)
routes: Any = URLRouter([*long_poll.routes, re_path("", limited)])
application = ProtocolTypeRouter({"http": BodyLimit(routes), "websocket": CookieMiddleware(PageSocket.as_asgi())})
