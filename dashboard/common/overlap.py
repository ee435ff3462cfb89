"""Keeps a slow periodic task from piling up on a Celery worker's threads."""

import threading
from collections.abc import Callable
from functools import wraps


def skip_if_running(function: Callable[[], None]) -> Callable[[], None]:
    """Makes a call return at once while an earlier call is still running in this process.

    The lock protects this process's threads, and no data: the function must be safe to run in several workers at once.
    A lock in the database would cost two writes on every idle run, and would outlive a worker that crashed.
    """
    running = threading.Lock()

    @wraps(function)
    def guarded() -> None:
        if running.acquire(blocking=False):
            try:
                function()
            finally:
                running.release()

    return guarded
