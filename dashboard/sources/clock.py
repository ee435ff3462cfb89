"""Estimates how far a scheduler's clock is from whywait's."""

import time
from contextlib import suppress
from email.utils import parsedate_to_datetime

import httpx


def sent_at(reply: httpx.Response) -> float | None:
    """Returns the server's time when it replied, if it gave one. Its Date has only whole seconds."""
    with suppress(KeyError, ValueError):
        return parsedate_to_datetime(reply.headers["Date"]).timestamp() + 0.5
    return None


def clock_skew(reply: httpx.Response, elapsed: float) -> float | None:
    """Returns how far the server's clock is ahead, if the response was quick."""
    if elapsed >= 0.5 or (theirs := sent_at(reply)) is None:
        return None
    skew = theirs - time.time()
    return skew if abs(skew) > 1.5 else 0
