"""Databases for tests. Migrating takes seconds, so a run migrates one template, and each database is a copy of it."""

import atexit
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import uuid
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

import psycopg
from django.db import transaction

from tests.support.programs import ROOT, first_to_need, program


def execute(server, statement):
    with psycopg.connect(server, autocommit=True) as connection:
        connection.execute(statement)


def url_of(server, database):
    return urlsplit(server)._replace(path=f"/{database}").geturl()


def drop(server, database):
    with suppress(psycopg.OperationalError):
        execute(server, f"DROP DATABASE IF EXISTS {database} WITH (FORCE)")


@contextmanager
def rolled_back():
    """Undoes what is stored inside it, which is much quicker than deleting it."""
    with transaction.atomic():
        yield
        transaction.set_rollback(True)


@cache
def template_folder():
    """The first process of a run owns the folder. The xdist workers that it starts later inherit its name."""
    if "TEST_TEMPLATE_DIR" not in os.environ:
        folder = Path(tempfile.gettempdir(), f"whywait_template_{uuid.uuid4().hex}")
        folder.mkdir(mode=0o700)
        os.environ["TEST_TEMPLATE_DIR"] = str(folder)
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        if server := os.environ.get("TEST_DATABASE_URL"):
            atexit.register(drop, server, folder.name)
    return Path(os.environ["TEST_TEMPLATE_DIR"])


def migrate(url):
    env = os.environ | {"WHYWAIT_DATA_DIR": str(template_folder()), "DATABASE_URL": url}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [sys.executable, "-m", "dashboard.site", "migrate"]
    subprocess.run(command, cwd=ROOT, env=env, stdout=subprocess.DEVNULL, check=True)


def template(server=None):
    """Returns the template's name on the PostgreSQL server of this run or, without a server, its SQLite file."""
    folder = template_folder()
    file = folder / "whywait.sqlite3"
    migrated = folder / ("postgresql-migrated" if server else "sqlite-migrated")
    with first_to_need(migrated) as first:
        if first:
            if server:
                execute(server, f"CREATE DATABASE {folder.name} TEMPLATE template0")
                load_schema(url_of(server, folder.name))
            else:
                migrate("")
                with closing(sqlite3.connect(file)) as connection:
                    connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            migrated.touch()
    return folder.name if server else file


def run_tool(name, *arguments):
    subprocess.run([Path(program("postgres")).resolve().with_name(name), *arguments], check=True)


def load_schema(url):
    """The first caller of a run migrates its database. The others wait for it, and load a dump of what it made."""
    dump = template_folder() / "migrated.dump"
    with first_to_need(dump) as first:
        if first:
            migrate(url)
            run_tool("pg_dump", "--format=custom", "--file", dump, url)
            return
    run_tool("pg_restore", "--single-transaction", "--dbname", url, dump)
