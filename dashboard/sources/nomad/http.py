"""Builds HTTP clients that connect to Nomad's API as Nomad's own command line does."""

from collections.abc import Generator
from typing import Any

import httpx

from dashboard.sources.base import Refused, Settings
from dashboard.sources.connecting import transport_options


class Credentials(httpx.Auth):
    def __init__(self, settings: Settings) -> None:
        self.options = settings.options

    def auth_flow(self, request: httpx.Request) -> Generator[httpx.Request, httpx.Response, None]:
        if name := self.options.get("tls_server_name"):
            request.extensions["sni_hostname"] = name
        if basic := self.options.get("http_auth"):
            user, _, password = basic.partition(":")
            yield from httpx.BasicAuth(user, password).auth_flow(request)
        else:
            yield request


def client_options(settings: Settings) -> dict[str, Any]:
    """Returns keyword arguments for either of httpx's clients. Request paths are relative to the address."""
    options = settings.options
    token = options.get("token", "")
    if not (token.isascii() and token.isprintable()):
        raise Refused("The ACL token holds a character that no token has.")
    return {
        "base_url": settings.address,
        "headers": {"X-Nomad-Token": token} if token else {},
        "params": {"region": options["region"]} if options.get("region") else {},
        "auth": Credentials(settings),
        "timeout": httpx.Timeout(15, connect=5),
        **transport_options(settings),
    }


def connect(settings: Settings) -> httpx.AsyncClient:
    # Nomad refuses the 101st connection from one address.
    return httpx.AsyncClient(**client_options(settings), limits=httpx.Limits(max_connections=24))
