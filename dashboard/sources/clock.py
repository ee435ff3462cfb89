"""Estimates how far a scheduler's clock is from whywait's."""

import time
from contextlib import suppress
from email.utils import parsedate_to_datetime

import httpx


def clock_skew(reply: httpx.Response, elapsed: float) -> float | None:
    """Returns how far the server's clock is ahead, if the response was quick. Its Date has only whole seconds."""
    with suppress(KeyError, ValueError):
        skew = parsedate_to_datetime(reply.headers["Date"]).timestamp() + 0.5 - time.time()
        if elapsed < 0.5:
            return skew if abs(skew) > 1.5 else 0
    return None
