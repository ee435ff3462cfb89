"""Starts the product's processes by forking a Python that has imported its libraries, which is most of a start.

Each process still reads its own environment, loads Django, takes signals and exits as one started by `python` does.
"""

import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from functools import cache
from itertools import cycle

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


@cache
def server(turn, root):
    """Returns a server and the socket to it. The server ends when the socket closes, however the tests end."""
    ours, theirs = socket.socketpair()
    env = os.environ | {"PYTHONPATH": root}
    for name in ("DJANGO_SETTINGS_MODULE", "PYTHONDONTWRITEBYTECODE"):
        env.pop(name, None)
    with theirs:
        command = [sys.executable, "-m", __name__]
        return subprocess.Popen(command, cwd=root, env=env, stdin=theirs, stdout=subprocess.DEVNULL), ours


class ForkedProcess:
    """Runs `python -m MODULE ...` or `python -c CODE`, and has the methods with which `Popen` watches and ends one."""

    def __init__(self, command, env, stdout, stderr):
        self.args, self.returncode = command, None
        self.socket, theirs = socket.socketpair()
        with theirs:
            files = [theirs.fileno(), stdout.fileno(), stderr.fileno()]
            socket.send_fds(server(next(turns), env["PYTHONPATH"])[1], [b"."], files)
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
    """Returns only in a new process, with the files that were sent for it."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=os.dup(0)) as requests:
        while files := socket.recv_fds(requests, 1, 3)[1]:
            if os.fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return files
            for file in files:
                os.close(file)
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
    gc.freeze()
    gc.enable()
    reply, stdout, stderr = fork_for_each_request()
    for number, file in enumerate([os.open(os.devnull, os.O_RDONLY), stdout, stderr]):
        os.dup2(file, number)
        os.close(file)
    with socket.socket(fileno=reply) as caller, caller.makefile() as request:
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
