"""Data that a release stored opens whole with the present code.

Each server runs with its clock set to when the fixture was made, so nothing in it has expired.
"""

import json
import re
import sqlite3
import uuid
from contextlib import closing, contextmanager
from datetime import UTC, datetime

import psycopg
import pytest
import standardwebhooks
from prometheus_client.parser import text_string_to_metric_families

from tests.releases.filling import CONCOURSE_PASSWORD, NOMAD_TOKEN, STEERING_TOKEN
from tests.releases.fixtures import RELEASES, read, read_json
from tests.releases.installation import PASSWORD, Installation
from tests.releases.upgrading import upgrade_sqlite
from tests.support.events import lines
from tests.support.postgres import Postgres
from tests.support.programs import eventually
from tests.support.receiver import Receiver

pytestmark = [pytest.mark.parametrize("release", RELEASES), pytest.mark.cpu_bound]
DATABASES = ("sqlite", "postgresql")
JOB_LINK = "https://nomad.example.invalid/ui/jobs/api@default"
# A release gave each of these answers wrongly. The corrected one is required in its place.
CORRECTED = {
    # The link opened the job of that name in another region.
    JOB_LINK: f"{JOB_LINK}?region=west",
}
# A release left these lists empty once a wait had ended, where they now say how things stood at its end.
FILLED_IN = ("holders", "nodes")
PRINT_CREDENTIALS = """
print([source.settings.options for source in rows["ledger_source"].all()])
print(rows["steering_steering"].get().token)
"""


