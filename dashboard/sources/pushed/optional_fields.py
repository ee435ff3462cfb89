"""Reads the optional fields of an event that are ignored, and not refused, when they cannot be read."""

import re
from contextlib import suppress
from urllib.parse import urlsplit

import msgspec
from msgspec import Raw

from dashboard.sources.pushed.events import WorkDetails

LARGEST_AMOUNT = 10**12
LARGEST_PRIORITY = 2**31 - 1
LONGEST_URL = 2000
UNREADABLE = (msgspec.DecodeError, ValueError, RecursionError)
NUMBER = msgspec.json.Decoder(float, strict=False)  # This also takes a number in quotes.
TEXT = msgspec.json.Decoder(str)


def work_details(cpu: Raw, memory: Raw, priority: Raw, url: Raw) -> WorkDetails | None:
    values = amount(cpu), amount(memory), whole_number(priority, -LARGEST_PRIORITY, LARGEST_PRIORITY), link(url)
    return WorkDetails(*values) if any(value is not None for value in values) else None


def amount(sent: Raw) -> int | None:
    return whole_number(sent, 0, LARGEST_AMOUNT)


def whole_number(sent: Raw, least: int, most: int) -> int | None:
    with suppress(*UNREADABLE):
        if len(sent) and least <= (value := NUMBER.decode(sent)) <= most:
            return round(value)
    return None


def link(sent: Raw) -> str | None:
    """Returns an http or https URL without any password. A page can link to that, unlike to `javascript:`."""
    with suppress(*UNREADABLE):
        url = TEXT.decode(sent).strip() if len(sent) else ""
        if len(url) <= LONGEST_URL and url.isprintable() and re.match(r"(?i)https?://[^\\/]+(/|$)", url):
            parts = urlsplit(url)
            return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl() if parts.hostname else None
    return None
