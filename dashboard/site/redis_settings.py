"""Turns REDIS_URL into settings for the channel layer and for Celery, which would read the same URL differently."""

import ssl
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import SplitResult, parse_qsl, urlencode

from django.core.exceptions import ImproperlyConfigured

from dashboard.site import environment

CA_FILE = "WHYWAIT_REDIS_CA_FILE"


class RedisSettings(NamedTuple):
    layer_host: dict[str, Any]
    broker_url: str
    tls: dict[str, Any]


def from_environment() -> RedisSettings | None:
    if not (url := environment.url("REDIS_URL", "redis", "rediss", "unix")):
        return None
    given = dict(parse_qsl(url.query))
    query = {name: value for name, value in given.items() if not name.startswith("ssl_")}
    if url.scheme != "rediss" and environment.text(CA_FILE):
        raise ImproperlyConfigured(f"{CA_FILE} is set, so REDIS_URL must begin rediss://")
    tls = tls_options({name: given[name] for name in given.keys() - query}) if url.scheme == "rediss" else {}
    return RedisSettings({"address": joined(url.scheme, url, query), **tls}, broker_url(url, query), tls)


def joined(scheme: str, url: SplitResult, query: dict[str, str]) -> str:
    return f"{scheme}://{url.netloc}{url.path}{'?' if query else ''}{urlencode(query)}"


def broker_url(url: SplitResult, query: dict[str, str]) -> str:
    """Celery ignores `db`. It takes the database's number from the path, or for a socket from `virtual_host`."""
    query = query.copy()
    number = query.pop("db", "")
    if number and not (number.isascii() and number.isdigit()):
        raise ImproperlyConfigured(f"In REDIS_URL, db must be a number, not {number!r}.")
    if url.scheme == "unix":
        return joined("redis+socket", url, query | ({"virtual_host": number} if number else {}))
    return joined(url.scheme, url._replace(path=f"/{number}") if number else url, query)


def tls_options(given: dict[str, str]) -> dict[str, Any]:
    """Verifies the certificate and its name unless the URL's own `ssl_` options say otherwise. Celery would not."""
    # Celery's manual writes CERT_REQUIRED where redis-py takes only "required".
    demand = given.get("ssl_cert_reqs", "required").lower().removeprefix("cert_")
    if demand not in ("required", "optional", "none"):
        raise ImproperlyConfigured("In REDIS_URL, ssl_cert_reqs must be required, optional or none.")
    checks_name = demand != "none" and given.get("ssl_check_hostname", "").lower() not in ("0", "f", "false", "n", "no")
    options: dict[str, Any] = given | {"ssl_cert_reqs": demand, "ssl_check_hostname": checks_name}
    if "ssl_min_version" in given and given["ssl_min_version"].isdigit():
        options["ssl_min_version"] = int(given["ssl_min_version"])
    if named := environment.text(CA_FILE):
        options["ssl_ca_certs"] = path = str(Path(named).expanduser().absolute())
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
        except ssl.SSLError:
            raise ImproperlyConfigured(f"{CA_FILE}: {path} holds no certificate in PEM form.") from None
        except OSError as error:
            raise ImproperlyConfigured(f"{CA_FILE}: cannot read {path}: {error.strerror}.") from None
    return options
