"""Keeps the gate's requests open with no thread and no database connection for each.

Django would give every request a thread for as long as it waits. Here a request passes through Django's middleware and
view on one of a few threads, and if the view's answer is "not yet" it goes on waiting on the event loop.
"""

import asyncio
import io
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from django.core.handlers.asgi import ASGIRequest
from django.core.handlers.base import BaseHandler
from django.db import Error as DatabaseFailure
from django.http import HttpResponse, HttpResponseBase, JsonResponse
from rest_framework.response import Response

from api.parsing import LARGEST
from dashboard import live
from dashboard.ledger.models import Source
from dashboard.limits import gate, upkeep
from dashboard.limits.models import Ending, Stage, Ticket
from dashboard.limits.places import places_of

log = logging.getLogger(__name__)
Message = dict[str, Any]

THREADS = 3  # For each route, so that a crowd that arrives never keeps a release waiting.
LOOK_EVERY = 0.5
LEDGER_LAG = 15  # Seconds for which an allocation may be unknown to the ledger before its task is told so.


class Answer(NamedTuple):
    body: dict[str, Any]
    status: int


def answer(ticket: Ticket | None) -> Answer:
    if ticket is None or (ticket.granted_at is None and ticket.ending in (Ending.RELEASED, Ending.LAPSED)):
        return Answer({"detail": "Its place in line was given up while it waited."}, 409)
    if ticket.stage == Stage.WAITING:
        place = places_of(ticket.source, [ticket])[ticket.pk]
        return Answer({"position": place.position, "summary": place.words().summary}, 202)
    return grant(ticket)


def grant(ticket: Ticket) -> Answer:
    return Answer({"node": ticket.node.name if ticket.node else None}, 200)


def answer_now(pk: int) -> Answer:
    ticket = Ticket.objects.filter(pk=pk).select_related("node").defer("node__shape_json").first()
    if ticket:
        gate.collect(ticket)
    return answer(ticket)


class InLine(Response):
    """The caller would rather wait for a better answer."""

    def __init__(self, body: dict[str, Any], ticket: Ticket, wait: float) -> None:
        super().__init__(body, status=202)
        self.ticket, self.wait = ticket, wait


class Early(Response):
    """The task has asked before the news of its allocation came."""

    def __init__(self, wait: float) -> None:
        super().__init__({"detail": "whywait has not heard of this allocation from Nomad yet."}, status=503)
        self.wait = min(wait, LEDGER_LAG)
        self._has_been_logged = True  # Otherwise Django logs each 503 as a fault of its own.


class Lookout:
    """Looks at the database for all of a process's waiters at once, since time passes and wake-ups may be lost."""

    def __init__(self) -> None:
        self.waiters: dict[asyncio.Event, Ticket] = {}
        self.task: asyncio.Task[None] | None = None

    async def wait(self, ticket: Ticket, seconds: float) -> bool:
        """True if it is known to have been granted, on the node that it expected."""
        with live.bell(ticket.topic) as bell, live.bell(ticket.grant_topic) as granted:
            self.waiters[bell] = ticket
            if self.task is None or self.task.done():
                self.task = asyncio.create_task(self.watch())
            try:
                await live.rung(bell, seconds)
            finally:
                del self.waiters[bell]
            return granted.is_set()

    async def watch(self) -> None:
        while self.waiters:
            await asyncio.sleep(LOOK_EVERY)
            waiters = self.waiters.copy()
            try:
                waiting = await live.in_thread(self.look, {ticket.source_id for ticket in waiters.values()})
            except DatabaseFailure as error:
                log.debug("The gate cannot read the database: %s", error)
                continue
            for bell, ticket in waiters.items():
                if ticket.pk not in waiting:
                    bell.set()

    @staticmethod
    def look(source_ids: set[int]) -> set[int]:
        upkeep.lapse_overdue()
        return gate.still_waiting(source_ids)


lookout = Lookout()


@cache
def django() -> BaseHandler:
    handler = BaseHandler()
    handler.load_middleware()
    return handler


class Door:
    """The ASGI application for one route."""

    def __init__(self) -> None:
        self.threads = asyncio.Semaphore(THREADS)
        self.readers = asyncio.Semaphore(THREADS)

    async def __call__(
        self, scope: Any, receive: Callable[[], Awaitable[Message]], send: Callable[[Message], Awaitable[None]]
    ) -> None:
        body, more = bytearray(), True
        while more:
            message = await receive()
            if message["type"] == "http.disconnect":
                return
            # One byte too many is enough for the parser to refuse it.
            body += message.get("body", b"")[: LARGEST + 1 - len(body)]
            more = message.get("more_body", False)
        gone = asyncio.ensure_future(receive())
        try:
            response = await self.respond(scope, bytes(body), gone)
        except asyncio.CancelledError:  # The server is stopping, and would answer 500.
            response = JsonResponse({"detail": "whywait is stopping. Try again shortly."}, status=503)
        finally:
            gone.cancel()
        if isinstance(response, HttpResponse):
            response["Content-Length"] = len(response.content)
            headers = [(name.encode(), value.encode("latin-1")) for name, value in response.items()]
            await send({"type": "http.response.start", "status": response.status_code, "headers": headers})
            await send({"type": "http.response.body", "body": response.content})

    async def respond(self, scope: Any, body: bytes, gone: asyncio.Future[Any]) -> HttpResponseBase | None:
        began = time.monotonic()
        while True:
            async with self.threads:
                if gone.done():
                    return None
                try:
                    request = ASGIRequest(scope, io.BytesIO(body))
                except UnicodeError:
                    return JsonResponse({"detail": "The URL is not UTF-8."}, status=400)
                response = await live.in_thread(django().get_response, request)
            if isinstance(response, InLine):
                ticket, place, deadline = response.ticket, response.data, began + response.wait
                del request, response  # Together they weigh several times what a waiter needs.
                try:
                    return await self.hold(ticket, deadline, gone)
                except asyncio.CancelledError:  # The server is stopping. The place is kept, and any other can serve it.
                    return JsonResponse(place, status=202)
            if not isinstance(response, Early) or time.monotonic() > began + response.wait:
                return response
            await asyncio.sleep(LOOK_EVERY / 2)

    async def hold(self, ticket: Ticket, deadline: float, gone: asyncio.Future[Any]) -> HttpResponseBase | None:
        waiting = asyncio.create_task(lookout.wait(ticket, deadline - time.monotonic()))
        try:
            await asyncio.wait([waiting, gone], return_when=asyncio.FIRST_COMPLETED)
        finally:
            waiting.cancel()
        if gone.done():
            async with self.threads:
                with suppress(DatabaseFailure, Source.DoesNotExist):
                    await live.in_thread(gate.hang_up, ticket, time.time())
            return None
        if waiting.result() and time.monotonic() < deadline:
            return JsonResponse(grant(ticket).body)
        async with self.readers:
            try:
                body, status = await live.in_thread(answer_now, ticket.pk)
            except (DatabaseFailure, Source.DoesNotExist):
                body, status = {"detail": "whywait cannot use its database at the moment. Try again shortly."}, 503
        return JsonResponse(body, status=status)
