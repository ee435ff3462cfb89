"""Lets only one change of the settings run at a time, whether it comes from the admin, the API or `whywait apply`."""

from collections.abc import Iterator
from contextlib import contextmanager

from django.contrib.auth.models import Permission
from django.db.models import Model

from dashboard.ledger.transactions import write_transaction


@contextmanager
def configuration_lock() -> Iterator[None]:
    with write_transaction():
        Permission.objects.select_for_update().get(codename="read_logs")  # Any row that always exists would do.
        yield


@contextmanager
def editing(model: type[Model], pk: object) -> Iterator[None]:
    """Opens a transaction in which a setting can be read, changed and saved without undoing anyone else's change.

    The row is locked too, because background work changes some settings, as when a 410 turns a webhook off.
    """
    with configuration_lock():
        list(model._base_manager.select_for_update(no_key=True).filter(pk=pk).values("pk"))
        yield
