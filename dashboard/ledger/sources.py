"""Makes sources, and gives out the lock under which each is written."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from django.db import InternalError, OperationalError, connection, transaction

from dashboard import live
from dashboard.ledger import vault
from dashboard.ledger.models import Source
from dashboard.sources.base import Refused
from dashboard.sources.kinds import KINDS

LONGEST_SILENCE = 25
TOO_LONG_SILENT = "25P03"


class NameTaken(Exception):
    pass


@contextmanager
def locked(source_id: int, silence: int = LONGEST_SILENCE) -> Iterator[Source]:
    """A transaction in which nobody else writes this source's ledger or grants. SQLite has one writer anyway."""
    try:
        with transaction.atomic():
            if connection.vendor == "postgresql":
                # A machine that freezes or vanishes would otherwise keep the lock until TCP notices, which takes hours.
                with connection.cursor() as cursor:
                    cursor.execute(f"SET LOCAL idle_in_transaction_session_timeout = '{silence}s'")
            yield Source.objects.select_for_update(no_key=True).get(pk=source_id)
    except InternalError as error:
        if getattr(error.__cause__, "sqlstate", None) == TOO_LONG_SILENT:  # To callers it is one more lost connection.
            raise OperationalError(*error.args) from error
        raise


def adopt_environment(environment: Mapping[str, str]) -> set[str]:
    """Stores the sources that variables describe, and returns their names."""
    names = set()
    for kind in KINDS.values():
        if (settings := kind.from_environment(environment)) is None:
            continue
        source, _ = Source.objects.get_or_create(name=kind.name, defaults={"kind": kind.name})
        if source.kind != kind.name or not source.followed:
            raise NameTaken(f"A source named {kind.name} exists and is not a followed {kind.label}. Rename it first.")
        names.add(source.name)
        with suppress(Refused):
            stored = source.settings
            if source.from_environment and (stored.address, stored.options) == (settings.address, settings.options):
                continue
        sealed = vault.seal(settings.options)
        Source.objects.filter(pk=source.pk).update(
            address=settings.address, sealed_options=sealed, from_environment=True
        )
    return names


def add_demo() -> Source:
    kind = next(kind for kind in KINDS.values() if kind.simulated)
    source, _ = Source.objects.get_or_create(name=kind.name, defaults={"kind": kind.name})
    if source.kind != kind.name:
        raise NameTaken(f"A source named {kind.name} exists and is not the demo. Rename it first.")
    live.wake("sources")
    return source


def remove(source_id: int) -> None:
    # Django gathers the whole history in Python before it deletes, and says nothing to the database meanwhile.
    with locked(source_id, silence=3600) as source:
        source.delete()
        live.wake("sources", "ledger")
