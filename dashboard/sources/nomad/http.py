"""Builds HTTP clients that connect to Nomad's API as Nomad's own command line does."""

from collections.abc import Generator
from typing import Any

import httpx

from dashboard.sources.base import Refused, Settings
from dashboard.sources.connecting import socket_path, transport_options

LIMITS = httpx.Limits(max_connections=24)  # Nomad refuses the 101st connection from one address.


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


def client_options(
    settings: Settings, transport: type[httpx.HTTPTransport | httpx.AsyncHTTPTransport]
) -> dict[str, Any]:
    """Returns keyword arguments for either of httpx's clients. Request paths are relative to the address."""
    options = settings.options
    token = options.get("token", "")
    if not (token.isascii() and token.isprintable()):
        raise Refused("The ACL token holds a character that no token has.")
    route: dict[str, Any]
    if path := socket_path(settings.address):
        route = {"base_url": "http://127.0.0.1", "transport": transport(uds=path, limits=LIMITS)}
    else:
        route = {"base_url": settings.address, "limits": LIMITS, **transport_options(settings)}
    return {
        "headers": {"X-Nomad-Token": token} if token else {},
        "params": {"region": options["region"]} if options.get("region") else {},
        "auth": Credentials(settings),
        "timeout": httpx.Timeout(15, connect=5),
        **route,
    }


def connect(settings: Settings) -> httpx.AsyncClient:
    return httpx.AsyncClient(**client_options(settings, httpx.AsyncHTTPTransport))
