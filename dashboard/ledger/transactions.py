"""Write transactions, and the order in which a process's writers get them."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from django.db import InternalError, OperationalError, connection, transaction

IDLE_TIMEOUT = 25
IDLE_TIMEOUT_CODE = "25P03"
LOCK_TIMEOUT = 20
HEAD_START = 3  # An urgent writer goes before those that have waited for fewer seconds than this.
AWAITED_HEAD_START = 1
BULK_REST = 0.2  # Bulk work pauses for this share of each batch's time.


class FairLock:
    """Python's own lock goes to whoever tries next, which is often the thread that has just released it."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.waiting: set[tuple[float, int]] = set()
        self.held = False

    @contextmanager
    def hold(self, head_start: float = 0, timeout: float | None = None) -> Iterator[None]:
        place = time.monotonic() - head_start, threading.get_ident()
        with self.changed:
            self.waiting.add(place)
            try:
                if not self.changed.wait_for(lambda: not self.held and place == min(self.waiting), timeout):
                    raise OperationalError("database is locked")
                self.held = True
            finally:
                self.waiting.remove(place)
                self.changed.notify_all()
        try:
            yield
        finally:
            with self.changed:
                self.held = False
                self.changed.notify_all()


# SQLite has one writer and no queue. Those who wait poll, and one that writes back to back would starve them.
sqlite_writer = FairLock()
bulk_writer = FairLock()
stopping = threading.Event()  # The server sets this, so that no long job holds up a restart while the gate is closed.


@contextmanager
def write_transaction(*, urgent: bool = False, timeout: float = LOCK_TIMEOUT) -> Iterator[None]:
    """Opens a write transaction. An urgent one is short, and the gate or a follower's lease depends on it.

    PostgreSQL ends it if this process freezes or vanishes. Its locks would otherwise last until TCP notices.
    """
    queues = connection.vendor == "sqlite" and not connection.in_atomic_block
    try:
        with sqlite_writer.hold(HEAD_START * urgent, timeout) if queues else nullcontext(), transaction.atomic():
            if connection.vendor == "postgresql":
                with connection.cursor() as cursor:
                    cursor.execute(f"SET LOCAL idle_in_transaction_session_timeout = '{IDLE_TIMEOUT}s'")
            yield
    except InternalError as error:
        if getattr(error.__cause__, "sqlstate", None) == IDLE_TIMEOUT_CODE:  # Callers treat it as a lost connection.
            raise OperationalError(*error.args) from error
        raise


@contextmanager
def bulk_batch(*, awaited: bool = False) -> Iterator[None]:
    """Wraps one short transaction of a long job, such as a large push or a sweep.

    All such jobs take turns, so the gate never competes with more than one. One that a client waits for gets more
    turns. The pause lets other processes write.
    """
    with bulk_writer.hold(AWAITED_HEAD_START * awaited):
        if stopping.is_set():
            raise OperationalError("whywait is stopping")
        began = time.monotonic()
        yield
        time.sleep((time.monotonic() - began) * BULK_REST)
