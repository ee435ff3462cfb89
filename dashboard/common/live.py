"""Tells open pages and waiting requests that something has changed, from any thread or process.

A writer calls `publish` with a topic, and a reader calls `subscribe` and then `wait`. A notification carries only its
topic and may be lost, so every reader also polls the database.
"""

import asyncio
import logging
import threading
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import ParamSpec, TypeVar

from channels.db import database_sync_to_async
from channels.layers import get_channel_layer
from django.db import transaction

P = ParamSpec("P")
R = TypeVar("R")
log = logging.getLogger(__name__)

GROUP = "changes"
LAYER_TIMEOUT = 2  # A call to the channel layer may take this many seconds.
REJOIN_EVERY = 60  # A layer may forget its groups.


class Relay:
    """Passes topics between this process's subscribers and the channel layer.

    It lives on one event loop, because channel layers are not thread-safe.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.name = uuid.uuid4().hex
        self.subscribers: dict[str, set[asyncio.Event]] = {}
        self.unsent: set[str] = set()
        self.sender: asyncio.Task[None] | None = None

    def notify_local(self, topics: list[str]) -> None:
        for topic in topics:
            for event in self.subscribers.get(topic, ()):
                event.set()

    def notify_everywhere(self, topics: list[str]) -> None:
        self.notify_local(topics)
        self.unsent.update(topics)
        if self.sender is None or self.sender.done():
            self.sender = self.loop.create_task(self.send())

    async def send(self) -> None:
        layer = get_channel_layer()
        while layer and self.unsent:
            message = {"type": "wake", "from": self.name, "topics": list(self.unsent)}
            self.unsent.clear()
            try:
                await asyncio.wait_for(layer.group_send(GROUP, message), LAYER_TIMEOUT)
            except Exception as error:
                log.debug("Other processes were not woken: %r", error)
                await asyncio.sleep(1)

    async def listen(self) -> None:
        layer = get_channel_layer()
        while layer:
            channel = ""
            try:
                async with asyncio.timeout(REJOIN_EVERY):
                    # Each round needs a new channel: the pub/sub layer forgets one whose `receive` was cancelled.
                    channel = await layer.new_channel()
                    await layer.group_add(GROUP, channel)
                    while True:
                        message = await layer.receive(channel)
                        if message["from"] != self.name:
                            self.notify_local(message["topics"])
            except Exception as error:
                log.debug("Joining the channel layer again after %r", error)
                with suppress(Exception):
                    await asyncio.wait_for(layer.group_discard(GROUP, channel), LAYER_TIMEOUT)
                await asyncio.sleep(0 if isinstance(error, TimeoutError) else 1)


_relay: Relay | None = None
_lock = threading.Lock()


def relay() -> Relay:
    """Returns the server's relay. A process without a server gets one on a thread of its own."""
    global _relay
    with _lock:
        if _relay is None or _relay.loop.is_closed():
            _relay = Relay(asyncio.new_event_loop())
            threading.Thread(target=_relay.loop.run_forever, name="relay", daemon=True).start()
        return _relay


@asynccontextmanager
async def serving() -> AsyncIterator[None]:
    """Moves the relay to the running loop, so that `subscribe` can be used there."""
    global _relay
    _relay = Relay(asyncio.get_running_loop())
    listener = asyncio.create_task(_relay.listen())
    try:
        yield
    finally:
        listener.cancel()
        _relay = None


def publish(*topics: str) -> None:
    """Notifies the subscribers of these topics, in all processes, once the current transaction commits."""
    current = relay()
    transaction.on_commit(
        partial(current.loop.call_soon_threadsafe, current.notify_everywhere, list(topics)), robust=True
    )


@contextmanager
def subscribe(*topics: str) -> Iterator[asyncio.Event]:
    """Yields an event that is set whenever one of the topics is published. The caller clears it."""
    subscribers, event = relay().subscribers, asyncio.Event()
    for topic in topics:
        subscribers.setdefault(topic, set()).add(event)
    try:
        yield event
    finally:
        for topic in topics:
            subscribers[topic].discard(event)
            if not subscribers[topic]:
                del subscribers[topic]


async def wait(event: asyncio.Event, seconds: float) -> bool:
    """Waits at most that long for the event, clears it, and says whether it was set."""
    try:
        async with asyncio.timeout(seconds):
            await event.wait()
    except TimeoutError:
        return False
    event.clear()
    return True


async def in_thread(function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
    """Runs database work off the loop, and gives the connection back afterwards."""
    result: R = await database_sync_to_async(function, thread_sensitive=False)(*args, **kwargs)
    return result
