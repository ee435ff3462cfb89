"""A client of whywait's gate, for whom waiting must never fail the work."""

import time
from collections.abc import Callable, Mapping
from math import inf
from typing import Any

import click
import httpx

from dashboard.client import server
from dashboard.wording import clipped, duration, printable

TIMEOUT = 5
ASK_EVERY = 10  # Seconds for which each request stays open, and so how soon a new place in line is told.
RESTART = 15  # Seconds for which a waiter bears with a silent whywait, so that a restart does not empty the line.


class GateError(Exception):
    """whywait did not do what it was asked."""

    def __init__(self, message: str, *, passing: bool, slow: bool = False) -> None:
        super().__init__(message.rstrip("."))
        self.passing, self.slow = passing, slow


class ServerConnection:
    def __init__(self, url: str = "", token: str = "") -> None:
        self.url, self.token = url, token
        self.client: httpx.Client | None = None

    def post(
        self, route: str, body: object, wait: float | None = None, timeout: float = TIMEOUT
    ) -> tuple[int, dict[str, Any]]:
        try:
            self.client = self.client or server.connect(self.url, self.token)
            params = {} if wait is None else {"wait": f"{wait:.1f}"}
            reply = self.client.post(route, json=body, params=params, timeout=timeout + (wait or 0))
        except httpx.LocalProtocolError:  # Its message would show the token.
            raise GateError("whywait's token holds a character that it cannot have", passing=False) from None
        except httpx.ReadTimeout:
            raise GateError("whywait took the request and did not answer in time", passing=True, slow=True) from None
        except httpx.HTTPError as error:
            cause = printable(clipped(str(error) or type(error).__name__, 200))
            raise GateError(f"whywait cannot be reached: {cause}", passing=True) from None
        except (click.ClickException, OSError, ValueError) as error:
            raise GateError(f"whywait cannot be asked: {printable(str(error))}", passing=False) from None
        if not reply.is_success:
            passing = reply.is_server_error or reply.status_code in (409, 429)
            raise GateError(server.complaint(reply), passing=passing, slow=reply.status_code == 504)
        try:
            return reply.status_code, dict(reply.json())
        except (ValueError, TypeError):
            raise GateError("What answers at whywait's address is not whywait", passing=False) from None


class Slot:
    def __init__(self, link: ServerConnection, ask: Mapping[str, object]) -> None:
        self.link = link
        self.ask = {field: value for field, value in ask.items() if value not in (None, "")}

    def acquire(self, say: Callable[[str], None], max_wait: float | None = None) -> float:
        """Returns the seconds spent in line once the slot is granted. Raises Trouble if it never will be."""
        began = time.monotonic()
        deadline = inf if max_wait is None else began + max_wait
        said, silent_since, slow = "", inf, False
        while True:
            # The first request is answered at once, so that the reason is told before the wait and not after it.
            wait = max(min(ASK_EVERY, deadline - time.monotonic()), 0) if said and silent_since == inf else 0
            # A server that takes the request and is slow to answer is there, so the next try gives it longer.
            timeout = max(min(RESTART, deadline - time.monotonic()), TIMEOUT) if slow else TIMEOUT
            try:
                status, reply = self.link.post("gate/acquire/", self.ask, wait, timeout)
            except GateError as trouble:
                # A restart is followed by a crowd, so the first slow answer starts the clock again.
                silent_since = min(inf if trouble.slow and not slow else silent_since, time.monotonic())
                present = said or slow or trouble.slow
                if not (present and trouble.passing) or time.monotonic() >= min(silent_since + RESTART, deadline):
                    raise
                if trouble.slow and not (said or slow):
                    say(f"{trouble}. Asking again.")
                slow = slow or trouble.slow
                time.sleep(0.5)
                continue
            silent_since, slow = inf, False
            if status != 202:
                return time.monotonic() - began if said else 0
            summary = printable(str(reply.get("summary") or f"Number {reply.get('position')} in line."))
            if summary != said:
                say(said := summary)
            if time.monotonic() >= deadline:
                raise GateError(f"No slot came free within {duration(deadline - began + 0.001)}", passing=False)

    def renew(self) -> None:
        self.link.post("gate/acquire/", self.ask, 0)

    def release(self) -> None:
        self.link.post("gate/release/", {key: self.ask[key] for key in ("source", "allocation") if key in self.ask})
