"""A transaction that cannot outlast the process that began it."""

from collections.abc import Iterator
from contextlib import contextmanager

from django.db import InternalError, OperationalError, connection, transaction

LONGEST_SILENCE = 25
TOO_LONG_SILENT = "25P03"


@contextmanager
def bounded(silence: int = LONGEST_SILENCE) -> Iterator[None]:
    """A machine that freezes or vanishes would otherwise keep its locks until TCP notices, which takes hours."""
    try:
        with transaction.atomic():
            if connection.vendor == "postgresql":
                with connection.cursor() as cursor:
                    cursor.execute(f"SET LOCAL idle_in_transaction_session_timeout = '{silence}s'")
            yield
    except InternalError as error:
        if getattr(error.__cause__, "sqlstate", None) == TOO_LONG_SILENT:  # To callers it is one more lost connection.
            raise OperationalError(*error.args) from error
        raise
