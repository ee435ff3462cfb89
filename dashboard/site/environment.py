"""Reads the environment's settings. A bad one stops start-up with one line that names it."""

import os
import secrets
import tempfile
from contextlib import suppress
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import SplitResult, urlsplit

import dj_database_url
import platformdirs
from django.core.exceptions import ImproperlyConfigured

SQLITE_OPTIONS = {
    "transaction_mode": "IMMEDIATE",
    "timeout": 20,
    # Each thread has a connection with a cache of its own, so the cache is kept small.
    "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA cache_size=-8000",
}


class SingleSignOn(NamedTuple):
    issuer: str = ""  # Without one, single sign-on is off.
    client_id: str = ""
    client_secret: str = ""
    groups_claim: str = "groups"
    operator_group: str = ""
    scopes: tuple[str, ...] = ()
    session_hours: float = 12


def text(name: str) -> str:
    return os.environ.get(name, "").strip()


def switch(name: str) -> bool:
    value = text(name).lower()
    if value not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise ImproperlyConfigured(f"{name} must be true or false, not {value!r}.")
    return value in ("1", "true", "yes", "on")


def names(name: str) -> list[str]:
    return [part.strip() for part in text(name).split(",") if part.strip()]


def networks(name: str) -> list[IPv4Network | IPv6Network]:
    try:
        return [ip_network(part, strict=False) for part in names(name)]
    except ValueError as error:
        raise ImproperlyConfigured(f"{name} takes networks such as 10.0.0.0/8, separated by commas: {error}.") from None


def url(name: str, *schemes: str) -> SplitResult | None:
    if not text(name):
        return None
    with suppress(ValueError):
        parts = urlsplit(text(name))
        if parts.scheme in schemes and (parts.hostname or parts.scheme == "unix") and parts.port != 0:
            return parts
    raise ImproperlyConfigured(f"{name} must be a URL that begins {' or '.join(f'{s}://' for s in schemes)}")


def public_url() -> SplitResult | None:
    parts = url("WHYWAIT_URL", "http", "https")
    if parts and parts.path.strip("/"):
        raise ImproperlyConfigured("WHYWAIT_URL must have no path: whywait is served at the root of its host.")
    return parts


def single_sign_on() -> SingleSignOn:
    given = {field: value for field in SingleSignOn._fields if (value := text(f"WHYWAIT_OIDC_{field.upper()}"))}
    required = ("issuer", "client_id", "client_secret")
    if given.keys().isdisjoint(required):
        return SingleSignOn()
    if missing := [f"WHYWAIT_OIDC_{field.upper()}" for field in required if field not in given]:
        raise ImproperlyConfigured(f"Single sign-on also needs {' and '.join(missing)}.")
    issuer = url("WHYWAIT_OIDC_ISSUER", "https", "http")
    if issuer and issuer.scheme == "http" and not is_loopback(issuer.hostname or ""):
        raise ImproperlyConfigured("WHYWAIT_OIDC_ISSUER must begin https://, unless the provider is on loopback.")
    values: dict[str, Any] = given | {"scopes": tuple(given.get("scopes", "").replace(",", " ").split())}
    with suppress(ValueError):
        values["session_hours"] = hours = float(values.get("session_hours", SingleSignOn().session_hours))
        if 0 < hours <= 720:
            return SingleSignOn(**values)
    raise ImproperlyConfigured("WHYWAIT_OIDC_SESSION_HOURS must be a number above 0 and at most 720.")


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost"


def data_dir() -> Path:
    path = Path(text("WHYWAIT_DATA_DIR") or platformdirs.user_data_dir("whywait")).expanduser().absolute()
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise ImproperlyConfigured(f"WHYWAIT_DATA_DIR: cannot use {path}: {error.strerror}.") from None
    return path


def secret_key(folder: Path) -> str:
    if given := text("WHYWAIT_SECRET_KEY"):
        return given
    path = folder / "secret-key"
    try:
        if not path.exists():
            # The file is linked into place, so that processes that start together all read the same whole key.
            with tempfile.NamedTemporaryFile("w", dir=folder) as draft, suppress(FileExistsError):
                print(secrets.token_urlsafe(50), file=draft, flush=True)
                os.link(draft.name, path)
        return path.read_text().strip()
    except OSError as error:
        raise ImproperlyConfigured(f"Cannot keep a key in {path} ({error.strerror}). Set WHYWAIT_SECRET_KEY.") from None


def database(folder: Path) -> dict[str, Any]:
    given = text("DATABASE_URL")
    if not given:
        return {"ENGINE": "django.db.backends.sqlite3", "NAME": folder / "whywait.sqlite3", "OPTIONS": SQLITE_OPTIONS}
    with suppress(ValueError):
        parsed: dict[str, Any] = dict(dj_database_url.parse(given, conn_health_checks=True))
        if parsed["ENGINE"].endswith(".sqlite3") and parsed["NAME"] != ":memory:":
            return parsed | {"OPTIONS": SQLITE_OPTIONS}
        if parsed["ENGINE"].endswith(".postgresql") and parsed["NAME"]:
            # The pool's pauses between attempts double until `reconnect_timeout`, so a long one would delay recovery.
            pool = {"min_size": 1, "max_size": 24, "timeout": 5, "reconnect_timeout": 4}
            options = {"connect_timeout": 5, "pool": pool}
            return parsed | {"OPTIONS": options | parsed.get("OPTIONS", {})}
    raise ImproperlyConfigured("DATABASE_URL must look like postgres://USER:PASSWORD@HOST/NAME or sqlite:////PATH.")
