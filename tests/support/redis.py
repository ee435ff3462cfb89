"""A real Redis on a free loopback port, which a test can stop, empty and start again."""

import subprocess
from contextlib import suppress

import redis

from tests.support.programs import eventually, free_port, program


class Redis:
    """Use it in a `with`. It saves nothing, so it comes back empty after `stop` and `start`."""

    def __init__(self, folder, *options):
        self.options = options
        self.folder = folder
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", "", "--logfile", "redis.log"]
        self.process = subprocess.Popen([program("redis-server"), *options, *self.options], cwd=self.folder)
        eventually(self.answers)

    def answers(self):
        if self.process.poll() is not None:
            raise RuntimeError((self.folder / "redis.log").read_text())
        with suppress(redis.ConnectionError), redis.from_url(self.url) as client:
            return client.ping()

    def stop(self):
        self.process.kill()
        self.process.wait()

    def empty(self):
        with redis.from_url(self.url) as client:
            client.flushall()
