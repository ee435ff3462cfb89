"""Loads Django and checks the database, which every server command does first."""

import ctypes
import fcntl
import gc
import os
from contextlib import suppress
from pathlib import Path

import click
import django
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.management import call_command
from django.db import Error as DatabaseError
from django.db import connection
from django.db.migrations.executor import MigrationExecutor

M_ARENA_MAX = -8


def prepare(*, migrate: bool = False) -> None:
    """Loads Django and checks the schema. SQLite is always migrated, and PostgreSQL only if `migrate` is set."""
    os.environ["DJANGO_SETTINGS_MODULE"] = "dashboard.site.settings"
    share_heaps()
    try:
        django.setup()
        with (settings.DATA_DIR / "migrate.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            update_schema(migrate or connection.vendor == "sqlite")
    except (ImproperlyConfigured, OSError) as error:
        raise click.ClickException(str(error)) from None
    except DatabaseError as error:
        raise click.ClickException(f"Cannot use the database: {str(error).splitlines()[0]}") from None


def share_heaps() -> None:
    """Has all threads use two heaps. glibc would give each its own, which stays as large as that thread's peak."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(M_ARENA_MAX, 2)


def update_schema(may_migrate: bool) -> None:
    if connection.vendor == "postgresql":
        # The pool would retry, and hide the cause behind its own timeout.
        with connection.wrap_database_errors:
            connection.Database.connect(**connection.get_connection_params()).close()  # type: ignore[attr-defined]
    else:
        # The file holds sessions and logs, and SQLite would let everybody read it. Connecting reports any error.
        with suppress(OSError):
            Path(connection.settings_dict["NAME"]).touch(0o600, exist_ok=False)
    executor = MigrationExecutor(connection)
    if executor.migration_plan(executor.loader.graph.leaf_nodes()):
        if not may_migrate:
            raise click.ClickException("The database is not up to date. Run: whywait migrate")
        gc.freeze()  # Each step discards many model classes, and collecting them need not visit the loaded modules.
        call_command("migrate", verbosity=0, interactive=False)
        if not any(app == "alerts" for app, _ in executor.loader.applied_migrations):
            from dashboard.alerts import new_install  # Models can be imported only once Django is set up.

            new_install.group_default_rules()
    if connection.vendor == "postgresql":
        connection.close()
