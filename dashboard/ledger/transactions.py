"""Opens write transactions, and decides the order in which a process's writers get them."""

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
BULK_PAUSE = 0.2  # Bulk work pauses for this share of each batch's time.
SLOW_GATE_PAUSE = 3  # While the gate is slow, it pauses for this many times as long instead.
BUSY_PAUSE = 4  # Background work also pauses for this many times the time that its batch was kept waiting.
LONGEST_PAUSE = 1.5
SLOW_GATE = 0.3  # An urgent transaction that takes longer than this many seconds shows that the machine is overloaded.


class GatePressure:
    """Tells other work in this process that the gate has just been slow, so that it can give way."""

    def __init__(self) -> None:
        self.high_until = 0.0

    @contextmanager
    def timing(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        if time.monotonic() > began + SLOW_GATE:
            self.high_until = time.monotonic() + 2

    @property
    def high(self) -> bool:
        return time.monotonic() < self.high_until


class FairLock:
    """Serves threads in order of arrival. Python's own lock often goes back to the thread that has just released it."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.waiting: set[tuple[float, int]] = set()
        self.held = False

    @contextmanager
    def hold(self, head_start: float = 0, timeout: float | None = None) -> Iterator[None]:
        queue_entry = time.monotonic() - head_start, threading.get_ident()
        with self.changed:
            self.waiting.add(queue_entry)
            try:
                if not self.changed.wait_for(lambda: not self.held and queue_entry == min(self.waiting), timeout):
                    raise OperationalError("database is locked")
                self.held = True
            finally:
                self.waiting.remove(queue_entry)
                self.changed.notify_all()
        try:
            yield
        finally:
            with self.changed:
                self.held = False
                self.changed.notify_all()


# SQLite has one writer and no queue. Waiting writers poll, so one that writes back to back would starve them.
sqlite_writer = FairLock()
bulk_writer = FairLock()
background_writer = FairLock()
gate_pressure = GatePressure()
stopping = threading.Event()  # The server sets this, so that no long job holds up a restart while the gate is closed.


@contextmanager
def write_transaction(*, urgent: bool = False, timeout: float = LOCK_TIMEOUT) -> Iterator[None]:
    """Opens a write transaction. An urgent one is short, and the gate or a follower's lease depends on it.

    PostgreSQL ends it if this process freezes or vanishes. Its locks would otherwise last until TCP notices.
    """
    queues = connection.vendor == "sqlite" and not connection.in_atomic_block
    try:
        with (
            gate_pressure.timing() if urgent else nullcontext(),
            sqlite_writer.hold(HEAD_START * urgent, timeout) if queues else nullcontext(),
            transaction.atomic(),
        ):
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

    All such jobs take turns, so the gate never competes with more than one, and a pause lets other processes write.
    Jobs that no client waits for share one turn, and slow down while the machine has other things to do.
    """
    with nullcontext() if awaited else background_writer.hold():
        with bulk_writer.hold(AWAITED_HEAD_START * awaited):
            if stopping.is_set():
                raise OperationalError("whywait is stopping")
            began, cpu_before = time.monotonic(), time.thread_time()
            yield
            spent = time.monotonic() - began
            held_up = spent - (time.thread_time() - cpu_before)
            stopping.wait(min(spent * (SLOW_GATE_PAUSE if gate_pressure.high else BULK_PAUSE), LONGEST_PAUSE))
        if not awaited:
            stopping.wait(min(held_up * BUSY_PAUSE, LONGEST_PAUSE))
