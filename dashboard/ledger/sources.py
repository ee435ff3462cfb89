"""Creates sources, and provides the lock under which each source is written."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from dashboard.common import live
from dashboard.ledger import encryption
from dashboard.ledger.models import Source
from dashboard.ledger.transactions import write_transaction
from dashboard.sources.base import Refused
from dashboard.sources.kinds import KINDS


class NameTaken(Exception):
    pass


@contextmanager
def locked(source_id: int, *, urgent: bool = False) -> Iterator[Source]:
    """Opens a transaction in which nobody else writes this source's ledger or grants. SQLite has one writer anyway."""
    with write_transaction(urgent=urgent):
        yield Source.objects.select_for_update(no_key=True).get(pk=source_id, deleting=False)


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
        sealed = encryption.encrypt(settings.options)
        Source.objects.filter(pk=source.pk).update(
            address=settings.address, sealed_options=sealed, from_environment=True
        )
    return names


def add_demo() -> Source:
    kind = next(kind for kind in KINDS.values() if kind.simulated)
    source, _ = Source.objects.get_or_create(name=kind.name, defaults={"kind": kind.name})
    if source.kind != kind.name:
        raise NameTaken(f"A source named {kind.name} exists and is not the demo. Rename it first.")
    live.publish("sources")
    return source
