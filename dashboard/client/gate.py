"""Takes, renews and releases slots at whywait's gate, for commands whose work must not fail because of the gate."""

import time
from collections.abc import Callable, Mapping
from math import inf
from typing import Any

import click
import httpx

from dashboard.client import estimates, server
from dashboard.wording import clipped, duration, printable

TIMEOUT = 5
ASK_EVERY = 10  # Each request stays open for this many seconds, so a new position in the queue is shown that soon.
ESTIMATE_AFTER = 4  # Near the front, the second request stays open only until whywait has had time for an estimate.
NEAR_FRONT = 100
RESTART = 15  # A waiting client retries for this many seconds, so that a restart of whywait does not empty the queue.


class GateError(Exception):
    """A request to whywait failed. It is `transient` if a retry may work, and `slow` if it timed out."""

    def __init__(self, message: str, *, transient: bool, slow: bool = False) -> None:
        super().__init__(message.rstrip("."))
        self.transient, self.slow = transient, slow


class ServerConnection:
    def __init__(self, url: str = "", token: str = "") -> None:
        self.url, self.token = url, token
        self.client: httpx.Client | None = None

    def post(
        self, route: str, body: object, wait: float | None = None, timeout: float = TIMEOUT, max_wait: float = inf
    ) -> tuple[int, dict[str, Any]]:
        try:
            self.client = self.client or server.connect(self.url, self.token)
            params = {} if wait is None else {"wait": f"{wait:.1f}"}
            params |= {} if max_wait == inf else {"max_wait": f"{max(max_wait, 0):.1f}"}
            reply = self.client.post(route, json=body, params=params, timeout=timeout + (wait or 0))
        except httpx.LocalProtocolError:  # The error's message would show the token.
            raise GateError("whywait's token holds a character that it cannot have", transient=False) from None
        except httpx.ReadTimeout:
            raise GateError("whywait took the request and did not answer in time", transient=True, slow=True) from None
        except httpx.HTTPError as error:
            cause = printable(clipped(str(error) or type(error).__name__, 200))
            raise GateError(f"whywait cannot be reached: {cause}", transient=True) from None
        except (click.ClickException, OSError, ValueError) as error:
            raise GateError(f"whywait cannot be asked: {printable(str(error))}", transient=False) from None
        if not reply.is_success:
            transient = reply.is_server_error or reply.status_code in (409, 429)
            raise GateError(server.complaint(reply), transient=transient, slow=reply.status_code == 504)
        try:
            return reply.status_code, dict(reply.json())
        except (ValueError, TypeError):
            raise GateError("What answers at whywait's address is not whywait", transient=False) from None


class Slot:
    def __init__(self, connection: ServerConnection, request: Mapping[str, object]) -> None:
        self.connection = connection
        self.request = {field: value for field, value in request.items() if value not in (None, "")}

    def acquire(self, say: Callable[[str], None], max_wait: float | None = None) -> float:
        """Returns the seconds spent queueing once the slot is granted. Raises GateError if it never will be."""
        began = time.monotonic()
        deadline = inf if max_wait is None else began + max_wait
        last_summary, silent_since, slow = "", inf, False
        last_estimate, ask_every = None, ASK_EVERY
        while True:
            # The first request is answered at once, so that the reason is shown before the wait and not after it.
            wait = max(min(ask_every, deadline - time.monotonic()), 0) if last_summary and silent_since == inf else 0
            # A server that takes the request and is slow to answer is there, so the next try gives it longer.
            timeout = max(min(RESTART, deadline - time.monotonic()), TIMEOUT) if slow else TIMEOUT
            try:
                status, reply = self.connection.post(
                    "gate/acquire/", self.request, wait, timeout, deadline - time.monotonic()
                )
            except GateError as error:
                # Every client asks at once after a restart, so the first slow answer starts the clock again.
                silent_since = min(inf if error.slow and not slow else silent_since, time.monotonic())
                reachable = last_summary or slow or error.slow
                if not (reachable and error.transient) or time.monotonic() >= min(silent_since + RESTART, deadline):
                    raise
                if error.slow and not (last_summary or slow):
                    say(f"{error}. Asking again.")
                slow = slow or error.slow
                time.sleep(0.5)
                continue
            silent_since, slow = inf, False
            if status != 202:
                return time.monotonic() - began if last_summary else 0
            summary = printable(str(reply.get("summary") or f"Number {reply.get('position')} in line."))
            first = not last_summary and isinstance(position := reply.get("position"), int) and position <= NEAR_FRONT
            ask_every = min(ESTIMATE_AFTER, ASK_EVERY) if first else ASK_EVERY
            if summary != last_summary:
                say(last_summary := summary)
            if (estimate := reply.get("estimate")) and estimates.has_moved(last_estimate, estimate, time.time()):
                say(estimates.describe(last_estimate := estimate, time.time()))
            if time.monotonic() >= deadline:
                raise GateError(f"No slot came free within {duration(deadline - began + 0.001)}", transient=False)

    def renew(self) -> None:
        self.connection.post("gate/acquire/", self.request, 0)

    def release(self) -> None:
        self.connection.post(
            "gate/release/", {key: self.request[key] for key in ("source", "allocation") if key in self.request}
        )
