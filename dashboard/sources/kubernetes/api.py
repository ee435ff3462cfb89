"""Makes whywait's requests to the API server, which are all GETs, and turns failures into errors that name a cause."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, aclosing, asynccontextmanager, contextmanager, suppress
from typing import Any

import httpx
import msgspec

from dashboard.sources.base import Refused, Settings, Unreachable
from dashboard.sources.clock import clock_skew
from dashboard.sources.connecting import WANTS_HTTPS, describe_failure, wants_https
from dashboard.sources.kubernetes.credentials import TIMEOUT, ClientSetup, credentials_of
from dashboard.sources.scrub import scrubbed

LARGEST_ERROR = 64 * 1024
LARGEST_BODY = 256 * 1024 * 1024
LONGEST_RETRY_AFTER = 60
QUESTION_TIMEOUT = 5
ROLE = "deploy/kubernetes.yaml has the role that whywait needs."


class ApiStatus(msgspec.Struct, frozen=True):
    """The API server describes an error with this."""

    code: int = 0
    message: str = ""


class Forbidden(Refused):
    """The API server knows the account, and it lacks a permission."""


class ErrorReply(Unreachable):
    def __init__(self, status: ApiStatus, path: str) -> None:
        self.code, self.message = status.code, scrubbed(status.message)[:300].strip().rstrip(".")
        words = f": {self.message}" if self.message else ""
        super().__init__(f"Kubernetes answered {self.code} to {path}{words}.")


def error_for(code: int, body: bytes, path: str) -> Refused | ErrorReply:
    status = ApiStatus(code)
    with suppress(msgspec.DecodeError, ValueError, RecursionError):
        status = ApiStatus(code, msgspec.json.decode(body, type=ApiStatus).message)
    if code == 400 and wants_https(body.decode(errors="replace")):
        status = ApiStatus(code, WANTS_HTTPS)
    if code == 401:
        return Refused("Kubernetes does not accept the token or certificate: it is missing, wrong or expired.")
    if code == 403 and '"system:anonymous"' in status.message:
        return Refused("Kubernetes wants a token or a client certificate, and whywait has none that it accepts.")
    if code == 403 and " cannot impersonate " not in status.message and "forbidden" in status.message:
        return Forbidden(f"{scrubbed(status.message)[:300].rstrip('.')}. {ROLE}")
    error = ErrorReply(status, path)
    return Refused(str(error)) if code == 403 else error


@contextmanager
def connection_errors(address: str) -> Iterator[None]:
    try:
        yield
    except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
        timed_out = isinstance(error, httpx.TimeoutException | TimeoutError)
        cause = "timed out" if timed_out else describe_failure(error) or type(error).__name__
        if isinstance(error, httpx.LocalProtocolError):  # Its message quotes the header, which may be the token.
            cause = "the kubeconfig has a value that cannot be sent in a header"
        elif isinstance(error, httpx.ReadError) and address.startswith("http://"):
            cause = "it closed the connection. Unless it is a proxy, its address must have https:// and not http"
        raise Unreachable(f"Cannot reach Kubernetes at {address}: {scrubbed(cause).rstrip('.')}.") from None


async def read_body(reply: httpx.Response, most: int) -> bytearray:
    """Reads a body, and stops as soon as it is longer than `most` bytes."""
    body = bytearray()
    async for chunk in reply.aiter_bytes():
        body += chunk
        if len(body) > most:
            break
    return body


def retry_after(reply: httpx.Response) -> float:
    try:
        return min(max(int(reply.headers.get("Retry-After", 1)), 1), LONGEST_RETRY_AFTER)
    except ValueError:
        return 1


class KubeApi:
    """Makes one request at a time, so that it can replace its client when the credentials change."""

    def __init__(self, settings: Settings, *, patient: bool = True) -> None:
        self.address, self.credentials, self.patient = settings.address, credentials_of(settings), patient
        self.setup: ClientSetup | None = None
        self.client: httpx.AsyncClient | None = None
        self.skew = 0.0  # The API server's clock is ahead by this many seconds.
        self.throttled = False

    async def aclose(self) -> None:
        if self.client:
            await self.client.aclose()

    @asynccontextmanager
    async def stream(self, path: str, timeout: httpx.Timeout = TIMEOUT, **params: Any) -> AsyncIterator[httpx.Response]:
        """Yields a successful response whose body is unread. It signs in again after a 401, and waits after a 429."""
        signed_in_again = False
        with connection_errors(self.address):
            while True:
                setup = await asyncio.to_thread(self.credentials.current)
                async with aclosing(await self.send(setup, path, timeout, params)) as reply:
                    self.throttled = reply.status_code == 429
                    if reply.is_success:
                        yield reply
                        return
                    error = error_for(reply.status_code, bytes(await read_body(reply, LARGEST_ERROR)), path)
                if reply.status_code == 401:
                    self.credentials.discard(setup)
                if reply.status_code == 401 and not signed_in_again:
                    signed_in_again = True
                elif self.throttled and self.patient:
                    await asyncio.sleep(retry_after(reply))
                else:
                    raise error

    async def send(self, setup: ClientSetup, path: str, timeout: httpx.Timeout, params: Any) -> httpx.Response:
        if self.client is None or setup is not self.setup:
            await self.aclose()
            self.setup, self.client = setup, httpx.AsyncClient(**setup.options)
        request = self.client.build_request("GET", path, params=params, timeout=timeout)
        began = time.monotonic()
        try:
            try:
                reply = await self.client.send(request, stream=True)
            except (httpx.RemoteProtocolError, httpx.ReadError):
                # A load balancer may close a kept connection just as it is used again.
                reply = await self.client.send(request, stream=True)
        except (httpx.TransportError, OSError):
            self.credentials.discard(setup)  # A certificate may have been replaced.
            raise
        if (skew := clock_skew(reply, time.monotonic() - began)) is not None:
            self.skew = skew
        return reply

    async def get(self, path: str, timeout: httpx.Timeout = TIMEOUT, **params: Any) -> bytearray:
        async with self.stream(path, timeout, **params) as reply:
            body = await read_body(reply, LARGEST_BODY)
        if len(body) > LARGEST_BODY:
            raise Unreachable(f"Kubernetes' answer to {path} is larger than {LARGEST_BODY >> 20} MiB.")
        return body


@contextmanager
def reader(settings: Settings) -> Iterator[Callable[..., bytes | None]]:
    """Yields `get(path, **params)` for code that is not asynchronous. It returns the body, or None for a 404."""
    credentials = credentials_of(settings)
    clients: dict[ClientSetup, httpx.Client] = {}

    def ask(path: str, params: dict[str, Any]) -> httpx.Response:
        if (setup := credentials.current()) not in clients:
            clients[setup] = stack.enter_context(httpx.Client(**setup.options))
        reply = clients[setup].get(path, params=params, timeout=QUESTION_TIMEOUT)
        if reply.status_code == 401:
            credentials.discard(setup)
        return reply

    def get(path: str, **params: Any) -> bytes | None:
        with connection_errors(settings.address):
            if (reply := ask(path, params)).status_code == 401:
                reply = ask(path, params)
        if not (reply.is_success or reply.status_code == 404):
            raise error_for(reply.status_code, reply.content, path)
        return reply.content if reply.is_success else None

    with ExitStack() as stack:
        yield get
