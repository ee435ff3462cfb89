"""Upgrades the SQLite database of a release once in a run, because its migrations take seconds."""

import sqlite3
from contextlib import closing

from tests.releases.fixtures import read
from tests.support.databases import template_folder
from tests.support.programs import first_to_need


def upgrade_sqlite(installation, release):
    """The first caller runs `whywait migrate` on the release's file. The others wait for it, and get a copy."""
    upgraded = template_folder() / f"{release}.upgraded"
    with first_to_need(upgraded) as first:
        if not first:
            installation.sqlite_file.write_bytes(upgraded.read_bytes())
            return
        installation.sqlite_file.write_bytes(read(release, "sqlite.db"))
        installation.run("migrate")
        with closing(sqlite3.connect(installation.sqlite_file)) as connection:
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        upgraded.write_bytes(installation.sqlite_file.read_bytes())
