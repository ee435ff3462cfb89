"""Keeps up with one resource: lists it, watches from where the list ended, and lists again if the watch loses track."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, suppress
from typing import NamedTuple

import httpx
import msgspec
from msgspec import Raw, Struct

from dashboard.sources.base import Settings, Unreachable
from dashboard.sources.kubernetes.api import ErrorReply, KubeApi
from dashboard.sources.kubernetes.wire import ApiResource, KubeObject, ObjectMeta

PAGE_SIZE = 500
MOST_PAGES = 10_000
MOST_OBJECTS = 2_000_000
LIST_TIMEOUT = httpx.Timeout(15, connect=5, read=70)  # The API server gives up on a request after a minute.
LONGEST_LINE = 16 * 1024 * 1024  # No stored object is larger than 1.5 MiB.
# The API server is asked to end each watch after about this long. One that outlasts it has therefore stalled.
WATCH_SECONDS = 20
GRACE_SECONDS = 5
SHORTEST_PAUSE, LONGEST_PAUSE = 0.25, 30
MALFORMED = (msgspec.DecodeError, ValueError, RecursionError)


class ListMeta(Struct, rename="camel"):
    resource_version: str
    next_page: str = msgspec.field(default="", name="continue")
    remaining_item_count: int = 0


class ListPage(Struct):
    metadata: ListMeta
    items: list[Raw] | None


class WatchEvent(Struct):
    type: str
    object: Raw


class ObjectName(Struct, rename="camel"):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""


class AnyObject(Struct):
    """Has only the fields that identify an object, for one whose other fields cannot be read."""

    metadata: ObjectName


class ListEnd(NamedTuple):
    """Follows the objects of a list, and means that no others exist."""

    resource: str
    uids: set[str]


class ObjectChange(NamedTuple):
    resource: str
    object: KubeObject
    deleted: bool = False


class RelistNeeded(Exception):
    """The watch cannot go on from where it was, so the resource must be listed again."""


def path_of(resource: ApiResource) -> str:
    return f"{resource.root}/{resource.name}"


def page_of(body: bytes | bytearray, address: str, path: str) -> ListPage:
    try:
        return msgspec.json.decode(body, type=ListPage)
    except MALFORMED:
        raise Unreachable(f"{address} does not answer {path} as Kubernetes does.") from None


async def lines_of(reply: httpx.Response) -> AsyncIterator[bytes]:
    """Yields whole lines, and drops one that the end of the stream cuts off."""
    buffer = bytearray()
    async for chunk in reply.aiter_bytes():
        buffer += chunk
        if b"\n" in chunk:
            *lines, buffer = buffer.split(b"\n")
            for line in filter(bytearray.strip, lines):
                yield bytes(line)
        elif len(buffer) > LONGEST_LINE:
            raise RelistNeeded


class ResourceWatcher:
    def __init__(
        self,
        settings: Settings,
        resource: ApiResource,
        report: Callable[[ListEnd | ObjectChange], Awaitable[None]],
        listing: asyncio.Lock,
    ) -> None:
        """Watchers share `listing`, so that the API server is asked for one list at a time."""
        self.api, self.resource, self.path = KubeApi(settings), resource, path_of(resource)
        self.report, self.listing = report, listing
        self.decoder = msgspec.json.Decoder(resource.type)
        self.version = ""  # Every change up to this resource version has been reported.
        self.behind_since: float | None = time.monotonic()
        self.unreadable: set[str] = set()

    async def run(self) -> None:
        pause = SHORTEST_PAUSE
        async with aclosing(self.api):
            while True:
                if not self.version:
                    await self.list_all()
                began, version = time.monotonic(), self.version
                try:
                    await self.watch()
                except RelistNeeded:
                    self.version = ""
                self.behind_since = self.behind_since or time.monotonic()
                progressed = self.version not in ("", version) or time.monotonic() - began > WATCH_SECONDS / 2
                if not progressed and pause > 1:  # Watches keep ending at once, so only a list can tell what changed.
                    self.version = ""
                pause = SHORTEST_PAUSE if progressed else min(pause * 2, LONGEST_PAUSE)
                await asyncio.sleep(pause)

    async def list_all(self) -> None:
        async with self.listing:
            # A page's token expires in a few minutes. Larger pages take less time in all.
            for size in (PAGE_SIZE, PAGE_SIZE * 2, PAGE_SIZE * 4):
                with suppress(RelistNeeded):
                    await self.report(ListEnd(self.resource.name, await self.read_pages(size)))
                    return
        raise Unreachable(f"Kubernetes' list of {self.resource.name} keeps expiring before its last page is read.")

    async def read_pages(self, size: int) -> set[str]:
        """Reports each object as its page is read, so that a long list is never held whole. Returns their uids."""
        uids: set[str] = set()
        unreadable: set[str] = set()
        tokens: set[str] = set()
        after: dict[str, str] = {}
        while len(tokens) < MOST_PAGES and len(uids) <= MOST_OBJECTS:
            try:
                body = await self.api.get(self.path, LIST_TIMEOUT, limit=size, **after)
            except ErrorReply as error:
                raise RelistNeeded if error.code == 410 else error from None
            page, found = await asyncio.to_thread(self.decode_page, body, unreadable)
            for thing in found:
                uids.add(thing.metadata.uid)
                await self.report(ObjectChange(self.resource.name, thing))
            if not page.next_page:
                self.version, self.unreadable = page.resource_version, unreadable
                return uids
            if page.next_page in tokens:
                break
            tokens.add(page.next_page)
            after = {"continue": page.next_page}
        raise Unreachable(f"Kubernetes' list of {self.resource.name} does not end, or is too long to follow.")

    def decode_page(self, body: bytearray, unreadable: set[str]) -> tuple[ListMeta, list[KubeObject]]:
        page, found = page_of(body, self.api.address, self.path), []
        for item in page.items or ():
            try:
                found.append(self.decoder.decode(item))
            except MALFORMED:
                unreadable.add(self.label(self.stand_in(item)))
        return page.metadata, found

    def stand_in(self, item: Raw) -> KubeObject:
        """Returns an object that has only the identity of an unreadable one, if even that can be read."""
        with suppress(*MALFORMED):
            name = msgspec.json.decode(item, type=AnyObject).metadata
            return self.resource.type(ObjectMeta(**msgspec.structs.asdict(name)))
        return self.resource.type()

    def label(self, thing: KubeObject) -> str:
        return "/".join(filter(None, (self.resource.name, thing.metadata.namespace, thing.metadata.name)))

    async def watch(self) -> None:
        """Returns when the watch ends, and can be resumed from `version`."""
        seconds = round(WATCH_SECONDS * random.uniform(0.8, 1.2))
        timeout = httpx.Timeout(15, connect=5, read=seconds + GRACE_SECONDS)
        params = {"resourceVersion": self.version, "timeoutSeconds": seconds, "allowWatchBookmarks": "true"}
        try:
            async with self.api.stream(self.path, timeout, watch="true", **params) as reply:
                self.behind_since, heard_at = None, time.monotonic()
                try:
                    async for line in lines_of(reply):
                        await self.take(line)
                        heard_at = time.monotonic()
                except httpx.TimeoutException:
                    self.behind_since = heard_at
                    raise RelistNeeded from None
                except (httpx.TransportError, OSError):
                    return  # If more than this connection has failed, the next request says so.
        except ErrorReply as error:
            # 410 means that the version is too old, and 504 that it is newer than this API server's own.
            raise RelistNeeded if error.code in (410, 504) else error from None

    async def take(self, line: bytes) -> None:
        try:
            event = msgspec.json.decode(line, type=WatchEvent)
        except MALFORMED:
            raise RelistNeeded from None
        if event.type == "ERROR":
            raise RelistNeeded
        try:
            thing, readable = self.decoder.decode(event.object), True
        except MALFORMED:
            thing, readable = self.stand_in(event.object), False
        if not thing.metadata.resource_version:
            raise RelistNeeded
        if event.type in ("ADDED", "MODIFIED", "DELETED"):
            deleted = event.type == "DELETED"
            (self.unreadable.discard if readable or deleted else self.unreadable.add)(self.label(thing))
            # A list would leave an unreadable object out, so its earlier state does not stay either.
            await self.report(ObjectChange(self.resource.name, thing, deleted or not readable))
        self.version = thing.metadata.resource_version
