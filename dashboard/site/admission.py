"""Limits the requests that reach Django, which would take a body of any size and start a thread for every request."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import Any

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Application = Callable[[Any, Receive, Send], Awaitable[None]]

LARGEST_BODY = 16 * 1024 * 1024
READS_AT_ONCE = 3
SMALL_PUSHES_AT_ONCE, LARGE_PUSHES_AT_ONCE = 6, 4
SMALL_PUSH = 32 * 1024
# These may wait for a scheduler, so they have a queue of their own.
ASK_SCHEDULER, ASKING_AT_ONCE = ("/check/", "/api/v1/check/", "/api/v1/submissions/"), 3
SIGN_ON, SIGN_ONS_AT_ONCE = "/login/sso/", 4  # Anyone can start one, and it waits for the identity provider.
REPLAY, REPLAYS_AT_ONCE = "/api/v1/what-if/", 2  # Each takes seconds, in a process of its own.
NEVER_QUEUED = ("/healthz", "/readyz", "/static/")


class BodyLimit:
    """Refuses a body that is too large, which Django would spool to disk before anyone is authenticated."""

    def __init__(self, inner: Application) -> None:
        self.inner = inner

    async def __call__(self, scope: Any, receive: Receive, send: Send) -> None:
        size = 0

        async def receive_within_limit() -> Message:
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            if size <= LARGEST_BODY:
                return message
            headers = [(b"content-type", b"application/json")]
            body = json.dumps({"detail": "The body is larger than 16 MB."}).encode()
            await send({"type": "http.response.start", "status": 413, "headers": headers})
            await send({"type": "http.response.body", "body": body})
            return {"type": "http.disconnect"}

        await self.inner(scope, receive_within_limit, send)


class ConcurrencyLimit:
    """Queues reads and pushes, so that a burst of them takes neither all the CPU nor all the database connections.

    A request counts from the end of its body to the start of its reply, so a slow client holds up nobody.
    """

    def __init__(self, inner: Application) -> None:
        self.inner = inner
        self.reads = asyncio.Semaphore(READS_AT_ONCE)
        self.asking = asyncio.Semaphore(ASKING_AT_ONCE)
        self.sign_ons = asyncio.Semaphore(SIGN_ONS_AT_ONCE)
        self.replays = asyncio.Semaphore(REPLAYS_AT_ONCE)
        self.small_pushes = asyncio.Semaphore(SMALL_PUSHES_AT_ONCE)
        self.large_pushes = asyncio.Semaphore(LARGE_PUSHES_AT_ONCE)

    def queue_for(self, method: str, path: str, size: int) -> asyncio.Semaphore | None:
        if path in ASK_SCHEDULER:
            return self.asking
        if path == REPLAY:
            return self.replays
        if path.startswith(SIGN_ON):
            return self.sign_ons
        if method in ("GET", "HEAD"):
            return None if path.startswith(NEVER_QUEUED) else self.reads
        if path == "/api/v1/events/":
            return self.small_pushes if size <= SMALL_PUSH else self.large_pushes
        return None

    async def __call__(self, scope: Any, receive: Receive, send: Send) -> None:
        size, slot = 0, AsyncExitStack()

        async def receive_and_queue() -> Message:
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            queue = self.queue_for(scope["method"], scope["path"], size)
            if queue and message["type"] == "http.request" and not message.get("more_body"):
                await slot.enter_async_context(queue)
            return message

        async def release_and_send(message: Message) -> None:
            await slot.aclose()
            await send(message)

        async with slot:
            await self.inner(scope, receive_and_queue, release_and_send)
