"""Turns a source's settings into what an HTTP client needs to sign in, and renews that when it expires."""

import base64
import math
import ssl
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx

from dashboard.sources.base import Refused, Settings
from dashboard.sources.connecting import LOOPBACK, transport_options
from dashboard.sources.kubernetes import kubeconfig, plugins
from dashboard.sources.kubernetes.kubeconfig import ClusterEntry, KubeContext, UserEntry

# Only the server's environment sets these two options. No form has them, so no form makes whywait read a file.
FILE, IN_CLUSTER = "kubeconfig_file", "in_cluster"
SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
REREAD_EVERY = 60  # Tokens and certificates in files are replaced before they expire.
RENEW_BEFORE = 30
TIMEOUT = httpx.Timeout(15, connect=5)


@dataclass(frozen=True, eq=False, repr=False)
class ClientSetup:
    """Holds the keyword arguments for either of httpx's clients."""

    options: dict[str, Any]
    expires_at: float


def context_of(options: Mapping[str, str]) -> KubeContext:
    if server := options.get(IN_CLUSTER):
        cluster = ClusterEntry(server=server, certificate_authority="ca.crt")
        return KubeContext(cluster, UserEntry(token_file="token"), SERVICE_ACCOUNT)
    name = options.get("context", "")
    if file := options.get(FILE):
        return kubeconfig.choose(kubeconfig.read_text(Path(file), "The kubeconfig"), name, Path(file).parent)
    if not options.get("kubeconfig"):
        raise Refused("Give a kubeconfig.")
    return kubeconfig.choose(options["kubeconfig"], name, None)


def sign_in(options: Mapping[str, str]) -> ClientSetup:
    """Reads the files that the kubeconfig names, and runs its plugin. It may take seconds."""
    context = context_of(options)
    cluster, user, address = context.cluster, context.user, context.address
    if user.auth_provider is not None:
        raise Refused("The kubeconfig has an auth-provider, which whywait cannot use. Give it a token or exec plugin.")
    tls = {
        "ca_cert": context.pem(
            cluster.certificate_authority_data, cluster.certificate_authority, "certificate-authority"
        ),
        "client_cert": context.pem(user.client_certificate_data, user.client_certificate, "client-certificate"),
        "client_key": context.pem(user.client_key_data, user.client_key, "client-key"),
        "skip_verify": "true" if cluster.insecure_skip_tls_verify else "",
    }
    token, expires_at = user.token, time.time() + REREAD_EVERY
    if user.token_file:
        token = kubeconfig.read_text(context.path(user.token_file, "tokenFile"), "The token")
    # As in kubectl, a plugin is the last resort.
    if user.exec and not (token or user.username or tls["client_cert"]):
        given = plugins.run(user.exec, context, tls["ca_cert"])
        token, expiry = given.token, given.expiration_timestamp
        tls |= {"client_cert": given.client_certificate_data, "client_key": given.client_key_data}
        # A plugin may print the same token until it has expired, so it is not asked again at once.
        expires_at = max(expiry.timestamp() - RENEW_BEFORE, time.time() + 5) if expiry else math.inf
    client: dict[str, Any] = {"base_url": address, "headers": headers(user, token.strip(), address), "timeout": TIMEOUT}
    client |= transport_options(Settings(address, tls))
    if cluster.proxy_url:
        client["proxy"] = proxy(cluster.proxy_url)
    elif IN_CLUSTER in options:
        client["trust_env"] = False  # A cluster's NO_PROXY lists its addresses as ranges, which httpx cannot match.
    if cluster.tls_server_name:
        expect_name(client["verify"], cluster.tls_server_name)
    return ClientSetup(client, expires_at)


def expect_name(tls: ssl.SSLContext, name: str) -> None:
    """Makes every connection ask for this name. httpx has `sni_hostname`, but ignores it behind an HTTP proxy."""

    def with_name(wrap: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments, **options: wrap(*arguments, **options | {"server_hostname": name})

    for method in ("wrap_bio", "wrap_socket"):
        setattr(tls, method, with_name(getattr(tls, method)))


def headers(user: UserEntry, token: str, address: str) -> list[tuple[str, bytes]]:
    if not (token.isascii() and token.isprintable()):
        raise Refused("The kubeconfig's token holds a character that no token has.")
    if token == "REDACTED":
        raise Refused("The kubeconfig's token reads REDACTED. Add --flatten to `kubectl config view`.")
    found = [("User-Agent", "whywait")]
    parts = urlsplit(address)
    if parts.scheme == "https" or parts.hostname in LOOPBACK:  # Like kubectl, whywait sends no secret in the clear.
        basic = base64.b64encode(f"{user.username}:{user.password}".encode()).decode()
        found += [("Authorization", f"Bearer {token}" if token else f"Basic {basic}")] if token or user.username else []
    found += [("Impersonate-User", user.as_user)] if user.as_user else []
    found += [("Impersonate-Group", group) for group in user.as_groups]
    return [(name, value.encode()) for name, value in found]


def proxy(url: str) -> httpx.Proxy:
    try:
        return httpx.Proxy(url)
    except (ValueError, httpx.InvalidURL):
        raise Refused("The kubeconfig's proxy-url must begin with http://, https:// or socks5://.") from None


class KubeCredentials:
    """Keeps one source's `ClientSetup` until it expires or is refused. Any thread may use it."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.lock = threading.Lock()
        self.setup: ClientSetup | None = None

    def current(self) -> ClientSetup:
        with self.lock:
            setup = self.setup
            if setup is None or time.time() > setup.expires_at:
                setup = sign_in(self.settings.options)
                # A watch must not go on in another cluster. The source starts afresh once its address is updated.
                if setup.options["base_url"] != self.settings.address:
                    raise Refused(f"The kubeconfig now names another server than {self.settings.address}.")
                self.setup = setup
            return setup

    def discard(self, setup: ClientSetup) -> None:
        if self.setup is setup:
            self.setup = None


def credentials_of(settings: Settings) -> KubeCredentials:
    """Returns the same object for the same settings, so that a plugin does not run for every question."""
    return shared_credentials(settings.address, frozenset(settings.options.items()))


@lru_cache(maxsize=64)
def shared_credentials(address: str, options: frozenset[tuple[str, str]]) -> KubeCredentials:
    return KubeCredentials(Settings(address, dict(options)))
