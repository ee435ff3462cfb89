"""Defines the server's commands. Each imports what it needs only once Django is loaded."""

import gzip
import io
import os
import sys
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import click
from django.core.exceptions import ValidationError

from dashboard.site.startup import prepare
from dashboard.sources.kinds import KINDS
from dashboard.sources.pushed.kind import PUSHED
from dashboard.wording import counted

host = click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
port = click.option("--port", default=8000, show_default=True, type=click.IntRange(0, 65535))
LONGEST_LINE = 256 * 1024 * 1024


def require_redis(role: str) -> None:
    if not os.environ.get("REDIS_URL"):
        raise click.ClickException(f"A separate {role} needs REDIS_URL. Without Redis, `whywait up` runs everything.")


def source_name(context: click.Context, parameter: click.Parameter, name: str | None) -> str | None:
    prepare()
    from dashboard.ledger.models.sources import valid_name

    try:
        if name is not None:
            valid_name(name)
    except ValidationError as error:
        raise click.BadParameter(error.messages[0]) from None
    return name


@click.command()
@host
@port
@click.option("--demo", is_flag=True, help="Add a simulated cluster.")
def up(host: str, port: int, demo: bool) -> None:
    """Run everything in one process."""
    prepare(migrate=True)
    from django.db import connection

    from dashboard.follow import leases
    from dashboard.ledger import sources
    from dashboard.site import celery, serving

    from_environment = serving.sources_from_environment()
    try:
        if demo:
            sources.add_demo()
    except sources.NameTaken as error:
        raise click.ClickException(str(error)) from None
    listener = serving.listen(host, port)
    if connection.vendor == "sqlite":
        leases.release()  # With SQLite, any lease was left by an earlier run of this process.
    with celery.embedded():
        serving.serve(listener, from_environment)


@click.command()
@host
@port
def web(host: str, port: int) -> None:
    """Serve the pages, the API and the gate."""
    prepare()
    from dashboard.site import celery, serving  # noqa: F401 (tasks are sent through this Celery app)

    serving.serve(serving.listen(host, port), None)


@click.command()
def follow() -> None:
    """Follow the sources that no other process follows."""
    prepare()
    from dashboard.site import serving

    serving.serve(None, serving.sources_from_environment())


@click.command()
def worker() -> None:
    """Compute delays, enforce retention and send alerts."""
    require_redis("worker")
    prepare()
    from dashboard.site.celery import run_worker

    run_worker()


@click.command()
def beat() -> None:
    """Tell the workers when to work. Run one."""
    require_redis("beat")
    prepare()
    from dashboard.site.celery import run_beat

    run_beat()


@click.command()
def migrate() -> None:
    """Create or update the database."""
    prepare(migrate=True)
    click.echo("The database is up to date.")


@click.group()
def token() -> None:
    """Make tokens for the API."""


@token.command()
@click.argument("name")
@click.option(
    "--scope", "scopes", multiple=True, required=True, type=click.Choice(["read", "logs", "ingest", "gate", "admin"])
)
@click.option("--source", callback=source_name, help="Bind it to this source, made for pushed events if there is none.")
@click.option("--team", help="Let it see only what this team is granted.")
def create(name: str, scopes: tuple[str, ...], source: str | None, team: str | None) -> None:
    """Print a new token. It cannot be shown again."""
    from django.core.exceptions import ValidationError

    from dashboard.access import rights
    from dashboard.access.models import Team, Token
    from dashboard.ledger.models import Source

    if not 0 < len(name) <= 100:
        raise click.UsageError("NAME takes 1 to 100 characters.")
    if "ingest" in scopes and source is None:
        raise click.UsageError("The ingest scope needs --source.")
    made = Token(name=name, scopes=sorted(set(scopes)))
    try:
        made.team = None if team is None else Team.objects.get(name=team)
        made.clean()
    except Team.DoesNotExist:
        raise click.ClickException(f"There is no team named {team}. Add it in the admin first.") from None
    except ValidationError as error:
        raise click.UsageError(error.messages[0]) from None
    made.source = bound = (
        Source.objects.get_or_create(name=source, defaults={"kind": PUSHED.name})[0] if source else None
    )
    if "ingest" in scopes and bound and not bound.pushed:
        raise click.ClickException(f"{bound} is a {bound.connector.label} source, and takes no pushed events.")
    click.echo(rights.mint(made))


@click.command("import")
@click.argument("kind", type=click.Choice([kind.name for kind in KINDS.values() if kind.importer]))
@click.argument("file", type=click.Path(allow_dash=True, readable=False))
@click.option("--source", required=True, callback=source_name, help="The name to give it.")
def import_(kind: str, file: str, source: str) -> None:
    """Load a saved event stream, plain or gzip. `-` is standard input."""
    from dashboard.follow.importing import import_stream
    from dashboard.ledger.sources import NameTaken
    from dashboard.sources.base import SourceError

    importer = KINDS[kind].importer
    assert importer
    reader = importer()
    try:
        with click.open_file(file, "rb") as raw:
            stream: io.BufferedReader[Any] = io.BufferedReader(raw, 1 << 20)
            if stream.peek(2)[:2] == b"\x1f\x8b":
                stream = io.BufferedReader(gzip.GzipFile(fileobj=stream), 1 << 20)
            import_stream(source, kind, reader, with_progress(stream), fork=True)
    except (SourceError, NameTaken, OSError, EOFError, zlib.error) as error:
        raise click.ClickException(f"{file}: {getattr(error, 'strerror', None) or error}") from None
    skipped = f" and skipped {counted(reader.skipped, 'malformed one')}" if reader.skipped else ""
    click.echo(f"Imported {counted(reader.events, 'event')} into {source}{skipped}.")


def with_progress(stream: IO[bytes]) -> Iterator[bytes]:
    terminal = sys.stderr.isatty()
    size, shown_at = 0, time.monotonic()
    while line := stream.readline(LONGEST_LINE):
        size += len(line)
        if time.monotonic() > shown_at + (0.2 if terminal else 2):
            shown_at = time.monotonic()
            click.echo(f"Read {size / 1e6:,.0f} MB" + ("\r" if terminal else "\n"), err=True, nl=False)
        yield line


@click.command()
@click.option("--dry-run", is_flag=True, help="Only say what would be deleted.")
def sweep(dry_run: bool) -> None:
    """Apply retention now."""
    prepare()
    from dashboard.site.expiry import sweep

    deleted = {name: count for name, count in sweep(dry_run=dry_run).items() if count}
    verb = "Would delete" if dry_run else "Deleted"
    for name, count in deleted.items():
        click.echo(f"{verb} {name}: {count:,}")
    if not deleted:
        click.echo("Nothing is past its retention.")


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
def backup(file: Path) -> None:
    """Copy the SQLite database to a new file, also while whywait runs."""
    prepare()
    from dashboard.site.backups import back_up

    try:
        back_up(file)
    except OSError as error:
        raise click.ClickException(f"{file}: {error.strerror}.") from None
    click.echo(f"Wrote {file}. Keep the secret key too: stored credentials cannot be read without it.")


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def restore(file: Path) -> None:
    """Load a backup into an empty database, SQLite or PostgreSQL."""
    prepare(migrate=True)
    from dashboard.site import backups

    backups.restore(file)
    click.echo(f"Restored {file}.")
