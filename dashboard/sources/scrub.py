"""Removes secrets from a scheduler's message and shortens it, so that it is safe to store."""

import re

from dashboard.wording import clipped

MAX_LENGTH = 2000
USER_AND_PASSWORD = re.compile(r"(?<=://)[^\s/\"']+@")
# Downloaders also accept URLs with no scheme, so anything that looks like a query string is removed.
QUERY = re.compile(r"\?(?<=\S\?)[^\s\"']+")


def scrubbed(message: str) -> str:
    """Returns the message without the credentials and query strings of any URLs in it."""
    return clipped(QUERY.sub("", USER_AND_PASSWORD.sub("", message[: MAX_LENGTH * 4])), MAX_LENGTH)
