"""Defines the Nomad kind of source: its options, its environment variables and the URLs of its web interface."""

import re
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

from dashboard.facts import WorkKey
from dashboard.sources.base import Kind, Locator, Option, Settings, SourceError
from dashboard.sources.connecting import socket_path, split_address
from dashboard.sources.nomad.dialect import NOMAD_DIALECT
from dashboard.sources.nomad.follow import follow
from dashboard.sources.nomad.identity import identify
from dashboard.sources.nomad.job_requests import is_nomad_job, read_job
from dashboard.sources.nomad.probe import probe
from dashboard.sources.nomad.replay import Replay
from dashboard.sources.nomad.steering import mark_busy
from dashboard.sources.nomad.submissions import submissions

OPTIONS = (
    Option(
        "token", "ACL token", "Needs list-jobs, read-job and read-logs on every namespace, and node read.", secret=True
    ),
    Option("region", "Region", "Leave empty for the region of that address. Add a source for each region."),
    Option("namespace", "Namespace", "Leave empty for all. With only one, whywait cannot see all that fills a node."),
    Option("ca_cert", "CA certificate", "PEM. Leave empty to trust the system's authorities.", "text"),
    Option("client_cert", "Client certificate", "PEM, for mutual TLS.", "text"),
    Option("client_key", "Client key", "PEM, for mutual TLS.", "text", secret=True),
    Option("tls_server_name", "TLS server name", "The name on the certificate, such as server.global.nomad."),
    Option("skip_verify", "Do not verify the certificate", "Anyone on the path could then read the token.", "switch"),
    Option("http_auth", "Proxy sign-in", "user:password, if a proxy in front of Nomad asks for one.", secret=True),
)
VALUES = ("token", "region", "namespace", "tls_server_name", "http_auth")
FILES = {"ca_cert": "NOMAD_CACERT", "client_cert": "NOMAD_CLIENT_CERT", "client_key": "NOMAD_CLIENT_KEY"}
JOB_TABS = {"allocations", "clients", "definition", "deployments", "dispatch", "evaluations", "services", "variables"}


def from_environment(environment: Mapping[str, str]) -> Settings | None:
    if not (address := environment.get("NOMAD_ADDR", "").strip()):
        return None
    credentials = ""
    if not socket_path(address):
        address, parts = split_address(address, "NOMAD_ADDR must look like http://127.0.0.1:4646 or unix:///api.sock")
        credentials = unquote(parts.netloc.rpartition("@")[0])
    options = {name: environment.get(f"NOMAD_{name.upper()}", "").strip() for name in VALUES}
    options |= {name: read(environment, variable) for name, variable in FILES.items()}
    options["ca_cert"] = options["ca_cert"] or read(environment, "NOMAD_CAPATH")
    if environment.get("NOMAD_SKIP_VERIFY", "").strip().lower() in ("1", "t", "true"):
        options["skip_verify"] = "true"
    options["http_auth"] = options["http_auth"] or credentials
    return Settings(address, {k: v for k, v in options.items() if v})


def read(environment: Mapping[str, str], variable: str) -> str:
    if not environment.get(variable):
        return ""
    path = Path(environment[variable])
    try:
        files = sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]
        return "\n".join(file.read_text("ascii", "ignore") for file in files)
    except OSError as error:
        raise SourceError(f"{variable}: cannot read {path}: {error.strerror}.") from None


def locate(url: str) -> Locator | None:
    parts = urlsplit(url)
    if found := re.search(r"/(?:ui/allocations|v1/allocation)/([^/]+)", parts.path):
        return Locator(allocation=found[1])
    if found := re.search(r"(?:/v1/evaluation/|[?&]currentEval=)([^/&?]+)", f"{parts.path}?{parts.query}"):
        return Locator(alias=found[1])
    if found := re.search(r"/(?:ui/jobs|v1/job)/([^/]+)(?:/([^/]+))?", parts.path):
        job, at, namespace = unquote(found[1]).rpartition("@")
        if not at:
            job, namespace = namespace, parse_qs(parts.query).get("namespace", [""])[0]
        group = "" if found[2] in (None, "versions", *JOB_TABS) else unquote(found[2])
        return Locator("" if namespace == "*" else namespace, job, group)
    return None


def link(address: str, work: WorkKey, reference: str) -> str:
    if socket_path(address):
        return ""
    return f"{address}/ui/jobs/{quote(work.job, safe='')}@{quote(work.namespace, safe='')}"


NOMAD = Kind(
    "nomad",
    "Nomad",
    OPTIONS,
    follow,
    probe,
    from_environment,
    locate,
    link,
    Replay,
    identify=identify,
    mark_busy=mark_busy,
    link_options=("region",),
    read_job=read_job,
    recognises_job=is_nomad_job,
    dialect=NOMAD_DIALECT,
    submissions=submissions,
)
