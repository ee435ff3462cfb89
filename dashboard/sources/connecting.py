"""Parses a scheduler's address and builds the TLS and proxy settings that all connectors use."""

import re
import ssl
import tempfile
from typing import Any
from urllib.parse import SplitResult, urlsplit

from dashboard.sources.base import Refused, Settings, SourceError

LOOPBACK = ("127.0.0.1", "::1", "localhost")
WANTS_HTTPS = "It speaks only HTTPS, so its address must have https:// and not http."
# OpenSSL 3.2 and later say "record layer failure" when the answer is not TLS.
NOT_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE", "record layer failure")


def split_address(text: str, error_message: str) -> tuple[str, SplitResult]:
    """Returns the address without its credentials, because it is shown to people, and all of its parsed parts."""
    try:
        parts = urlsplit(text)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError
    except ValueError:
        raise SourceError(error_message) from None
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}", parts


def socket_path(address: str) -> str:
    """Returns the path in an address such as `unix:///run/api.sock`, or "" for any other address."""
    return address.removeprefix("unix://") if address.startswith("unix:///") else ""


def describe_failure(error: Exception) -> str:
    """Returns the text of a network error, with the usual mistakes about TLS in plain words. It may be empty."""
    text = str(error)
    if any(sign in text for sign in NOT_TLS):
        return "it speaks plain HTTP, so its address must have http:// and not https"
    if found := re.search(r"(certificate verify failed: .*?)\.? \(_ssl", text):
        advice = "Use the name on its certificate" if "mismatch" in found[1] else "Give the certificate of its CA"
        return f"its certificate is not trusted ({found[1]}). {'Renew it' if 'expired' in found[1] else advice}"
    return text


def wants_https(reply_text: str) -> bool:
    """Recognises what Go's servers and nginx answer, with status 400, to plain HTTP on a port for HTTPS."""
    return "HTTP request to an HTTPS server" in reply_text or "plain HTTP request was sent to HTTPS" in reply_text


def transport_options(settings: Settings) -> dict[str, Any]:
    """Returns TLS and proxy settings for either of httpx's clients. As in Go, loopback never uses a proxy."""
    parts = urlsplit(settings.address)
    context = tls_context(settings) if parts.scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    return {"verify": context, "trust_env": parts.hostname not in LOOPBACK}


def tls_context(settings: Settings) -> ssl.SSLContext:
    options = settings.options
    try:
        context = ssl.create_default_context(cadata=options.get("ca_cert") or None)
        # Python 3.13 turns strict verification on, which rejects some certificates that Go accepts.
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
