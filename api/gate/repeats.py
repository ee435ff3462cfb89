"""Recognises a waiter that only asks again, so that its request needs no parsing and waits for no write lock.

A line of 5,000 sends 500 such requests a second, which is more than a process can put through Django.
"""

import time
from collections.abc import Sequence
from hashlib import blake2b
from typing import Any, NamedTuple

from api.gate.answers import Answer
from dashboard.access import rights
from dashboard.common.viewer import Viewer
from dashboard.limits import gate
from dashboard.limits.models import Ticket

DECIDING_HEADERS = (b"authorization", b"host", b"content-type")


class Credential(NamedTuple):
    """Records why a request was accepted: an API token with the rights that it had, or a checked signature."""

    secret: str = ""
    rights: Viewer | None = None
    trusted_until: float = float("inf")


class Repeat(NamedTuple):
    credential: Credential
    ticket: Ticket
    last_answer: Answer


def fingerprint(scope: Any, body: bytes) -> bytes:
    """Hashes all that decides how a request is parsed, except the query, which only says how long to wait."""
    headers = [header for header in scope["headers"] if header[0] in DECIDING_HEADERS]
    return blake2b(repr((scope["method"], scope["path"], headers, body)).encode(), digest_size=24).digest()


def still_valid(repeats: Sequence[Repeat]) -> list[bool]:
    """Says for each repeated request whether its credential and its place in line are unchanged."""
    now, unchanged = time.time(), gate.unchanged([repeat.ticket for repeat in repeats])
    tokens = rights.of_tokens({repeat.credential.secret for repeat in repeats} - {""})
    return [
        same and now < credential.trusted_until and tokens.get(credential.secret) == credential.rights
        for same, (credential, _, _) in zip(unchanged, repeats, strict=True)
    ]
