"""Backs up a SQLite database while it is in use, and loads such a file into either kind of database."""

import os
import sqlite3
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from urllib.parse import quote

import click
from django.apps import apps
from django.conf import settings
from django.contrib.auth.models import User
from django.core.management.color import no_style
from django.db import DatabaseError, connection, connections, transaction
from django.db.migrations.recorder import MigrationRecorder

from dashboard.ledger import bulk
from dashboard.ledger.models import Source

BACKUP = "backup"


def back_up(path: Path) -> None:
    if connection.vendor != "sqlite":
        raise click.ClickException("The database is PostgreSQL: back it up with pg_dump.")
    path.touch(0o600, exist_ok=False)
    try:
        with connection.cursor() as cursor:
            cursor.execute("VACUUM INTO %s", [str(path.absolute())])
    except DatabaseError as error:
        path.unlink(missing_ok=True)  # Half a file would pass for a backup.
        raise click.ClickException(f"{path} could not be written: {error}.") from None


def restore(path: Path) -> None:
    if Source.objects.exists() or User.objects.exists():
        raise click.ClickException("The database already has sources or people. Restore into an empty one.")
    with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as saved:
        try:
            applied = set(saved.execute("SELECT app, name FROM django_migrations"))
            saved.execute(f"SELECT 1 FROM {Source._meta.db_table} LIMIT 0")
            whole = saved.execute("PRAGMA quick_check(1)").fetchall() == [("ok",)]
        except sqlite3.Error:
            whole = False
        if not whole:
            raise click.ClickException(f"{path} is not a backup of whywait, or is damaged.")
        known = set(MigrationRecorder(connection).applied_migrations())
        if applied - known:
            raise click.ClickException(f"{path} was made by a newer whywait.")
        if connection.vendor == "sqlite":
            saved.backup(connection.connection)  # The next command brings an older one up to date.
            return
        if applied == known:
            copy_tables(path)
        else:
            with migrated_copy(saved) as copy:
                copy_tables(copy)


@contextmanager
def migrated_copy(saved: sqlite3.Connection) -> Iterator[Path]:
    """Yields a copy of an older backup that has the present tables. The backup itself is not changed."""
    with tempfile.TemporaryDirectory(prefix="restore-", dir=settings.DATA_DIR) as folder:
        path = Path(folder, "copy.sqlite3")
        try:
            with closing(sqlite3.connect(path)) as copy:
                saved.backup(copy)
        except sqlite3.Error as error:
            raise click.ClickException(f"The backup could not be copied into {settings.DATA_DIR}: {error}.") from None
        # Data migrations write to the default database, so they need a process in which the copy is the default.
        env = os.environ | {"DATABASE_URL": f"sqlite:///{quote(str(path))}", "PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, "-P", "-m", "dashboard.site", "migrate"]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        if done.returncode:
            raise click.ClickException(f"The backup could not be brought up to date.\n{done.stderr.strip()}")
        yield path


@transaction.atomic
def copy_tables(path: Path) -> None:
    sqlite = {"ENGINE": "django.db.backends.sqlite3", "NAME": path, "OPTIONS": {}}
    connections.settings[BACKUP] = connections.settings["default"] | sqlite
    models = apps.get_models(include_auto_created=True)
    # Migrating has made rows of its own, such as permissions, whose ids may differ from the backup's.
    connection.ops.execute_sql_flush(connection.ops.sql_flush(no_style(), [model._meta.db_table for model in models]))
    for model in models:
        fields = model._meta.concrete_fields
        names, marks = ", ".join(f'"{field.column}"' for field in fields), ", ".join(["%s"] * len(fields))
        rows = model._base_manager.using(BACKUP).values_list(*(field.attname for field in fields)).iterator()
        while batch := list(islice(rows, 2000)):
            prepared = [[f.get_db_prep_save(v, connection) for f, v in zip(fields, row, strict=True)] for row in batch]
            bulk.execute(f"INSERT INTO {model._meta.db_table} ({names}) VALUES ({marks})", prepared)
    with connection.cursor() as cursor:
        for statement in connection.ops.sequence_reset_sql(no_style(), models):
            cursor.execute(statement)
    connections[BACKUP].close()
