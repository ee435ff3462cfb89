"""Makes one attempt to send one message to its webhook. Nothing here touches the database."""

import asyncio
import os
import ssl
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from typing import NamedTuple

import httpx
import standardwebhooks
from django.utils.http import parse_http_date_safe

from dashboard.alerts import addresses, alertmanager
from dashboard.alerts.models import Delivery, Webhook
from dashboard.wording import clipped, printable

DEADLINE = 10  # An attempt may take this many seconds, from the DNS look-up to the last byte.
STEP_TIMEOUT = 3  # Reading the reply may take this long, and so may connecting while another address is left.
REPLY_BYTES = 2048
UNREADABLE = "Its URL and secret were encrypted with another secret key. Enter the URL again and rotate the secret."
UNREADABLE_HEADERS = "Its headers were encrypted with another secret key. Enter them again."


class AttemptResult(NamedTuple):
    status: int | None = None
    reply: str = ""
    error: str = ""
    retry_after: float = 0

    @property
    def accepted(self) -> bool:
        return self.status is not None and 200 <= self.status < 300


async def send(delivery: Delivery) -> AttemptResult:
    url, secrets = delivery.webhook.url, delivery.webhook.secrets
    if not url or not secrets:
        return AttemptResult(error=UNREADABLE)
    extra = delivery.webhook.headers
    if delivery.webhook.sealed_headers and not extra:
        return AttemptResult(error=UNREADABLE_HEADERS)
    address, body = httpx.URL(url), delivery.body
    if delivery.webhook.format == Webhook.Format.ALERTMANAGER:
        address, body = alertmanager.address(address), alertmanager.with_leases(body)
    headers = signed(delivery.message_id, body, secrets)
    headers.update(extra)
    # The attempt must end before its claim does, however late it begins.
    deadline = asyncio.get_running_loop().time() + min(DEADLINE, delivery.claimed_until - time.time())
    try:
        return await post(address, headers, body.encode(), deadline)
    except addresses.ForbiddenAddress as error:
        return AttemptResult(error=f"Refused: {error}")
    except TimeoutError:
        return AttemptResult(error=f"No answer within {DEADLINE} s.")
    except (httpx.HTTPError, OSError) as error:
        return AttemptResult(error=cause_of(error))


def signed(message_id: str, body: str, secrets: list[str]) -> httpx.Headers:
    now = datetime.now(UTC).replace(microsecond=0)
    signatures = (standardwebhooks.Webhook(key).sign(message_id, now, body) for key in secrets)
    return httpx.Headers(
        {
            "Content-Type": "application/json",
            "Accept-Encoding": "identity",
            "User-Agent": "whywait",
            "webhook-id": message_id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": " ".join(signatures),
        }
    )


@cache
def tls() -> ssl.SSLContext:
    return httpx.create_ssl_context()


async def post(url: httpx.URL, headers: httpx.Headers, body: bytes, deadline: float) -> AttemptResult:
    # With a transport of its own and no `trust_env`, the client uses no proxy.
    transport = httpx.AsyncHTTPTransport(verify=tls())
    async with httpx.AsyncClient(transport=transport, trust_env=False) as client:
        async with asyncio.timeout_at(deadline):
            response = await first_to_connect(client, url, headers, body)
        # The status decides. The body is only for the log, and is never decompressed.
        reply = b""
        with suppress(TimeoutError, httpx.HTTPError):
            async with asyncio.timeout_at(min(deadline, asyncio.get_running_loop().time() + STEP_TIMEOUT)):
                async for chunk in response.aiter_raw():
                    reply += chunk
                    if len(reply) >= REPLY_BYTES:
                        break
        await response.aclose()
    status = response.status_code
    return AttemptResult(
        status,
        printable(reply[:REPLY_BYTES].decode(errors="replace")).strip(),
        f"HTTP {status}: redirects are not followed." if 300 <= status < 400 else "",
        seconds_until(response.headers.get("Retry-After", "")),
    )


async def first_to_connect(
    client: httpx.AsyncClient, url: httpx.URL, headers: httpx.Headers, body: bytes
) -> httpx.Response:
    """Posts to the first permitted address of the host that accepts a connection.

    The name is looked up only once, so DNS cannot swap in another address after the check.
    """

    async def to(address: addresses.Address, connect_timeout: float | None) -> httpx.Response:
        request = client.build_request(
            "POST",
            url.copy_with(host=str(address)),
            content=body,
            headers=[("Host", url.netloc.decode()), *headers.items()],
            timeout=httpx.Timeout(None, connect=connect_timeout),
            extensions={"sni_hostname": url.raw_host.decode()},
        )
        return await client.send(request, stream=True, follow_redirects=False)

    *others, last = addresses.permitted(addresses.literal(url.raw_host) or await look_up(url.raw_host))
    for address in others:
        with suppress(httpx.ConnectError, httpx.ConnectTimeout):
            return await to(address, STEP_TIMEOUT)
    return await to(last, None)


async def look_up(host: bytes) -> list[addresses.Address]:
    """Resolves the host on a thread of its own.

    In the loop's pool, look-ups that hang would hold up the others, and the process's exit.
    """
    found: Future[list[addresses.Address]] = Future()
    found.set_running_or_notify_cancel()

    def ask() -> None:
        try:
            found.set_result(addresses.resolve(host))
        except OSError as error:
            found.set_exception(OSError(f"Cannot look up {host.decode()}: {error.strerror}"))

    threading.Thread(target=ask, name="look-up", daemon=True).start()
    return await asyncio.wrap_future(found)


def seconds_until(retry_after: str) -> float:
    if retry_after.isascii() and retry_after.isdigit():
        return float(retry_after)
    date = parse_http_date_safe(retry_after)
    return date - time.time() if date else 0


def cause_of(error: BaseException) -> str:
    """Words a failed request. httpx wraps the system's error, which says what happened, in vaguer ones."""
    root = error
    while inner := root.__cause__ or root.__context__:
        root = inner
    words = os.strerror(root.errno) if isinstance(root, ConnectionError) and root.errno else str(error) or repr(root)
    return clipped(printable(words.rstrip(".")), 300) + "."
