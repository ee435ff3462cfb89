"""Runs the shell command of `whywait run --ready` again and again, until it succeeds."""

import os
import signal
import subprocess
import threading
from contextlib import suppress

RETRY_EVERY = 0.5
CHECK_EVERY = 0.05


def wait_until_ready(command: str, ended: threading.Event) -> bool:
    """Returns True once the command has succeeded, or False once `ended` is set. A try that is under way is killed."""
    quiet = subprocess.DEVNULL
    while not ended.is_set():
        with subprocess.Popen(
            ["/bin/sh", "-c", command], stdin=quiet, stdout=quiet, stderr=quiet, process_group=0
        ) as one:
            while one.poll() is None:
                if ended.wait(CHECK_EVERY):
                    with suppress(ProcessLookupError):
                        os.killpg(one.pid, signal.SIGKILL)
                    return False
        if one.returncode == 0:
            return True
        ended.wait(RETRY_EVERY)
    return False
