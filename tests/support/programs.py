"""Finding the real programs, and waiting for them."""

import fcntl
import os
import random
import shutil
import socket
import tempfile
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PORTS = range(10_000, 20_000)  # Below those that Nomad gives to tasks, and the system to outgoing connections.
KUBERNETES = "micromamba create -p .tools/kubernetes -c conda-forge kubernetes-server kubernetes-client etcd"
HOW_TO_GET = dict.fromkeys(("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"), KUBERNETES) | {
    "nomad": "micromamba create -p .tools/nomad -c conda-forge nomad",
    "node": "micromamba create -p .tools/node -c conda-forge nodejs=22",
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
    folders = [ROOT / ".tools/node/bin", ROOT / ".tools/kubernetes/bin", os.environ["PATH"], ROOT / ".tools/nomad/bin"]
    folders += Path("/usr/lib/postgresql").glob("*/bin")
    found = shutil.which(name, path=os.pathsep.join(map(str, folders)))
    return found or missing(f"{name} is not installed. Get it with: {HOW_TO_GET.get(name, f'apt-get install {name}')}")


@cache
def reservations():
    """A file in which a lock on byte N reserves port N against other processes, and the ports that this one has."""
    return os.open(Path(tempfile.gettempdir(), f"whywait-test-ports-{os.getuid()}"), os.O_CREAT | os.O_WRONLY), set()


def free_port(span=1):
    """The first of `span` free ports, which no other caller gets while this process lives.

    Being unbound is not enough: a server may bind seconds later, be stopped for a while, or be meant to be absent.
    """
    file, mine = reservations()
    for first in random.SystemRandom().sample(PORTS[: len(PORTS) - span + 1], len(PORTS) - span + 1):
        ports = range(first, first + span)
        if not mine.isdisjoint(ports):
            continue
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, span, first)
            mine.update(ports)
            for port in ports:
                socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        return first
    raise RuntimeError("No port is free.")


@contextmanager
def first_to_need(path):
    """Yields whether the file is yet to be made. Other processes that need it wait until the block ends."""
    with path.with_name(f"{path.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield not path.exists()


def eventually(check, seconds=45, every=0.1):
    """Returns the first true result of `check`. The deadline only ends a test that would hang: it measures nothing."""
    began = time.monotonic()
    while True:
        try:
            result = check()
            assert result, f"still {result!r} after {seconds} s"
        except AssertionError:
            waited = time.monotonic() - began
            if waited > seconds:
                raise
            # Each check costs a server CPU time, so a long wait checks less often.
            time.sleep(every + min(waited / 20, 2 * every, 0.2))
        else:
            return result
