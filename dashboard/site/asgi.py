"""Builds the ASGI application that `whywait up` and `whywait web` serve."""

from typing import Any

from channels.routing import ProtocolTypeRouter, URLRouter
from channels.sessions import CookieMiddleware
from django.core.asgi import get_asgi_application
from django.urls import re_path

from api.gate import long_poll
from dashboard.site.admission import BodyLimit, ConcurrencyLimit
from dashboard.web.sockets import PageSocket

django: Any = get_asgi_application()
limited: Any = ConcurrencyLimit(django)
routes: Any = URLRouter([*long_poll.routes, re_path("", limited)])
application = ProtocolTypeRouter({"http": BodyLimit(routes), "websocket": CookieMiddleware(PageSocket.as_asgi())})
