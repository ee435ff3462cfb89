"""Reaching Nomad's API as its own command line does."""

import ssl
import tempfile
from collections.abc import Generator
from typing import Any
from urllib.parse import urlsplit

import httpx

from dashboard.sources.base import Refused, Settings

LOOPBACK = ("127.0.0.1", "::1", "localhost")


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


def tls_context(settings: Settings) -> ssl.SSLContext:
    options = settings.options
    try:
        context = ssl.create_default_context(cadata=options.get("ca_cert") or None)
        # Python 3.13 turns this on, and it rejects some certificates that Nomad itself accepts.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if options.get("client_cert") or options.get("client_key"):
            with tempfile.NamedTemporaryFile("w") as pair:
                print(options.get("client_cert", ""), options.get("client_key", ""), sep="\n", file=pair, flush=True)
                context.load_cert_chain(pair.name, password="")
    except (ssl.SSLError, ValueError, TypeError):
        raise Refused("A certificate or key cannot be read: give each as PEM, the key unencrypted.") from None
    if options.get("skip_verify"):
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def client_options(settings: Settings) -> dict[str, Any]:
    """Keyword arguments for either of httpx's clients. Paths are relative to the address."""
    options, parts = settings.options, urlsplit(settings.address)
    token = options.get("token", "")
    if not (token.isascii() and token.isprintable()):
        raise Refused("The ACL token holds a character that no token has.")
    return {
        "base_url": settings.address,
        "headers": {"X-Nomad-Token": token} if token else {},
        "params": {"region": options["region"]} if options.get("region") else {},
        "auth": Credentials(settings),
        "verify": tls_context(settings) if parts.scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
        "timeout": httpx.Timeout(15, connect=5),
        "trust_env": parts.hostname not in LOOPBACK,
    }


def connect(settings: Settings) -> httpx.AsyncClient:
    # Nomad refuses the 101st connection from one address.
    return httpx.AsyncClient(**client_options(settings), limits=httpx.Limits(max_connections=24))
