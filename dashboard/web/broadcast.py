"""Renders each watched page once per change, for all who watch it."""

import asyncio
import json
import logging
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from urllib.parse import urlsplit

from django.db import Error as DatabaseError
from django.http import QueryDict
from django.urls import Resolver404, resolve

from dashboard.common import live
from dashboard.common.viewer import Viewer
from dashboard.web.pages import LivePage
from dashboard.web.rendering import renderer

log = logging.getLogger(__name__)
SHORTEST_GAP = 0.25
# Rendering this often catches lost wake-ups and sources that fall silent, and shows the page that its socket is alive.
LONGEST_GAP = 4


class Broadcast:
    def __init__(self, url: str, viewer: Viewer) -> None:
        parts = urlsplit(url)
        match = resolve(parts.path)
        if not isinstance(match.func, LivePage) or "%00" in url or "\0" in url:
            raise Resolver404
        self.page = match.func
        self.arguments = QueryDict(parts.query), viewer, match.kwargs
        self.url = url
        self.latest = b""
        self.notice = b""  # While an update is overdue, this message says by how much.
        self.watchers: set[asyncio.Event] = set()
        self.task = asyncio.create_task(self.run())

    async def run(self) -> None:
        spent = 0.0
        with live.subscribe("sources", *self.page.topics) as changed:
            while True:
                before = spent
                self.latest, spent = await self.next_rendering()
                self.notify_watchers()
                # A page that is slow again and again gets at most half the time. One stall costs nothing more.
                await asyncio.sleep(max(SHORTEST_GAP - spent, min(before, spent)))
                await live.wait(changed, LONGEST_GAP)

    async def next_rendering(self) -> tuple[bytes, float]:
        """Renders the page in its turn. Until then, it tells the viewers how late the update is."""
        due_at = time.monotonic()
        result = renderer.submit(partial(self.render, due_at), first=not self.latest)
        try:
            while not (await asyncio.wait([result], timeout=LONGEST_GAP))[0]:
                self.notice = self.message({}, behind=round(time.monotonic() - due_at))
                self.notify_watchers()
        finally:
            result.cancel()
        self.notice = b""
        return result.result()

    def notify_watchers(self) -> None:
        for watcher in self.watchers:
            watcher.set()

    def message(self, fragments: dict[str, str] | None, **more: object) -> bytes:
        """Returns JSON, compressed here once rather than by each socket."""
        content = {"url": self.url, "now": time.time(), "fragments": fragments, **more}
        return zlib.compress(json.dumps(content).encode(), 3)

    def render(self, due_at: float) -> bytes:
        try:
            fragments = self.page.fragments(*self.arguments)
        except Exception as error:
            log.warning("A page could not be updated: %r", error, exc_info=not isinstance(error, DatabaseError))
            fragments = None
        late = time.monotonic() - due_at
        return self.message(fragments, **({"behind": round(late)} if late > LONGEST_GAP else {}))


broadcasts: dict[tuple[str, Viewer], Broadcast] = {}


@contextmanager
def watching(url: str, viewer: Viewer) -> Iterator[tuple[Broadcast, asyncio.Event]]:
    """Yields the page's broadcast and an event that each update sets. A slow reader skips to the latest update."""
    key, updated = (url, viewer), asyncio.Event()
    if key not in broadcasts:
        broadcasts[key] = Broadcast(url, viewer)
    broadcast = broadcasts[key]
    broadcast.watchers.add(updated)
    if broadcast.latest:
        updated.set()
    try:
        yield broadcast, updated
    finally:
        broadcast.watchers.discard(updated)
        if not broadcast.watchers:
            broadcasts.pop(key).task.cancel()
