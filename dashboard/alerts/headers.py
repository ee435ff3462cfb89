"""Checks the extra headers of a webhook. No message repeats a value, because values are secrets."""

import re
from collections.abc import Collection, Mapping

import httpx
from django.core.exceptions import ValidationError

from dashboard.alerts.models.webhooks import Webhook, origin_of

MOST_HEADERS, LONGEST_NAME, LONGEST_VALUE = 20, 100, 8000
NAME = re.compile(rf"[A-Za-z0-9!#$%&'*+.^_`|~-]{{1,{LONGEST_NAME}}}")
VALUE = re.compile(rf"[ -~]{{1,{LONGEST_VALUE}}}")
# These decide where a request goes, how it is read, or how it is signed.
RESERVED = {
    *("host", "connection", "keep-alive", "upgrade", "expect", "te", "trailer", "transfer-encoding"),
    *("content-length", "content-type", "content-encoding", "accept-encoding"),
    *("webhook-id", "webhook-timestamp", "webhook-signature"),
}


def check(headers: Collection[tuple[str, str]]) -> None:
    if len(headers) > MOST_HEADERS:
        raise ValidationError(f"A webhook may have {MOST_HEADERS} headers.")
    seen = set()
    for name, value in headers:
        if not NAME.fullmatch(name):
            raise ValidationError(
                f"A header's name is 1 to {LONGEST_NAME} letters, digits or signs such as -, with no space or colon."
            )
        if name.lower() in RESERVED:
            raise ValidationError(f"{name} cannot be set, because whywait decides it.")
        if name.lower() in seen:
            raise ValidationError(f"{name} is given twice.")
        if not VALUE.fullmatch(value):
            raise ValidationError(f"The value of {name} must be one line of 1 to {LONGEST_VALUE:,} ASCII characters.")
        seen.add(name.lower())


def parse(text: str) -> dict[str, str]:
    """Reads and checks lines of the form `Name: value`."""
    headers = []
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        name, colon, value = line.partition(":")
        if colon:
            headers.append((name.strip(), value.strip()))
        elif line.strip():
            raise ValidationError(f"Line {number} has no colon. Write each header as Name: value.")
    check(headers)
    return dict(headers)


def check_change(webhook: Webhook, url: str, given: Mapping[str, str] | None) -> None:
    """Checks that a webhook may have this URL with the given headers or, if they are None, with its stored ones."""
    if not url:
        return
    # Otherwise whoever may edit the webhook could read its headers at a server of their own.
    if given is None and webhook.sealed_headers and origin_of(url) != webhook.origin:
        raise ValidationError("Give the headers again, or remove them, because the URL's scheme, host or port changes.")
    if httpx.URL(url).userinfo and "authorization" in map(str.lower, webhook.headers if given is None else given):
        raise ValidationError("Give either an Authorization header, or a user and password in the URL.")
