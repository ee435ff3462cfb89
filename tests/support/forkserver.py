"""Starts the product's processes by forking a Python that has imported its libraries, which is most of a start.

Each process still reads its own environment, loads Django, takes signals and exits as one started by `python` does.
It differs only in hashing passwords cheaply.
"""

import atexit
import gc
import importlib
import json
import os
import runpy
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from fcntl import LOCK_EX, flock
from functools import cache
from itertools import cycle
from pathlib import Path

# None of these may read Django's settings or the environment while it is imported.
PRELOADED = """
dashboard.site.commands
celery.app.base celery.app.trace celery.apps.worker celery.beat celery.bin.celery celery.worker.consumer
channels.layers channels_redis.pubsub charset_normalizer django.contrib.admin django.contrib.postgres.fields
django.core.asgi django.db.backends.postgresql.base django.db.backends.sqlite3.base django.test django_stubs_ext
jsonschema kombu.transport.memory kombu.transport.redis prometheus_client psycopg_pool requests uvicorn
uvicorn.protocols.http.auto uvicorn.protocols.websockets.auto uvloop yaml
"""
# Forks of one Python hash strings alike, which would hide a process that relies on another's hashes.
turns = cycle(range(2))
started = []  # Python warns if the `Popen` of a running process is dropped.


@cache
def shared_folder():
    """The first process of a run owns the folder of the servers' sockets, and its xdist workers inherit the name.

    The owner also holds a named pipe open. The servers end when that closes, however the tests end.
    """
    if "TEST_FORKSERVER_DIR" not in os.environ:
        os.environ["TEST_FORKSERVER_DIR"] = folder = tempfile.mkdtemp(prefix="whywait-forks-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        os.mkfifo(f"{folder}/running")
        os.open(f"{folder}/running", os.O_RDWR)
    return Path(os.environ["TEST_FORKSERVER_DIR"])


@cache
def server(turn, root):
    """Returns the path of a server's socket. The first caller of a run starts the server."""
    path = shared_folder() / str(turn)
    with path.with_suffix(".lock").open("w") as lock:
        flock(lock, LOCK_EX)
        if not path.exists():
            env = os.environ | {"PYTHONPATH": root}
            for name in ("DJANGO_SETTINGS_MODULE", "PYTHONDONTWRITEBYTECODE"):
                env.pop(name, None)
            with (
                path.with_name("running").open() as running,
                socket.create_server(str(path), family=socket.AF_UNIX) as listener,
            ):
                command = [sys.executable, "-m", __name__, str(listener.fileno())]
                files = {"stdin": running, "stdout": subprocess.DEVNULL, "pass_fds": [listener.fileno()]}
                started.append(subprocess.Popen(command, cwd=root, env=env, **files))
    return str(path)


class ForkedProcess:
    """Runs `python -m MODULE ...` or `python -c CODE`, and has the methods with which `Popen` watches and ends one."""

    def __init__(self, command, env, stdout, stderr):
        self.args, self.returncode = command, None
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect(server(next(turns), env["PYTHONPATH"]))
        socket.send_fds(self.socket, [b"."], [stdout.fileno(), stderr.fileno()])
        self.socket.sendall(json.dumps([command[1:], env, os.getcwd()]).encode() + b"\n")  # noqa: PTH109
        self.pid = self.read_number()

    def read_number(self):
        with self.socket.makefile("rb", buffering=0) as replies:
            return int(replies.readline())

    def wait(self, timeout=None):
        if self.returncode is None:
            ended = select.poll()
            ended.register(self.socket, select.POLLIN)
            if not ended.poll(timeout and timeout * 1000):
                raise subprocess.TimeoutExpired(self.args, timeout)
            self.returncode = self.read_number()
            self.socket.close()
        return self.returncode

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def fork_for_each_request():
    """Returns only in a new process, with its caller's socket."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=int(sys.argv[1])) as listener:
        while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
            caller, _ = listener.accept()
            if os.fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return caller
            caller.close()
    os._exit(0)


def fork_and_report(caller):
    """Returns only in a new process. Its parent stays, to tell the caller its id and then its exit code."""
    if pid := os.fork():
        with suppress(OSError, KeyboardInterrupt):
            caller.sendall(b"%d\n" % pid)
            caller.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)


def main():
    gc.disable()
    for name in PRELOADED.split():
        importlib.import_module(name)
    # Hashing a password with Django's number of iterations takes longer than starting the process.
    importlib.import_module("django.contrib.auth.hashers").PBKDF2PasswordHasher.iterations = 1000
    gc.freeze()
    gc.enable()
    caller = fork_for_each_request()
    stdout, stderr = socket.recv_fds(caller, 1, 2)[1]
    for number, file in enumerate([os.open(os.devnull, os.O_RDONLY), stdout, stderr]):
        os.dup2(file, number)
        os.close(file)
    with caller, caller.makefile() as request:
        (option, target, *arguments), env, folder = json.loads(request.readline())
        fork_and_report(caller)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = [option, *arguments]
    if option == "-m":
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        sys.modules["__main__"] = program = type(sys)("__main__")
        exec(target, vars(program))


if __name__ == "__main__":
    main()
