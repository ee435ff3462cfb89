"""The application that `whywait up` and `whywait web` serve."""

import json
from collections.abc import Awaitable, Callable
from typing import Any

from channels.routing import ProtocolTypeRouter, URLRouter
from channels.sessions import CookieMiddleware
from django.core.asgi import get_asgi_application
from django.urls import re_path

from api import gate
from dashboard.web.sockets import PageSocket

Message = dict[str, Any]
LARGEST_BODY = 16 * 1024 * 1024

routes: list[Any] = [*gate.asgi_routes, re_path("", get_asgi_application())]  # type: ignore[arg-type]
http_routes = URLRouter(routes)


async def http(
    scope: Any, receive: Callable[[], Awaitable[Message]], send: Callable[[Message], Awaitable[None]]
) -> None:
    """Django would spool a body of any size to disk before anyone is authenticated."""
    size = 0

    async def bounded() -> Message:
        nonlocal size
        message = await receive()
        size += len(message.get("body", b""))
        if size <= LARGEST_BODY:
            return message
        body = json.dumps({"detail": "The body is larger than 16 MB."}).encode()
        await send({"type": "http.response.start", "status": 413, "headers": [(b"content-type", b"application/json")]})
        await send({"type": "http.response.body", "body": body})
        return {"type": "http.disconnect"}

    await http_routes(scope, bounded, send)  # type: ignore[arg-type]


application = ProtocolTypeRouter({"http": http, "websocket": CookieMiddleware(PageSocket.as_asgi())})
