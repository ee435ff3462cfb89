"""Wakes viewers and waiters, from any thread or process.

A wake-up carries only a topic and may be lost, so whoever waits also looks at the database now and then.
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
PATIENCE = 2  # Seconds to wait for the channel layer.
REJOIN_EVERY = 60  # A layer may forget its groups.


class Relay:
    """Lives on one event loop, because channel layers are not safe across threads."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.name = uuid.uuid4().hex
        self.bells: dict[str, set[asyncio.Event]] = {}
        self.unsent: set[str] = set()
        self.sender: asyncio.Task[None] | None = None

    def ring(self, topics: list[str]) -> None:
        for topic in topics:
            for subscribe in self.bells.get(topic, ()):
                subscribe.set()

    def spread(self, topics: list[str]) -> None:
        self.ring(topics)
        self.unsent.update(topics)
        if self.sender is None or self.sender.done():
            self.sender = self.loop.create_task(self.send())

    async def send(self) -> None:
        layer = get_channel_layer()
        while layer and self.unsent:
            message = {"type": "wake", "from": self.name, "topics": list(self.unsent)}
            self.unsent.clear()
            try:
                await asyncio.wait_for(layer.group_send(GROUP, message), PATIENCE)
            except Exception as error:
                log.debug("Other processes were not woken: %r", error)
                await asyncio.sleep(1)

    async def listen(self) -> None:
        layer = get_channel_layer()
        while layer:
            channel = ""
            try:
                async with asyncio.timeout(REJOIN_EVERY):
                    # A new one each time: the pub/sub layer forgets a channel whose `receive` was cancelled.
                    channel = await layer.new_channel()
                    await layer.group_add(GROUP, channel)
                    while True:
                        message = await layer.receive(channel)
                        if message["from"] != self.name:
                            self.ring(message["topics"])
            except Exception as error:
                log.debug("Joining the channel layer again after %r", error)
                with suppress(Exception):
                    await asyncio.wait_for(layer.group_discard(GROUP, channel), PATIENCE)
                await asyncio.sleep(0 if isinstance(error, TimeoutError) else 1)


_relay: Relay | None = None
_lock = threading.Lock()


def relay() -> Relay:
    """The server's relay or, in a process without a server, one on a thread of its own."""
    global _relay
    with _lock:
        if _relay is None or _relay.loop.is_closed():
            _relay = Relay(asyncio.new_event_loop())
            threading.Thread(target=_relay.loop.run_forever, name="relay", daemon=True).start()
        return _relay


@asynccontextmanager
async def serving() -> AsyncIterator[None]:
    """Moves the relay to the running loop, so that `bell` can be used there."""
    global _relay
    _relay = Relay(asyncio.get_running_loop())
    listener = asyncio.create_task(_relay.listen())
    try:
        yield
    finally:
        listener.cancel()
        _relay = None


def publish(*topics: str) -> None:
    """Rings every bell for these topics, in all processes, once the present transaction commits."""
    current = relay()
    transaction.on_commit(partial(current.loop.call_soon_threadsafe, current.spread, list(topics)), robust=True)


@contextmanager
def subscribe(*topics: str) -> Iterator[asyncio.Event]:
    """An event that is set by each `wake` of one of the topics. Its owner clears it."""
    bells, event = relay().bells, asyncio.Event()
    for topic in topics:
        bells.setdefault(topic, set()).add(event)
    try:
        yield event
    finally:
        for topic in topics:
            bells[topic].discard(event)
            if not bells[topic]:
                del bells[topic]


async def wait(event: asyncio.Event, seconds: float) -> bool:
    """Waits for a bell, at most that long, and clears it."""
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
