"""Makes whywait's requests to Nomad's API, and turns failed ones into errors that say what to fix."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx
import msgspec

from dashboard.sources.base import Refused, Settings, Unreachable
from dashboard.sources.clock import clock_skew
from dashboard.sources.connecting import WANTS_HTTPS, describe_failure, wants_https
from dashboard.sources.nomad import arrays, parsing, wire
from dashboard.sources.scrub import scrubbed

T = TypeVar("T")
MAX_ROWS = 2_000_000
MAX_PAGES = 10_000
MAX_LIST_SECONDS = 600
LIST_TIMEOUT = httpx.Timeout(15, connect=5, read=120)  # Nomad builds a whole list before it sends the first byte.
MAX_LINE_BYTES = 256 * 1024 * 1024
HEARTBEAT_TIMEOUT = 8
STREAM_READ_TIMEOUT = 45  # Nomad sends a heartbeat every 30 seconds.
# Subscribing to the NodePool topic, or to no topic in particular, would need a management token.
TOPICS = ["Allocation", "Deployment", "Evaluation", "Job", "Node"]
PERMISSIONS = {"nodes": 'node { policy = "read" }', "node": 'node { policy = "read" }', "jobs": "list-jobs"}
# Nomad 1.7 and 1.9 answer 404 for a token that they do not have, and every version 500 for one that is not a UUID.
UNKNOWN_TOKEN = re.compile("token not found|token lookup failed|failed to parse signed token")


@contextmanager
def connection_errors(address: str) -> Iterator[None]:
    """Turns network errors into `Unreachable`."""
    try:
        yield
    except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
        timed_out = isinstance(error, httpx.TimeoutException)
        cause = describe_failure(error) or ("timed out" if timed_out else type(error).__name__)
        hint = " If it wants a client certificate, give one." if "certificate required" in cause.lower() else ""
        raise Unreachable(f"Cannot reach Nomad at {address}: {scrubbed(cause).rstrip('.')}.{hint}") from None


def unreadable(path: str, cause: str) -> Unreachable:
    return Unreachable(f"Nomad's list /v1/{path} cannot be read: {cause}.")


def identity_of(row: object) -> tuple[object, object]:
    return getattr(row, "Namespace", ""), getattr(row, "ID", id(row))


class NomadApi:
    def __init__(self, client: httpx.AsyncClient, settings: Settings) -> None:
        self.client, self.settings = client, settings
        self.namespace = settings.options.get("namespace") or "*"
        self.scope = 'every namespace (namespace "*")' if self.namespace == "*" else f"namespace {self.namespace}"
        self.skew = 0.0
        self.skipped = 0

    @property
    def now(self) -> float:
        """Returns the current time on Nomad's clock."""
        return time.time() + self.skew

    async def get(self, path: str, **params: Any) -> httpx.Response | None:
        """Returns the response, or None if Nomad answers 404."""
        with connection_errors(self.settings.address):
            reply = await self.client.get(f"/v1/{path}", params=params)
        self.read_clock(reply, reply.elapsed.total_seconds())
        if reply.status_code != 404:
            await self.check(reply, path)
            return reply
        return None

    def read_clock(self, reply: httpx.Response, elapsed: float) -> None:
        if (skew := clock_skew(reply, elapsed)) is not None:
            self.skew = skew

    async def check(self, reply: httpx.Response, path: str) -> None:
        if reply.status_code == 401:
            raise Refused("A proxy in front of Nomad wants a user and password (NOMAD_HTTP_AUTH).")
        if reply.status_code == 403:
            default_permission = f"read-job on {self.scope}" if path == "event/stream" else "read-job"
            raise await self.permission_error(PERMISSIONS.get(path.partition("/")[0], default_permission))
        if reply.status_code == 400 and wants_https(reply.text):
            raise Unreachable(f"Cannot reach Nomad at {self.settings.address}. {WANTS_HTTPS}")
        if not reply.is_success:
            message = f"Nomad answered {reply.status_code} to /v1/{path}: {scrubbed(reply.text)[:200].strip()}"
            raise Refused(message) if "No path to region" in reply.text else Unreachable(message)

    async def permission_error(self, permission: str) -> Refused:
        if not self.settings.options.get("token"):
            return Refused(f"Nomad wants an ACL token (NOMAD_TOKEN) with {permission}.")
        with connection_errors(self.settings.address):
            reply = await self.client.get("/v1/acl/token/self")
        if reply.status_code == 403 or (reply.is_error and UNKNOWN_TOKEN.search(reply.text)):
            return Refused("Nomad does not know the ACL token: it is mistyped, expired or revoked.")
        return Refused(f"The ACL token lacks {permission}.")

    async def get_object(self, path: str, kind: type[T], **params: Any) -> T | None:
        reply = await self.get(path, **params)
        try:
            return parsing.decode(reply.content, kind) if reply else None
        except parsing.MALFORMED:
            self.skipped += 1
            return None

    async def list_page(
        self, path: str, kind: type[T], reuse: Callable[[T], T] | None = None, **params: Any
    ) -> tuple[list[T], int, str]:
        """Returns the rows, the index at which they were read, and the next page's token.

        `reuse` may swap a row for an equal one that is already in memory, so that a long list is not held twice.
        """
        timeout = self.client.timeout if "per_page" in params else LIST_TIMEOUT
        params, began = {"namespace": self.namespace, **params}, time.monotonic()
        try:
            with connection_errors(self.settings.address):
                async with self.client.stream("GET", f"/v1/{path}", params=params, timeout=timeout) as reply:
                    self.read_clock(reply, time.monotonic() - began)
                    if reply.status_code == 404:
                        raise msgspec.DecodeError
                    if not reply.is_success:
                        await reply.aread()
                        await self.check(reply, path)
                    rows = await self.rows_of(reply, kind, reuse)
            return rows, int(reply.headers.get("X-Nomad-Index", 0)), reply.headers.get("X-Nomad-NextToken", "")
        except arrays.ArrayTooLarge as error:
            raise unreadable(path, str(error)) from None
        except (*parsing.MALFORMED, ValueError):
            address = self.settings.address
            hint = " Leave /ui and what follows out of the address." if "/ui/" in f"{urlsplit(address).path}/" else ""
            raise Unreachable(f"{address} does not answer /v1/{path} as Nomad does.{hint}") from None

    async def rows_of(self, reply: httpx.Response, kind: type[T], reuse: Callable[[T], T] | None) -> list[T]:
        rows: list[T] = []
        skipped = 0
        async for batch in arrays.batches(reply.aiter_bytes(arrays.BATCH)):
            parsed, malformed = parsing.parse_each(batch, kind)
            rows += map(reuse, parsed) if reuse else parsed
            skipped += malformed
            if len(rows) + skipped > MAX_ROWS:
                raise arrays.ArrayTooLarge(f"it has more than {MAX_ROWS:,} rows")
        self.skipped += skipped
        return rows

    async def list_all(self, path: str, kind: type[T], **params: Any) -> tuple[list[T], int]:
        """Returns a whole list and its index. It asks for no pages, because Nomad's page tokens are unsound.

        Nomad compares a token as text, in another order than that of its rows. A page then starts too early, even for
        ever, or too late if the token's own row has gone. Jobs are affected in every version, other lists until 1.10.2.
        """
        try:
            async with asyncio.timeout(MAX_LIST_SECONDS):
                rows, index, token = await self.list_page(path, kind, **params)
                return await self.with_later_pages(rows, token, path, kind, params) if token else rows, index
        except TimeoutError:
            raise unreadable(path, f"it did not end within {MAX_LIST_SECONDS} seconds") from None

    async def with_later_pages(
        self, first: list[T], token: str, path: str, kind: type[T], params: dict[str, Any]
    ) -> list[T]:
        """Fetches the remaining pages if a proxy imposes paging. A row that is on two pages is kept once."""
        rows, followed = {identity_of(row): row for row in first}, set[str]()
        while token:
            if token in followed or len(followed) >= MAX_PAGES:
                raise unreadable(path, "its pages never end. If a proxy adds per_page to requests, turn that off")
            followed.add(token)
            more, _, token = await self.list_page(path, kind, next_token=token, **params)
            rows.update((identity_of(row), row) for row in more)
            if len(rows) > MAX_ROWS:
                raise unreadable(path, f"it has more than {MAX_ROWS:,} rows")
        return list(rows.values())

    async def indexes(self) -> dict[str, int]:
        """Returns each list's Raft index. It also reveals missing permissions, which the stream does not report."""
        lists = ("nodes", "jobs", "evaluations")
        return {path: (await self.list_page(path, wire.NomadObject, per_page=1))[1] for path in lists}

    async def namespaces(self) -> set[str]:
        rows = await self.get_object("namespaces", list[dict[str, Any]])
        return {str(row.get("Name")) for row in rows or ()}

    async def lacks_its_namespace(self) -> bool:
        """Nomad answers every list of a namespace that does not exist, with no rows. A proxy may hide this route."""
        rows = None if self.namespace == "*" else await self.get_object("namespaces", list[dict[str, Any]])
        return rows is not None and all(row.get("Name") != self.namespace for row in rows)

    async def server_versions(self) -> set[str]:
        """Returns the versions of the region's servers, or none if a proxy keeps that route shut."""
        try:
            servers = await self.get_object("agent/members", wire.ServerMembers) or wire.ServerMembers()
        except (Refused, Unreachable):
            return set()
        region = self.settings.options.get("region") or servers.ServerRegion
        alive = (member.Tags or {} for member in servers.Members or () if member.Status == "alive")
        return {tags.get("build", "") for tags in alive if tags.get("region") == region}

    async def preemption(self) -> dict[str, bool]:
        """Says for each type of job whether it preempts. It says nothing without the optional right `operator:read`."""
        try:
            reply = await self.client.get("/v1/operator/scheduler/configuration")
            found = parsing.decode(reply.raise_for_status().content, wire.SchedulerSettingsReply)
        except (httpx.HTTPError, *parsing.MALFORMED):
            return {}
        enabled = found.SchedulerConfig.PreemptionConfig
        return {
            "system": enabled.SystemSchedulerEnabled,
            "sysbatch": enabled.SysBatchSchedulerEnabled,
            "batch": enabled.BatchSchedulerEnabled,
            "service": enabled.ServiceSchedulerEnabled,
        }

    async def check_readable(self, namespace: str) -> None:
        """Raises `Refused` unless the token may read this namespace.

        Nomad 1.7 streams every namespace to a token that may read any one, but lists only those that it may read.
        """
        try:
            await self.list_page("evaluations", wire.NomadObject, namespace=namespace, per_page=1)
        except Refused:
            raise await self.permission_error(f"read-job on {self.scope}") from None

    @asynccontextmanager
    async def stream(self) -> AsyncIterator[AsyncIterator[bytes]]:
        """Opens the event stream at the start of Nomad's buffer, waits for the first heartbeat, and gives its lines."""
        params: dict[str, Any] = {"topic": TOPICS, "namespace": self.namespace}
        timeout = httpx.Timeout(15, connect=5, read=STREAM_READ_TIMEOUT)
        with connection_errors(self.settings.address):
            request = self.client.build_request("GET", "/v1/event/stream", params=params, timeout=timeout)
            try:
                reply = await asyncio.wait_for(self.client.send(request, stream=True), HEARTBEAT_TIMEOUT)
            except TimeoutError:
                raise await self.silent_stream_error() from None
        try:
            with connection_errors(self.settings.address):
                if not reply.is_success:
                    await reply.aread()
                    await self.check(reply, "event/stream")
                chunks = reply.aiter_bytes()
                try:
                    first = await asyncio.wait_for(anext(chunks), HEARTBEAT_TIMEOUT)
                except (TimeoutError, StopAsyncIteration):
                    raise await self.silent_stream_error() from None
            yield self.lines(first, chunks)
        finally:
            await reply.aclose()

    async def silent_stream_error(self) -> Refused:
        """Returns the error for a silent stream. From Nomad 1.11.2, a refused stream answers 200 and sends nothing."""
        await self.indexes()
        return Refused(
            f"Nomad accepts the event stream but sends nothing. The ACL token needs read-job on {self.scope}, "
            "and the servers need enable_event_broker left on."
        )

    async def lines(self, chunk: bytes, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        """Yields complete lines. A last line with no newline was cut off, so it is dropped."""
        partial_line = bytearray()
        while chunk:
            *whole, rest = chunk.split(b"\n")
            for line in whole:
                yield bytes(partial_line) + line
                partial_line.clear()
            partial_line += rest
            if len(partial_line) > MAX_LINE_BYTES:
                raise Unreachable("Nomad sent a line longer than 256 MB.")
            with connection_errors(self.settings.address):
                chunk = await anext(chunks, b"")
