"""Runs one function's calls in a second process, so that an import reads on one core while it writes on another."""

import multiprocessing
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import TypeVar

from django.db import connection

T = TypeVar("T")


@contextmanager
def forked(function: Callable[[T], None]) -> Iterator[Callable[[T], None]]:
    """Yields a function that starts a call once the last has ended. A call's error is raised by the next, or on exit.

    A process pool is not used, because its workers live on if this process is killed.
    """
    disconnect()  # Two processes cannot share a connection.
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=serve, args=(function, theirs, ours))
    child.start()
    theirs.close()
    busy = False

    def finish() -> None:
        nonlocal busy
        if busy:
            busy = False
            try:
                error = ours.recv()
            except EOFError:
                error = ChildProcessError("The process that writes to the database ended unexpectedly.")
            if error:
                raise error

    def call(argument: T) -> None:
        nonlocal busy
        finish()
        ours.send(argument)
        busy = True

    try:
        yield call
        finish()
    finally:
        ours.close()
        child.join()


def serve(function: Callable[[T], None], pipe: Connection, parents_end: Connection) -> None:
    parents_end.close()
    # Ctrl-C stops the parent, and the child then ends after its present call.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(EOFError, OSError):
        while True:
            argument = pipe.recv()
            try:
                function(argument)
            except Exception as error:
                pipe.send(error)
            else:
                pipe.send(None)
    disconnect()


def disconnect() -> None:
    """Closing a connection to PostgreSQL only returns it to a pool, whose threads do not survive a fork."""
    connection.close()
    if connection.vendor == "postgresql":
        connection.close_pool()  # type: ignore[attr-defined]
