"""Saves CPU time in the tests that start no server."""

import fcntl
import os
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil

BUSY = 80  # Below this percentage of CPU use, a test that has a core must be waiting for something.
LONGEST_WAIT = 60  # A run that is paused, as in a debugger, keeps its cores.


@contextmanager
def own_core():
    """Waits until fewer such tests run on this machine than it has cores, or until the machine has time to spare.

    Processes that take turns on a core empty each other's caches, and need a third more CPU time.
    """
    deadline = time.monotonic() + LONGEST_WAIT
    with Path(tempfile.gettempdir(), f"whywait-test-cores-{os.getuid()}").open("a") as locks:
        while not any(try_lock(locks, core) for core in os.sched_getaffinity(0)):
            if psutil.cpu_percent(interval=0.05) < BUSY or time.monotonic() > deadline:
                break
        yield


def try_lock(file, byte):
    with suppress(BlockingIOError):
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        return True
    return False


@contextmanager
def low_priority():
    """Lowers the priority of this process, so that it interrupts the servers of other tests less often."""
    usual = os.nice(0)
    set_niceness(usual + 10)
    try:
        yield
    finally:
        set_niceness(usual)


def set_niceness(value):
    for thread in psutil.Process().threads() if may_raise_priority() else ():
        with suppress(ProcessLookupError):
            os.setpriority(os.PRIO_PROCESS, thread.id, value)


@cache
def may_raise_priority():
    """Restoring the priority takes a right that most users lack. Without it, the priority is left alone."""
    with suppress(PermissionError):
        os.nice(-1)
        os.nice(1)
        return True
    return False


def call_with_large_stack(function):
    """Calls the function from a frame so large that Python sets aside room for all the frames below it.

    Python keeps frames in chunks of 16 kB, and maps and unmaps one at each call that crosses a chunk's end. That
    took a twentieth of these tests' time. This frame needs just over 512 kB, so it gets a chunk of 1 MB.
    """
    return function()


call_with_large_stack.__code__ = call_with_large_stack.__code__.replace(co_stacksize=70_000)
