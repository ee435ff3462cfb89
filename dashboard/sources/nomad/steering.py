"""Marks a node in its dynamic metadata, where the affinity from `whywait inject --avoid-busy` sees it."""

from dataclasses import replace

import httpx

from dashboard.client.job_parts import BUSY_KEY, BUSY_VALUE
from dashboard.sources.base import Refused, Settings, Unreachable
from dashboard.sources.nomad.http import client_options
from dashboard.wording import clipped, printable


def mark_busy(settings: Settings, token: str, node_key: str, busy: bool) -> None:
    """Sets or clears a node's busy mark. It uses `token` because the source's own token can only read."""
    options = client_options(replace(settings, options={**settings.options, "token": token}), httpx.HTTPTransport)
    body = {"NodeID": node_key, "Meta": {BUSY_KEY: BUSY_VALUE if busy else None}}
    try:
        with httpx.Client(**options) as nomad:
            reply = nomad.post("/v1/client/metadata", params={"node_id": node_key}, json=body)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise Unreachable(f"Nomad did not answer: {error or type(error).__name__}") from None
    if reply.status_code in (401, 403):
        raise Refused("Nomad refused the steering token. It needs node:write.")
    if not reply.is_success:
        raise Unreachable(f"Nomad answered {reply.status_code}: {printable(clipped(reply.text, 200))}")
