"""Talks to Concourse as `fly` does: signs in, renews the token, and slows down when it is told to."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self, TypeVar
from urllib.parse import quote, urlsplit

import httpx
import msgspec

from dashboard.sources.base import Refused, Settings, Unreachable
from dashboard.sources.concourse import wire
from dashboard.sources.connecting import WANTS_HTTPS, describe_failure, transport_options, wants_https

T = TypeVar("T")
FLY = ("fly", "Zmx5")  # This OAuth client is built into every copy of fly.
SCOPE = "openid profile email federated:id groups"
SLOW_DOWN = (429, 501, 503)
BUSY = (429, 500, 502, 503, 504)
AT_ONCE = 4  # A web node's whole API shares 10 database connections.
LONGEST_BACK_OFF = 30
LONGEST_RETRY_AFTER = 300
LARGEST_REPLY = 64 * 2**20
LARGEST_EVENT = 16 * 2**20
EVENT = msgspec.json.Decoder(wire.BuildEvent)
END = wire.BuildEvent("end", "", wire.EventData())


class StatusError(Unreachable):
    """Concourse replied, with something other than 200."""

    def __init__(self, status: int, path: str) -> None:
        hint = " It redirects: check the address and its scheme." if 300 <= status < 400 else ""
        super().__init__(f"Concourse answered {status} to {path}.{hint}")
        self.status = status


@dataclass
class Session:
    """A session holds the access token and the back-off state of one user at one Concourse."""

    token: str = ""
    renew_at: float = 0
    not_before: float = 0
    refusals: int = 0

    def back_off(self, retry_after: str = "") -> None:
        now = time.monotonic()
        # Requests that were already under way count as one refusal, not one each.
        if now >= self.not_before:
            self.not_before = now + min(2**self.refusals, LONGEST_BACK_OFF)
            self.refusals = min(self.refusals + 1, 10)
        if retry_after.isascii() and retry_after.isdecimal():
            self.not_before = max(self.not_before, now + min(float(retry_after), LONGEST_RETRY_AFTER))

    async def wait_out_back_off(self) -> None:
        while (left := self.not_before - time.monotonic()) > 0:
            await asyncio.sleep(left)


@lru_cache(maxsize=256)
def session_of(address: str, username: str, password: str) -> Session:
    """Returns the shared session.

    It outlives a connection, because each sign-in stores a row in Concourse and a back-off must not be forgotten.
    """
    return Session()


class ConcourseApi:
    def __init__(self, settings: Settings, session: Session | None = None) -> None:
        self.username, self.password = settings.options.get("username", ""), settings.options.get("password", "")
        if not (self.username and self.password):
            raise Refused("Give a user name and a password: without them Concourse shows an empty cluster.")
        self.session = session or session_of(settings.address, self.username, self.password)
        try:
            parts = urlsplit(settings.address)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError
            shared: dict[str, Any] = {
                "base_url": httpx.URL(settings.address),
                **transport_options(settings),
            }
        except (ValueError, httpx.InvalidURL):
            raise Refused("The address is not an http:// or https:// URL.") from None
        self.calls = httpx.AsyncClient(**shared, timeout=httpx.Timeout(15, connect=5))
        # A stream sends nothing, not even headers, until there is an event. Its reader decides how long to wait.
        self.streams = httpx.AsyncClient(
            **shared,
            timeout=httpx.Timeout(None, connect=10),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )
        self.slots = asyncio.Semaphore(AT_ONCE)
        self.signing_in = asyncio.Lock()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.calls.aclose()
        await self.streams.aclose()

    async def get(self, path: str, shape: type[T], query: Mapping[str, Any] | None = None) -> T:
        """Reads something that whywait cannot do without. It asks three times, since giving up closes every stream."""
        for _ in range(2):
            try:
                return await self.get_once(path, shape, query)
            except Unreachable as error:
                if isinstance(error, StatusError) and error.status < 500 and error.status not in SLOW_DOWN:
                    raise
        return await self.get_once(path, shape, query)

    async def find(self, path: str, shape: type[T], query: Mapping[str, Any] | None = None) -> T | None:
        """Reads something that may be forbidden, deleted or turned off, or returns None.

        A server that is only busy is asked once more.
        """
        for _ in range(2):
            try:
                return await self.get_once(path, shape, query)
            except StatusError as answer:
                if answer.status not in BUSY:
                    break
        return None

    async def get_once(self, path: str, shape: type[T], query: Mapping[str, Any] | None = None) -> T:
        async with self.slots, self.opened(self.calls, f"/api/v1/{path}", query, {}) as response:
            return await decoded(response, shape)

    async def events(self, build: int, after: int = -1) -> AsyncGenerator[list[wire.BuildEvent]]:
        """Yields a build's events in the batches in which they arrive.

        The caller must close the stream: Concourse never does.
        """
        headers = {"Accept-Encoding": "identity"} | ({"Last-Event-ID": str(after)} if after >= 0 else {})
        async with self.opened(self.streams, f"/api/v1/builds/{build}/events", None, headers) as response:
            unread = bytearray()
            async for chunk in response.aiter_bytes():
                unread += chunk
                if b"\n" in chunk:
                    *lines, unread = unread.split(b"\n")
                    if events := [event for line in lines if (event := event_of(line))]:
                        yield events
                if len(unread) > LARGEST_EVENT:
                    raise Unreachable(f"An event of build {build} is larger than {LARGEST_EVENT >> 20} MB.")

    @asynccontextmanager
    async def opened(
        self, client: httpx.AsyncClient, path: str, query: Mapping[str, Any] | None, headers: dict[str, str]
    ) -> AsyncIterator[httpx.Response]:
        rejected = ""
        try:
            for _ in range(2):
                await self.session.wait_out_back_off()
                token = await self.token(rejected)
                signed = headers | {"Authorization": f"Bearer {token}"}
                async with client.stream("GET", path, params=query, headers=signed) as response:
                    if response.status_code != 401:
                        self.accept(response, path)
                        yield response
                        return
                rejected = token
        except httpx.HTTPError as error:
            raise Unreachable(f"Concourse cannot be reached: {describe_error(error)}") from None
        self.session.back_off()
        raise Refused("Concourse does not accept the token that it has just given.")

    def accept(self, response: httpx.Response, path: str) -> None:
        if response.status_code in SLOW_DOWN:
            self.session.back_off(response.headers.get("Retry-After", ""))
        if response.status_code != 200:
            raise StatusError(response.status_code, path)
        self.session.refusals = 0

    async def token(self, rejected: str) -> str:
        session = self.session
        async with self.signing_in:
            if session.token == rejected or time.time() >= session.renew_at:
                session.token = ""
                await session.wait_out_back_off()
                given = await self.sign_in()
                session.token, session.renew_at = given.access_token, time.time() + max(given.expires_in * 0.9, 1)
        return session.token

    async def sign_in(self) -> wire.AccessToken:
        path = "/sky/issuer/token"
        form = {"grant_type": "password", "username": self.username, "password": self.password, "scope": SCOPE}
        async with self.calls.stream("POST", path, data=form, auth=FLY) as response:
            if response.status_code == 400 and wants_https(await beginning_of(response)):
                raise Unreachable(f"Concourse cannot be reached. {WANTS_HTTPS}")
            if response.status_code in (400, 401, 403):
                self.session.back_off()
                if response.status_code == 401:
                    raise Refused("Concourse refused the user name or the password.")
                raise Refused("Concourse does not allow this sign-in by password. Use a local or an LDAP user.")
            if response.status_code == 404:
                raise Unreachable(f"There is no {path} at this address: is it Concourse's web node?")
            self.accept(response, path)
            return await decoded(response, wire.AccessToken)


async def beginning_of(response: httpx.Response) -> str:
    return (await anext(response.aiter_bytes(1000), b"")).decode(errors="replace")


async def decoded(response: httpx.Response, shape: type[T]) -> T:
    body, path = bytearray(), response.url.path
    async for chunk in response.aiter_bytes():
        body += chunk
        if len(body) > LARGEST_REPLY:
            raise Unreachable(f"The reply to {path} is larger than {LARGEST_REPLY >> 20} MB.")
    try:
        # Go writes an empty list as null.
        return msgspec.json.decode(b"[]" if body.strip() == b"null" else body, type=shape)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise Unreachable(f"The reply to {path} is not what Concourse sends: check the address.") from None


def event_of(line: bytearray) -> wire.BuildEvent | None:
    if line.startswith(b"data: "):
        with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            return EVENT.decode(line[6:])
        # An unreadable event still takes its place in the sequence, or it would look like a missed one.
        with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            return wire.BuildEvent("", msgspec.json.decode(line[6:], type=wire.Envelope).event_id, wire.EventData())
    return END if line.rstrip() == b"event: end" else None


def describe_error(error: httpx.HTTPError) -> str:
    if isinstance(error, httpx.TimeoutException):
        return "it did not answer in time."
    return describe_failure(error) or "it hung up."


def path_of(*parts: str) -> str:
    return "/".join(quote(part, safe="") for part in parts)


def instance(variables: Mapping[str, Any] | None) -> dict[str, Any]:
    return {"vars": json.dumps(variables)} if variables else {}
