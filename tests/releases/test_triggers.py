import sqlite3
from contextlib import closing

import pytest
from django.db import connection

from tests.releases.fixtures import RELEASES, read

TRIGGERS = "SELECT tbl_name, name FROM sqlite_master WHERE type = 'trigger'"


@pytest.mark.skipif(connection.vendor != "sqlite", reason="Only SQLite rebuilds a table to alter it.")
@pytest.mark.parametrize("release", RELEASES)
def test_no_migration_drops_the_triggers_that_feed_the_search_index(db, release, tmp_path):
    (tmp_path / "released").write_bytes(read(release, "sqlite.db"))
    with closing(sqlite3.connect(tmp_path / "released")) as released:
        expected = set(released.execute(TRIGGERS))
    assert expected
    missing = expected - set(connection.cursor().execute(TRIGGERS))
    assert not missing, (
        "SQLite drops a table's triggers when a migration rebuilds it. That migration must add them again."
    )
