"""Registers Concourse as a kind of source, with its options, its connection test and its environment variables."""

from collections.abc import Mapping
from urllib.parse import unquote

from dashboard.sources.base import Kind, Option, Settings
from dashboard.sources.concourse import access, urls, wire
from dashboard.sources.concourse.api import ConcourseApi, Session
from dashboard.sources.concourse.connector import follow
from dashboard.sources.concourse.dialect import CONCOURSE_DIALECT
from dashboard.sources.connecting import split_address
from dashboard.wording import counted

OPTIONS = (
    Option("username", "User name", "A local or LDAP user who is a viewer of every team that whywait should see."),
    Option("password", "Password", secret=True),
    Option("ca_cert", "CA certificate", "PEM. Needed only if the system does not trust Concourse's.", form="text"),
    Option("client_cert", "Client certificate", "PEM, for mutual TLS.", form="text"),
    Option("client_key", "Client key", "PEM, unencrypted.", form="text", secret=True),
    Option("skip_verify", "Do not verify Concourse's certificate", "Others could read the password.", form="switch"),
)


async def probe(settings: Settings) -> str:
    async with ConcourseApi(settings, Session()) as api:
        user = await access.read_user(api)
        info = await api.get("info", wire.Info)
        workers = await api.get("workers", list[wire.Worker])
        await api.get("builds", list[wire.Build], {"limit": 1})
    return f"{access.describe_access(info, user)} It has {counted(len(workers), 'worker')} in view."


def from_environment(environment: Mapping[str, str]) -> Settings | None:
    if not (address := environment.get("CONCOURSE_URL", "").strip()):
        return None
    address, parts = split_address(address, "CONCOURSE_URL must look like https://ci.example.com")
    options = {
        "username": environment.get("CONCOURSE_USERNAME", "").strip() or unquote(parts.username or ""),
        "password": environment.get("CONCOURSE_PASSWORD", "").strip("\r\n") or unquote(parts.password or ""),
    }
    return Settings(address, {name: value for name, value in options.items() if value})


CONCOURSE = Kind(
    "concourse",
    "Concourse",
    OPTIONS,
    follow=follow,
    probe=probe,
    from_environment=from_environment,
    locate=urls.locate,
    link=urls.link,
    places_before_gate=False,
    team_pools=True,
    dialect=CONCOURSE_DIALECT,
)
