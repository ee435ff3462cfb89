"""Reads a time that someone has put in a URL, and writes one for a URL or a program."""

import re
from datetime import UTC, datetime

from django.utils.dateparse import parse_datetime

UNIX_SECONDS = re.compile(r"[0-9]{9,11}(\.[0-9]+)?|0")
# In a query string, the plus of an offset that was not escaped arrives as a space.
LOST_PLUS = re.compile(r"(:\d\d(?:\.\d+)?) (\d\d:?\d\d)$")
LAST_SECOND = 253402300799.0
FORMATS = "Use RFC 3339, as in 2030-01-31T09:00:00Z, or Unix seconds."


def read_moment(text: str) -> float | None:
    """Returns Unix seconds, or None if the text is no time. A time without a zone is in UTC."""
    text = text.strip().upper()
    if UNIX_SECONDS.fullmatch(text):
        return float(text)
    try:
        time = parse_datetime(LOST_PLUS.sub(r"\1+\2", text))
        # As a float, the very last instant of the year 9999 would round up into a year that does not exist.
        return min(time.replace(tzinfo=time.tzinfo or UTC).astimezone(UTC).timestamp(), LAST_SECOND) if time else None
    except (ValueError, OverflowError):
        return None


def rfc3339(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).isoformat().replace("+00:00", "Z")
