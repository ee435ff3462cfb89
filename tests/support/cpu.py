"""Keeps tests that only compute from wasting CPU time."""

import fcntl
import os
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def own_core():
    """Waits until fewer such tests run on this machine than it has cores.

    Processes that take turns on a core empty each other's caches, and need a third more CPU time.
    """
    with Path(tempfile.gettempdir(), f"whywait-test-cores-{os.getuid()}").open("a") as locks:
        while not any(try_lock(locks, core) for core in os.sched_getaffinity(0)):
            time.sleep(0.05)
        yield


def try_lock(file, byte):
    with suppress(BlockingIOError):
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        return True
    return False


def call_with_large_stack(function):
    """Calls the function from a frame so large that Python sets aside room for all the frames below it.

    Python keeps frames in chunks of 16 kB, and maps and unmaps one at each call that crosses a chunk's end.
    """
    return function()


call_with_large_stack.__code__ = call_with_large_stack.__code__.replace(co_stacksize=70_000)
