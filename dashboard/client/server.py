"""Connects the client commands to whywait's API."""

import os

import click
import httpx

from dashboard.wording import clipped, printable

DEFAULT_URL = "http://127.0.0.1:8000"
CANNOT_SAY, NEEDS_PERSON, FAILED, TIMED_OUT = 1, 3, 4, 5  # `wait` and `check` exit with these.


def address() -> str:
    return (os.environ.get("WHYWAIT_URL", "").strip() or DEFAULT_URL).rstrip("/")


def connect(url: str = "", token: str = "", timeout: float = 10) -> httpx.Client:
    """Returns a client for routes under /api/v1/, by default from WHYWAIT_URL and WHYWAIT_TOKEN."""
    token = (token or os.environ.get("WHYWAIT_TOKEN", "")).strip()
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    try:
        return httpx.Client(base_url=f"{url.rstrip('/') or address()}/api/v1/", headers=headers, timeout=timeout)
    except (httpx.InvalidURL, UnicodeError):
        raise click.ClickException("whywait's address or token holds a character that it cannot have.") from None


def complaint(response: httpx.Response, most: int = 300) -> str:
    """Returns one printable line about a reply that is not a success."""
    try:
        detail = str(response.json()["detail"])
    except (ValueError, LookupError, TypeError):
        detail = response.text
    return printable(clipped(f"whywait answered {response.status_code}: {detail}", most))
