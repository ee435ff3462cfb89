"""A real PostgreSQL on a free loopback port.

`python -m tests.support.postgres COMMAND...` runs a command with one in TEST_DATABASE_URL.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import psycopg

from tests.support.programs import eventually, free_port, program


class Postgres:
    def __init__(self, durable=False):
        self.bin = Path(program("postgres")).resolve().parent
        self.port = free_port()
        self.url = f"postgres://postgres@127.0.0.1:{self.port}/postgres"
        self.durable = durable
        self.user = "postgres" if os.geteuid() == 0 else None  # It refuses to run as root.

    def __enter__(self):
        self.folder = tempfile.mkdtemp(prefix="whywait-postgres-")
        if self.user:
            shutil.chown(self.folder, self.user)
        command = [self.bin / "initdb", "--auth=trust", "--username=postgres", "--encoding=UTF8", "--no-sync", "data"]
        subprocess.run(command, cwd=self.folder, user=self.user, check=True, capture_output=True)
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def start(self):
        options = [
            "-h",
            "127.0.0.1",
            "-p",
            str(self.port),
            "-k",
            self.folder,
            "-N",
            "300",
            *([] if self.durable else ["-F"]),
        ]
        command = [self.bin / "postgres", "-D", "data", *options]
        self.process = subprocess.Popen(command, cwd=self.folder, user=self.user, stderr=subprocess.DEVNULL)
        eventually(self.answers)

    def answers(self):
        with suppress(psycopg.OperationalError), psycopg.connect(self.url):
            return True

    def stop(self):
        """As a crash would: no checkpoint, and open transactions are lost."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()


if __name__ == "__main__":
    with Postgres() as server:
        # A query costs less CPU time over the Unix socket. The tests that start a PostgreSQL of their own use TCP.
        url = server.url.replace("127.0.0.1", quote(server.folder, safe=""))
        sys.exit(subprocess.run(sys.argv[1:], env=os.environ | {"TEST_DATABASE_URL": url}).returncode)
