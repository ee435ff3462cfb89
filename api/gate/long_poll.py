"""Serves the gate's routes with no thread and no database connection for a request that waits.

Django's own ASGI handler keeps a thread for each open request, even for an async view. Here a request passes through
Django's middleware and its view on one of a few threads, and then waits on the event loop.
"""

import asyncio
import io
import logging
import math
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import cache, lru_cache
from typing import Any, cast

import msgspec
from django.core.exceptions import SuspiciousOperation
from django.core.handlers.asgi import ASGIRequest
from django.core.handlers.base import BaseHandler
from django.db import Error as DatabaseError
from django.http import HttpResponse, HttpResponseBase, QueryDict
from django.urls import path

from api.common.authentication import KNOWN_TOKENS, secret_in
from api.common.parsing import LARGEST
from api.gate import answers, views
from api.gate.answers import Answer
from api.gate.batching import Batcher
from api.gate.repeats import fingerprint
from api.gate.waiting import OpenRequest, WaitingRequests
from dashboard.access import rights
from dashboard.common.threads import DatabaseThreads
from dashboard.ledger.models import Source

log = logging.getLogger(__name__)
Message = dict[str, Any]
Outcome = Answer | HttpResponseBase
VIEWS_AT_ONCE = 50
BUSY_FOR = 10
RETRY_UNKNOWN_EVERY = 0.25
COUNTDOWN = re.compile(rb"&max_wait=[^&]*")  # This differs in every request, and would defeat the cache of queries.
STOPPING = Answer({"detail": "whywait is stopping. Try again shortly."}, 503)
NO_DATABASE = Answer({"detail": "whywait cannot use its database at the moment. Try again shortly."}, 503)
NO_SOURCE = Answer({"detail": "Its source has been deleted."}, 404)
JSON_HEADERS = [(b"content-type", b"application/json"), (b"x-content-type-options", b"nosniff")]

waiting_requests = WaitingRequests()


@cache
def django_handler() -> BaseHandler:
    handler = BaseHandler()
    handler.load_middleware()
    return handler


@lru_cache(maxsize=256)
def parse_wait(query: bytes) -> float | None:
    """Returns the `wait` parameter in seconds, or None for a query that the view will refuse."""
    try:
        options = views.WaitOptionSerializer(data=QueryDict(query.decode()))
    except (SuspiciousOperation, UnicodeError):
        return None
    return float(options.validated_data["wait"]) if options.is_valid() else None


class GateRoute:
    """Serves one route over ASGI. Each route has its own threads, so a burst of acquires delays no release."""

    def __init__(self, name: str) -> None:
        self.threads = DatabaseThreads(name, 2)

    async def __call__(
        self, scope: Any, receive: Callable[[], Awaitable[Message]], send: Callable[[Message], Awaitable[None]]
    ) -> None:
        body, more = b"", True
        while more:
            message = await receive()
            if message["type"] == "http.disconnect":
                return
            # One byte over the limit is enough for the parser to refuse the body.
            body += message.get("body", b"")[: LARGEST + 1 - len(body)]
            more = message.get("more_body", False)
        request = OpenRequest(fingerprint(scope, body), asyncio.ensure_future(receive()))
        try:
            response = await self.respond(scope, body, request)
        except asyncio.CancelledError:  # uvicorn would answer 500.
            response = STOPPING
        except DatabaseError as error:
            log.debug("The gate cannot use the database: %s", error)
            response = NO_DATABASE
        except Source.DoesNotExist:
            response = NO_SOURCE
        finally:
            request.disconnected.cancel()
        if isinstance(response, Answer):
            status, headers, content = response.status, JSON_HEADERS, msgspec.json.encode(response.body)
            headers = [*headers, (b"retry-after", b"5")] if status == 503 else headers
        else:
            del response["Content-Length"]
            headers = [(name.encode(), value.encode("latin-1")) for name, value in response.items()]
            status, content = response.status_code, cast(HttpResponse, response).content
        headers = [*headers, (b"content-length", b"%d" % len(content))]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": content})

    async def respond(self, scope: Any, body: bytes, request: OpenRequest) -> Outcome:
        return await self.threads.run(call_view, scope, body)


class LongPollRoute(GateRoute):
    """Serves a route whose requests ask for a slot, and may stay open until they get one."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.views = Batcher(call_views, self.threads, largest=VIEWS_AT_ONCE)
        self.accepted_at = -math.inf

    async def respond(self, scope: Any, body: bytes, request: OpenRequest) -> Outcome:
        wait = parse_wait(COUNTDOWN.sub(b"", scope["query_string"]))
        if wait is not None and (answer := await waiting_requests.ask_again(request, wait)):
            return answer
        response = await self.run_view(scope, body, request, wait or 0)
        while isinstance(response, views.UnknownAllocation) and request.seconds_left(response.wait) > 0:
            await asyncio.sleep(RETRY_UNKNOWN_EVERY)
            response = await self.run_view(scope, body, request, wait or 0)
        if not isinstance(response, views.Admitted):
            return response
        source_id, ask, credential = response.source_id, response.ask, response.credential
        # The response refers to Django's request, and so takes several times the memory that a waiter needs.
        del response
        self.accepted_at = time.monotonic()
        return await waiting_requests.ask(request, source_id, ask, credential)

    async def run_view(self, scope: Any, body: bytes, request: OpenRequest, wait: float) -> Outcome:
        """Has the view check the request. In a burst, as after a restart, the client may be told to ask again."""
        response = self.views.submit((scope, body))
        try:
            await request.until(response, wait)
            # A gate that has lately accepted nothing may be broken rather than busy. Its clients must then start.
            if response.done() or not (request.disconnected.done() or time.monotonic() < self.accepted_at + BUSY_FOR):
                return await response
            return answers.busy(len(self.views.queue) + 1)
        finally:
            response.cancel()


def call_views(requests: Sequence[tuple[Any, bytes]]) -> list[Outcome]:
    """Looks up all the requests' tokens at once, because one lookup costs as much as the rest of a view."""
    headers = {dict(scope["headers"]).get(b"authorization", b"") for scope, _ in requests}
    viewers = rights.of_tokens({secret for header in headers if (secret := secret_in(header.decode("latin-1")))})
    return [call_view(scope | {views.LONG_POLL: True, KNOWN_TOKENS: viewers}, body) for scope, body in requests]


def call_view(scope: Any, body: bytes) -> Outcome:
    try:
        django_request = ASGIRequest(scope, io.BytesIO(body))
    except UnicodeError:
        return Answer({"detail": "The URL is not UTF-8."}, 400)
    except Exception:  # Django raises several kinds for a malformed header, and any would fail the whole batch.
        return Answer({"detail": "The Content-Type header cannot be read."}, 400)
    return django_handler().get_response(django_request)


routes: list[Any] = [
    path(f"api/v1/{route}", (GateRoute if view is views.Release else LongPollRoute)(route))  # type: ignore[arg-type]
    for route, view in views.ROUTES.items()
]