@pytest.fixture(scope="module")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
def empty(request, tmp_path, database):
    """An installation whose database has no tables yet."""
    if database == "sqlite":
        return Installation(tmp_path)
    server, name = request.getfixturevalue("postgres"), f"release_{uuid.uuid4().hex}"
    with psycopg.connect(server.url, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return Installation(tmp_path, f"{server.url.rpartition('/')[0]}/{name}")


@contextmanager
def connected(installation):
    url = installation.database_url
    with closing(psycopg.connect(url) if url else sqlite3.connect(installation.sqlite_file)) as connection:
        yield connection
        connection.commit()


@pytest.fixture
def stored(empty, release, database):
    """An installation whose database is as the release left it."""
    if database == "sqlite":
        empty.sqlite_file.write_bytes(read(release, "sqlite.db"))
    else:
        with connected(empty) as connection:
            connection.execute(read(release, "postgresql.sql"))
    return empty


@pytest.mark.parametrize("database", DATABASES)
def test_every_table_of_the_fixture_has_rows(stored, database):
    listing = {
        "sqlite": "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE '%trigrams%'",
        "postgresql": "SELECT tablename FROM pg_tables WHERE schemaname = 'public'",
    }
    with connected(stored) as connection:
        tables = [name for (name,) in connection.execute(listing[database])]
        assert "ledger_work" in tables
        assert [name for name in tables if not connection.execute(f"SELECT 1 FROM {name}").fetchone()] == []


@pytest.mark.parametrize("database", DATABASES)
def test_the_database_of_a_release_opens_whole(stored, release, database):
    if database == "sqlite":
        upgrade_sqlite(stored, release)
    else:
        stored.run("migrate")
    recorded = read_json(release, database)
    with stored.serving("web", recorded["time"]):
        assert_data_is_kept(stored, recorded)
        with stored.signed_in("operator") as operator:
            assert [path for path in recorded["pages"] if operator.get(path).status_code != 200] == []
        assert_a_team_member_sees_only_their_own_work(stored, recorded)
        assert_the_line_moves_on(stored, recorded)
        assert_pushed_history_goes_on(stored, recorded)


@pytest.mark.slow
@pytest.mark.parametrize("database", DATABASES)
def test_a_backup_of_a_release_restores_whole(empty, release, tmp_path):
    backup = tmp_path / "backup"
    backup.write_bytes(read(release, "sqlite.db"))
    empty.run("restore", backup)
    assert backup.read_bytes() == read(release, "sqlite.db")
    recorded = read_json(release, "sqlite")
    with empty.serving("web", recorded["time"]):
        assert_data_is_kept(empty, recorded)
        assert_the_line_moves_on(empty, recorded)
        assert_pushed_history_goes_on(empty, recorded)


@pytest.mark.slow
@pytest.mark.parametrize("database", DATABASES)
def test_stored_secrets_decrypt_and_background_work_goes_on(stored, release, database):
    recorded = read_json(release, database)
    with Receiver() as receiver:
        # Neither the followers nor the pending messages may try the fixture's made-up addresses.
        with connected(stored) as connection:
            connection.execute("UPDATE ledger_source SET enabled = false WHERE address <> ''")
            connection.execute("UPDATE alerts_webhook SET enabled = false")
        with stored.serving("up", recorded["time"]):
            assert_alerts_go_on(stored, recorded, receiver)
            admin = stored.api(recorded["tokens"]["admin"])
            assert_kept(admin, recorded, "failures/?limit=1000", "allocations/?limit=1000")
            push(stored, recorded, {"type": "allocation.started", "name": "open", "allocation": "open-a", "node": "n1"})
            starts = recorded["api"]["delays/?source=ci"]["total"]["count"]
            eventually(lambda: admin.get("delays/?source=ci").json()["total"]["count"] == starts + 1)
    assert "Traceback" not in stored.log.read_text()
    decrypted = stored.shell(PRINT_CREDENTIALS)
    assert [secret for secret in (NOMAD_TOKEN, CONCOURSE_PASSWORD, STEERING_TOKEN) if secret not in decrypted] == []


def differences(old, new, path=""):
    """Yields what was lost or changed. Fields may be added."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old:
            if key in FILLED_IN and key in new and old[key] == [] and old.get("ended_at"):
                continue
            yield from differences(old[key], new[key], f"{path} {key}") if key in new else [f"{path} lost {key}"]
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for position, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, f"{path}[{position}]")
    elif isinstance(old, str) and old in CORRECTED:
        if new != CORRECTED[old]:
            yield f"{path} should be {CORRECTED[old]!r} and is {new!r}"
    elif new != (pytest.approx(old, rel=0, abs=1e-6) if isinstance(old, float) else old):
        yield f"{path} was {old!r} and is {new!r}"


def assert_same(old, new):
    found = list(differences(old, new))
    assert not found, "\n".join(found)


def assert_kept(api, recorded, *routes):
    shown = {route: api.get(route).raise_for_status().json() for route in routes}
    assert_same({route: recorded["api"][route] for route in routes}, shown)


def browser_of(installation, recorded, username):
    return installation.browser({"whywait_session": recorded["sessions"][username]})


def assert_data_is_kept(installation, recorded):
    assert_kept(installation.api(recorded["tokens"]["admin"]), recorded, *recorded["api"])
    operator = browser_of(installation, recorded, "operator")
    forms = {path: operator.form(path) for path in recorded["forms"]}
    assert_same(recorded["forms"], forms)
    families = text_string_to_metric_families(operator.get("/metrics").text)
    samples = [[sample.name, sample.labels, sample.value] for family in families for sample in family.samples]
    assert [sample for sample in recorded["metrics"] if sample not in samples] == []
    rules = installation.api(recorded["tokens"]["admin"]).get("alert-rules/").json()["results"]
    assert {(*rule["group_by"], rule["announce_every"]) for rule in rules} == {(None,)}
    assert_rights_are_kept(installation, recorded)


def assert_rights_are_kept(installation, recorded):
    [failure] = [row for row in recorded["api"]["failures/?limit=1000"]["results"] if row["source"] == "ci"]
    for username, sees_logs in (("viewer", False), ("logs", True), ("grouped", True)):
        page = browser_of(installation, recorded, username).get(f"/failures/{failure['id']}/", follow_redirects=False)
        assert ("2 tests failed" in page.raise_for_status().text) == sees_logs
    bound = installation.api(recorded["tokens"]["ci"])
    assert [source["name"] for source in bound.get("sources/").json()["results"]] == ["ci"]


def assert_the_line_moves_on(installation, recorded):
    ci = installation.api(recorded["tokens"]["ci"])

    def place_of(name):
        ask = {"job": "deploy", "name": name, "allocation": name, "node": "n2"}
        return ci.post("gate/acquire/?wait=0", json=ask).raise_for_status().json().get("position", "granted")

    assert {name: place_of(name) for name in ("new", "second", "first", "holder")} == {
        "holder": "granted",
        "first": 1,
        "second": 2,
        "new": 3,
    }
    assert ci.post("gate/release/", json={"allocation": "holder"}).json()["released"]
    assert {name: place_of(name) for name in ("new", "second", "first")} == {"first": "granted", "second": 1, "new": 2}


def push(installation, recorded, event):
    body = lines({"time": recorded["time"], "job": "build"} | event)
    installation.api(recorded["tokens"]["ci"]).post("events/", content=body).raise_for_status()


def assert_pushed_history_goes_on(installation, recorded):
    ci = installation.api(recorded["tokens"]["ci"])

    def queue():
        [wait] = ci.get("waits/?name=open&reason=capacity&open=true").json()["results"]
        return {"since": wait["since"], "count": wait["count"]}

    before = queue()
    assert before["count"] == 2
    placement = {"type": "allocation.placed", "name": "open", "node": "n1"}
    push(installation, recorded, placement | {"allocation": "open-b"})
    assert queue() == before | {"count": 1}
    # A late event makes whywait derive the work again from the events that the release stored.
    late = datetime.fromisoformat(before["since"]).timestamp() + 150
    push(installation, recorded, placement | {"type": "allocation.started", "allocation": "open-a", "time": late})
    assert queue() == before | {"count": 1}
    phases = {row["key"]: row["phase"] for row in ci.get("allocations/?name=open").json()["results"]}
    assert phases == {"open-a": "running", "open-b": "starting"}

    assert ci.get("waits/?reason=node_unreachable&open=true").json()["results"]
    push(installation, recorded, {"type": "node.seen", "node": "n3"})
    assert ci.get("waits/?reason=node_unreachable&open=true").json()["results"] == []
    assert [node["pool"] for node in ci.get("nodes/?name=n3").json()["results"]] == ["mac"]

    push(installation, recorded, {"type": "work.waiting", "job": "checkout/after-upgrade", "name": "1"})
    found = [work["job"] for work in ci.get("work/?q=ckout").json()["results"]]
    assert found == ["checkout/after-upgrade", "checkout/größe-漢字"]


def assert_alerts_go_on(installation, recorded, receiver):
    """A new alert is signed with both stored secrets, and its message has the fields that the release sent."""
    admin = installation.api(recorded["tokens"]["admin"])
    [pager] = [row["id"] for row in recorded["api"]["webhooks/?limit=1000"]["results"] if row["name"] == "pager"]
    admin.patch(f"webhooks/{pager}/", json={"url": f"{receiver.url}/pager", "enabled": True}).raise_for_status()
    push(installation, recorded, {"type": "work.waiting", "name": "new", "reason": "quota", "pool": "new"})
    [message] = eventually(lambda: [one for one in receiver.heard if one.json["data"]["reason"] == "quota"])
    sent_at = datetime.fromtimestamp(int(message.headers["webhook-timestamp"]), UTC)
    assert set(message.headers["webhook-signature"].split()) == {
        standardwebhooks.Webhook(secret).sign(message.id, sent_at, message.body.decode())
        for secret in recorded["webhook_secrets"]
    }
    released = [row["body"] for row in recorded["api"]["deliveries/?limit=1000"]["results"] if row["webhook"] == pager]
    assert keys_in(released[-1]) <= keys_in(message.body.decode())


def keys_in(body):
    return set(re.findall(r'"(\w+)":', json.dumps(json.loads(body))))


def assert_a_team_member_sees_only_their_own_work(installation, recorded):
    with installation.signed_in("operator") as operator:
        operator.submit(
            "/admin/auth/user/add/", username="ann", role="Team member", password1=PASSWORD, password2=PASSWORD
        )
    admin = installation.api(recorded["tokens"]["admin"])
    team = admin.post("teams/", json={"name": "Shop", "members": ["ann"]}).raise_for_status().json()
    works = admin.get("work/?limit=1000").json()["results"]
    with installation.signed_in("ann") as ann:

        def all_that_is_shown(namespace):
            admin.patch(f"teams/{team['id']}/", json={"grants": [{"namespace": namespace, "logs": True}]})
            own = [work for work in works if work["namespace"] == namespace]
            assert ann.get("/api/v1/work/?limit=1000").json()["results"] == own != []
            lists = ("waits", "allocations", "failures", "alerts", "gate/tickets", "boosts", "retention")
            replies = [ann.get(path) for path in (*recorded["pages"], *(f"/api/v1/{name}/" for name in lists))]
            assert {reply.status_code for reply in replies} <= {200, 403, 404}
            return " ".join(reply.text for reply in replies if reply.status_code == 200)

        shop, default = all_that_is_shown("shop"), all_that_is_shown("default")
    for text in ("2 tests failed", "both runners are busy", "stranded", "placed copies of other work"):
        assert (text, text in default, text in shop) == (text, True, False)
    assert ("größe" in shop, "größe" in default) == (True, False)
