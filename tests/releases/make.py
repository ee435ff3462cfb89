"""Writes a release's fixtures: `python -m tests.releases.make CHECKOUT VERSION`. It needs PostgreSQL installed."""

import gzip
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.releases.filling import fill
from tests.releases.fixtures import FOLDER
from tests.releases.installation import Installation
from tests.releases.surface import describe
from tests.support.postgres import Postgres

SEARCHES = ("work/?q=build", "work/?q=uil", "work/?q=shop/größe", "waits/?q=ckout", "failures/?q=café.py")
FILTERS = ("waits/?open=true", "delays/?source=ci", "delays/?source=ci&node=n1", "demand/?source=ci")
PAGES = ("/", "/nodes/", "/failures/", "/delays/", "/limits/", "/alerts/", "/admin/")


def forms_in(listing):
    """Returns the forms that an admin list links to. A list of one setting redirects to its form."""
    return list(dict.fromkeys(re.findall(r"/admin/\w+/\w+/\d+/change/", f"{listing.url} {listing.text}")))


def first_and_last(rows):
    return rows[:1] + rows[1:][-1:]


def record(installation, state):
    """Returns every answer of the API, the metrics, the admin's forms, some pages' paths and sessions."""
    with installation.serving("web", state["time"]), installation.signed_in("operator") as operator:
        api = installation.api(state["tokens"]["admin"])
        paths = operator.get("/api/schema/", headers={"Accept": "application/json"}).json()["paths"]
        routes = [path.removeprefix("/api/v1/") for path, methods in paths.items() if "get" in methods]
        # `demand/` refuses to answer for all sources while one of them is stale.
        lists = [f"{route}?limit=1000" for route in routes if "{" not in route and route != "demand/"]
        answers = {route: api.get(route).raise_for_status().json() for route in (*lists, *SEARCHES, *FILTERS)}
        assert all(answer.get("results", True) for answer in answers.values()), "A list is empty."
        for prefix, key in re.findall(r"(\S+){(\w+)}/", " ".join(routes)):
            rows = answers[f"{prefix}?limit=1000"]["results"]
            # Only these two say more of one row than their lists do.
            for row in rows if prefix in ("waits/", "failures/") else first_and_last(rows):
                answers[f"{prefix}{row[key]}/"] = api.get(f"{prefix}{row[key]}/").raise_for_status().json()
        admin_lists = sorted(set(re.findall(r'href="(/admin/\w+/\w+/)"', operator.get("/admin/").text)))
        forms = [path for listing in admin_lists for path in first_and_last(forms_in(operator.get(listing)))]
        details = [f"/{route}" for route in answers if re.fullmatch(r"(work|nodes|failures)/\d+/", route)]
        details += [f"/work/{wait['work']}/" for wait in answers["waits/?open=true"]["results"]]
        families = text_string_to_metric_families(operator.get("/metrics").text)
        sessions = {"operator": operator.cookies["whywait_session"]}
        for username in ("viewer", "logs", "grouped"):
            with installation.signed_in(username) as person:
                sessions[username] = person.cookies["whywait_session"]
        return {
            "sessions": sessions,
            "api": answers,
            "metrics": [[sample.name, sample.labels, sample.value] for family in families for sample in family.samples],
            "forms": {path: operator.form(path) for path in forms},
            "pages": sorted({*PAGES, *admin_lists, *details}),
        }


def make(checkout, folder, scratch):
    def write(name, content):
        data = content if isinstance(content, bytes) else json.dumps(content, indent=1, sort_keys=True).encode()
        for private in (checkout, scratch, Path.home()):
            assert f"{private}/".encode() not in data, f"{name} holds the path {private}."
        host = re.escape(socket.gethostname())
        assert not re.search(rf"""["'/\s]{host}["'/:\s]""".encode(), data), f"{name} holds this machine's name."
        (folder / f"{name}.gz").write_bytes(gzip.compress(data, mtime=0))

    on_sqlite = Installation(scratch, checkout=checkout)
    state = fill(on_sqlite)
    write("sqlite.json", state | record(on_sqlite, state))
    on_sqlite.run("backup", scratch / "backup")
    write("sqlite.db", (scratch / "backup").read_bytes())
    for name, content in zip(("schema.json", "surface.json"), describe(on_sqlite), strict=True):
        write(name, content)
    with Postgres() as server:
        on_postgres = Installation(scratch, server.url, checkout)
        state = fill(on_postgres)
        write("postgresql.json", state | record(on_postgres, state))
        dump = subprocess.check_output([server.bin / "pg_dump", "--no-owner", "--no-acl", "--inserts", server.url])
        # Only psql understands the lines that begin with a backslash.
        write("postgresql.sql", re.sub(rb"(?m)^\\(un)?restrict .*\n", b"", dump))


if __name__ == "__main__":
    checkout, version = sys.argv[1:]
    # `whywait up` would follow, and store the credentials of, any scheduler that the shell's variables name.
    for name in [name for name in os.environ if name.startswith(("WHYWAIT_", "NOMAD_", "CONCOURSE_", "REDIS_"))]:
        del os.environ[name]
    os.environ["no_proxy"] = "*"
    (FOLDER / version).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        make(Path(checkout).resolve(), FOLDER / version, Path(scratch))
