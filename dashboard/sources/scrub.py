"""Makes a scheduler's message fit to store."""

import re

from dashboard.wording import clipped

LONGEST = 2000
USER_AND_PASSWORD = re.compile(r"(?<=://)[^\s/\"']+@")
# Downloaders also take URLs with no scheme, so any query is taken for one.
QUERY = re.compile(r"\?(?<=\S\?)[^\s\"']+")


def scrubbed(message: str) -> str:
    """Without the credentials and queries of the URLs in it."""
    return clipped(QUERY.sub("", USER_AND_PASSWORD.sub("", message[: LONGEST * 4])), LONGEST)
