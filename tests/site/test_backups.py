import subprocess
from contextlib import closing, nullcontext

import pytest

from tests.faults.truth import assert_whole, push
from tests.support.events import ended, lines
from tests.support.postgres import Postgres
from tests.support.product import Product

pytestmark = [pytest.mark.slow, pytest.mark.one_database]  # These tests choose their own databases.

ROUTES = ("waits", "nodes", "work", "allocations", "failures", "limits", "retention", "alert-rules", "webhooks")
KEY = "the same secret key, wherever the database goes"


def product_in(folder, postgres=None):
    folder.mkdir()
    product = Product(folder, postgres)
    product.env |= {"WHYWAIT_SECRET_KEY": KEY, "WHYWAIT_URL": "http://127.0.0.1:8000"}
    if not postgres:
        product.env["DATABASE_URL"] = ""
    return closing(product)


def fill(product):
    """Returns tokens for reading and pushing, and all that the API then shows."""
    reading, pushing = product.token("admin"), product.token("ingest", source="ci")
    api = product.client(reading)
    push(product.client(pushing), 0).raise_for_status()
    other = product.client(product.token("ingest", source="other"))
    other.post("events/", content=lines(ended(5, outcome="failed", log="kept for later"))).raise_for_status()
    api.post("limits/", json={"source": "other", "kind": "active", "per": "node", "max": 2}).raise_for_status()
    api.post("retention/", json={"keep_failed_for": 86400}).raise_for_status()
    api.post("webhooks/", json={"name": "unused", "url": "https://example.invalid/"}).raise_for_status()
    return reading, pushing, shown(api)


def shown(api):
    return {route: api.get(f"{route}/?limit=1000").raise_for_status().json()["results"] for route in ROUTES}


def assert_goes_on(product, reading, pushing, before):
    product.start(role="web")
    api = product.client(reading)
    assert shown(api) == before
    assert "kept for later" in api.get(f"failures/{before['failures'][0]['id']}/").text
    push(product.client(pushing), 1).raise_for_status()
    assert assert_whole(product, [0, 1]) == 40


@pytest.mark.parametrize("target", ["sqlite", "postgresql"])
def test_a_backup_of_a_running_whywait_restores_to_either_database(tmp_path, target):
    backup = tmp_path / "backup.sqlite3"
    with product_in(tmp_path / "old") as old:
        old.start(role="web")
        state = fill(old)
        old.run("backup", backup)
        assert "File exists" in old.run("backup", backup, check=False).stderr
        assert "already has" in old.run("restore", backup, check=False).stderr
    with (
        Postgres() if target == "postgresql" else nullcontext() as server,
        product_in(tmp_path / "new", server and server.url) as new,
    ):
        assert "not a backup" in new.run("restore", __file__, check=False).stderr
        new.run("restore", backup)
        assert_goes_on(new, *state)


def test_pg_dump_and_pg_restore_as_the_docs_give_them(tmp_path):
    dump = tmp_path / "whywait.dump"
    with Postgres() as server:
        with product_in(tmp_path / "old", server.url) as old:
            old.start(role="web")
            state = fill(old)
            subprocess.run(
                [server.bin / "pg_dump", "--format=custom", "--file", dump, old.env["DATABASE_URL"]], check=True
            )
        with product_in(tmp_path / "new", server.url) as new:
            restore = [server.bin / "pg_restore", "--clean", "--if-exists", "--dbname", new.env["DATABASE_URL"], dump]
            subprocess.run(restore, check=True)
            assert_goes_on(new, *state)
