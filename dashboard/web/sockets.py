"""Serves the pages' WebSocket. A page sends its own URL, and gets its live parts whenever they change."""

import asyncio
import random
import time
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from channels.generic.websocket import AsyncWebsocketConsumer
from django.conf import settings
from django.contrib import auth
from django.contrib.sessions.backends.db import SessionStore
from django.core.exceptions import SuspiciousOperation
from django.db import Error as DatabaseError
from django.http import Http404, HttpRequest
from django.http.request import split_domain_port, validate_host

from dashboard.access.rights import RIGHTS_TOPIC
from dashboard.common import live
from dashboard.common.viewer import Viewer
from dashboard.web.broadcast import watching
from dashboard.web.pages import viewer_of

PATH = "/ws/"
RECHECK_AFTER = (15, 60)  # The pause in seconds is random, so that viewers are not all checked together.
RIGHTS_CHANGED, NO_SUCH_PAGE = 4403, 4404


def viewer_of_session(key: str | None) -> Viewer | None:
    request = HttpRequest()
    request.session = SessionStore(key)
    return viewer_of(auth.get_user(request))


def from_own_page(headers: dict[bytes, bytes]) -> bool:
    origin, host = headers.get(b"origin", b"").decode("latin-1"), headers.get(b"host", b"").decode("latin-1")
    with suppress(ValueError):
        same = urlsplit(origin).netloc == host and validate_host(split_domain_port(host)[0], settings.ALLOWED_HOSTS)
        return same or origin in settings.CSRF_TRUSTED_ORIGINS
    return False


class PageSocket(AsyncWebsocketConsumer):
    # A broadcast listens once for all its viewers, so a socket needs no channel of its own.
    channel_layer_alias = "none"
    sender: asyncio.Task[None] | None = None

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        with live.subscribe(RIGHTS_TOPIC) as self.rights_changed:
            await super().__call__(scope, receive, send)

    async def connect(self) -> None:
        allowed = self.scope["path"] == PATH and from_own_page(dict(self.scope["headers"]))
        self.viewer = None
        with suppress(DatabaseError):
            self.viewer = await self.find_viewer() if allowed else None
        self.schedule_check()
        await (self.accept() if self.viewer else self.close())

    async def find_viewer(self) -> Viewer | None:
        return await live.in_thread(viewer_of_session, self.scope["cookies"].get(settings.SESSION_COOKIE_NAME))

    async def receive(self, text_data: str | None = None, bytes_data: bytes | None = None) -> None:
        await self.disconnect(0)
        if self.viewer and text_data:
            self.sender = asyncio.create_task(self.keep_current(text_data, self.viewer))
            await asyncio.sleep(0.1)  # Each new URL costs a rendering.

    async def keep_current(self, url: str, viewer: Viewer) -> None:
        try:
            with watching(url, viewer) as (broadcast, updated):
                sent = b""
                while await updated.wait() and await self.still_allowed():
                    updated.clear()
                    if broadcast.latest != sent:
                        await self.send(bytes_data=(sent := broadcast.latest))
                    if broadcast.notice:
                        await self.send(bytes_data=broadcast.notice)
            await self.close(RIGHTS_CHANGED)
        except (Http404, SuspiciousOperation, ValueError):
            await self.close(NO_SUCH_PAGE)
        except OSError:
            pass  # The viewer has gone.

    def schedule_check(self) -> None:
        self.check_at = time.monotonic() + random.uniform(*RECHECK_AFTER)

    async def still_allowed(self) -> bool:
        announced = self.rights_changed.is_set()
        if not announced and time.monotonic() < self.check_at:
            return True
        self.rights_changed.clear()
        self.schedule_check()
        try:
            return await self.find_viewer() == self.viewer
        except DatabaseError:
            return not announced
        except asyncio.CancelledError:
            self.check_at = 0  # The page has sent another URL, which must not skip the check.
            raise

    async def disconnect(self, code: Any) -> None:
        if self.sender:
            self.sender.cancel()
