"""Finding the real programs, and waiting for them."""

import os
import random
import shutil
import socket
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
HOW_TO_GET = {
    "nomad": "micromamba create -p .tools/nomad -c conda-forge nomad",
    "chromium": "apt-get install chromium",
    "redis-server": "apt-get install redis-server",
    "postgres": "apt-get install postgresql",
    "promtool": "apt-get install prometheus",
}


def missing(what):
    if os.environ.get("CI") == "true":
        pytest.fail(what)
    pytest.skip(what)


def program(name):
    """Its path. Without it the test is skipped, or fails under CI=true."""
    folders = [os.environ["PATH"], ROOT / ".tools/nomad/bin", *Path("/usr/lib/postgresql").glob("*/bin")]
    found = shutil.which(name, path=os.pathsep.join(map(str, folders)))
    return found or missing(f"{name} is not installed. Get it with: {HOW_TO_GET.get(name, f'apt-get install {name}')}")


def free_port(span=1):
    """The first of `span` free ports, below the range that the system gives to outgoing connections."""
    while True:
        first = random.SystemRandom().randrange(10_000, 19_900)
        try:
            for port in range(first, first + span):
                socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        return first


def eventually(check, seconds=45, every=0.1):
    """Returns the first true result of `check`. The deadline only ends a test that would hang: it measures nothing."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            result = check()
            assert result, f"still {result!r} after {seconds} s"
        except AssertionError:
            if time.monotonic() > deadline:
                raise
            time.sleep(every)
        else:
            return result
