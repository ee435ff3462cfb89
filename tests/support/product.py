"""The product as a user runs it: real processes on a database of their own."""

import os
import re
import shutil
import ssl
import subprocess
import sys
import tempfile
import uuid
from contextlib import suppress

import httpx

from dashboard.site import cli
from tests.support import databases, tokens
from tests.support.forkserver import ForkedProcess
from tests.support.programs import ROOT, eventually, free_port

COMMAND = [sys.executable, "-m", "dashboard.site"]
PASSWORD = "a long test password"
# These clients speak plain HTTP. By default each would spend 30 ms on loading the certificate authorities.
NO_AUTHORITIES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def read_at_start(env):
    """Picks the variables that Python or the system reads as a process starts, which is too early for a fork."""
    return {name: value for name, value in env.items() if name.startswith(("PYTHON", "LANG", "LC_", "LD_", "TZ"))}


class Product:
    def __init__(self, folder, postgres=None, fresh=False):
        """`postgres` is a server's URL. By default it is TEST_DATABASE_URL and, without that, SQLite is used."""
        self.folder = folder
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.log = folder / "whywait.log"
        self.processes = []
        self.postgres = postgres or os.environ.get("TEST_DATABASE_URL") or None
        self.env = os.environ | {"WHYWAIT_DATA_DIR": str(folder / "data"), "PYTHONPATH": str(ROOT), "DATABASE_URL": ""}
        self.env |= {"WHYWAIT_URL": self.url, "DJANGO_SETTINGS_MODULE": "dashboard.site.settings"}
        for name in ("DJANGO_ALLOW_ASYNC_UNSAFE", "PYTHONDONTWRITEBYTECODE"):
            self.env.pop(name, None)
        self.usual_start = read_at_start(self.env)
        self._api = self._cookie = None
        if self.postgres:
            self.database = f"product_{uuid.uuid4().hex}"
            template = "template0" if fresh or postgres else databases.template(self.postgres)
            self.sql(f"CREATE DATABASE {self.database} TEMPLATE {template}")
            self.env["DATABASE_URL"] = databases.url_of(self.postgres, self.database)
            if postgres:
                self.create_tables()
        elif not fresh:
            (folder / "data").mkdir()
            shutil.copy(databases.template(), folder / "data")

    def create_tables(self):
        """Migrates a database on a server of the test's own. After a run's first, a dump of that one is loaded."""
        if self.may_take_shortcuts:
            databases.load_schema(self.env["DATABASE_URL"])
        else:
            self.run("migrate")

    @property
    def may_take_shortcuts(self):
        """A benchmark, or a product that runs other code than this checkout's, starts a process for every command."""
        return "PYTEST_VERSION" in os.environ and self.env["PYTHONPATH"] == str(ROOT)

    def sql(self, statement):
        databases.execute(self.postgres, statement)

    def launch(self, command, env, stdout, stderr):
        """Forks the process where it can. A client command must show that it needs no server library."""
        is_client = command[: len(COMMAND)] == COMMAND and not set(command[len(COMMAND) :][:1]) & set(cli.SERVER)
        if self.may_take_shortcuts and not is_client and read_at_start(env) == self.usual_start:
            return ForkedProcess(command, env, stdout, stderr)
        return subprocess.Popen(command, env=env, stdout=stdout, stderr=stderr)

    def complete(self, command, env):
        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            process = self.launch(command, env, stdout, stderr)
            try:
                process.wait(200)
            finally:
                process.kill()
            stdout.seek(0)
            stderr.seek(0)
            return subprocess.CompletedProcess(command, process.returncode, stdout.read(), stderr.read())

    def run(self, *arguments, check=True, input=None, **env):
        """Runs a command to its end."""
        command = [*COMMAND, *map(str, arguments)]
        if input is None:
            done = self.complete(command, self.env | env)
        else:
            done = subprocess.run(command, env=self.env | env, input=input, capture_output=True, timeout=200)
        done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
        assert not check or done.returncode == 0, done.stderr
        return done

    def python(self, code):
        """Runs code against the product's database, and returns what it printed."""
        command = [sys.executable, "-c", f"from dashboard.site.startup import prepare; prepare()\n{code}"]
        done = self.complete(command, self.env)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode().strip()

    def spawn(self, *arguments, **env):
        """Starts a command, which is ended with the test. Its output goes to `log`."""
        with self.log.open("a") as log:
            process = self.launch([*COMMAND, *map(str, arguments)], self.env | env, log, log)
        self.processes.append(process)
        return process

    def start(self, *flags, role="up", port=None, **env):
        """Starts a server and waits until it answers."""
        port = port or self.port
        self.server = process = self.spawn(role, "--port", port, *flags, **env)

        def answers():
            if process.poll() is not None:
                raise RuntimeError(self.log.read_text())
            with suppress(httpx.HTTPError):
                return client.get(f"http://127.0.0.1:{port}/readyz").is_success

        with httpx.Client(verify=NO_AUTHORITIES) as client:
            eventually(answers, 90)
        return process

    def stop(self, process=None, *, kill=False):
        process = process or self.server
        process.kill() if kill else process.terminate()
        return process.wait(30)

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()
        if self.postgres:
            databases.drop(self.postgres, self.database)

    def token(self, *scopes, source=None):
        flags = [f"--scope={scope}" for scope in scopes] + ([f"--source={source}"] if source else [])
        if self.may_take_shortcuts:
            return tokens.create(self.env, "test", *flags)
        return self.run("token", "create", "test", *flags).stdout.strip()

    def client(self, token, url=None):
        headers = {"Authorization": f"Bearer {token}"}
        return httpx.Client(base_url=f"{url or self.url}/api/v1/", headers=headers, timeout=60, verify=NO_AUTHORITIES)

    @property
    def api(self):
        """A client with the admin scope."""
        self._api = self._api or self.client(self.token("admin"))
        return self._api

    def rows(self, route, **filters):
        """Every page of a list."""
        page = self.api.get(f"{route}/", params={"limit": 1000, **filters}).raise_for_status().json()
        rows = page["results"]
        while page["next"]:
            page = self.api.get(page["next"]).raise_for_status().json()
            rows += page["results"]
        return rows

    def state(self, source):
        return self.api.get(f"sources/{source}/").json().get("state")

    @property
    def setup_link(self):
        return re.findall(r"http://\S+/setup/\S+", self.log.read_text())[-1]

    @property
    def cookie(self):
        """The session of the first operator, made through the one-time link."""
        if self._cookie is None:
            with httpx.Client(timeout=60, verify=NO_AUTHORITIES) as browser:
                browser.get(self.setup_link)
                form = {"username": "operator", "password1": PASSWORD, "password2": PASSWORD}
                browser.post(self.setup_link, data=form | {"csrfmiddlewaretoken": browser.cookies["whywait_csrf"]})
                self._cookie = browser.cookies["whywait_session"]
        return self._cookie
