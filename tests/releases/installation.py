"""Runs whywait from any checkout, with its clock set to any time, and reads it as a user would."""

import os
import ssl
import subprocess
import sys
from contextlib import contextmanager, suppress
from html.parser import HTMLParser

import httpx

from tests.support.programs import ROOT, eventually, free_port

SECRET_KEY = "This key protects nothing but the made-up secrets in the fixtures."
PUBLIC_URL = "http://whywait.example.com"
PASSWORD = "a long test password"
TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Each client would otherwise load all authorities, for plain HTTP.
RUN_AT = """
import runpy, sys, time_machine
time_machine.travel(float(sys.argv.pop(1)), tick=sys.argv.pop(1) == "True").start()
runpy.run_module("dashboard.site", run_name="__main__")
"""


class Installation:
    def __init__(self, folder, database_url="", checkout=ROOT):
        self.checkout, self.database_url = checkout, database_url
        self.log, self.sqlite_file = folder / "whywait.log", folder / "whywait.sqlite3"
        self.env = os.environ | {
            "DATABASE_URL": database_url,
            "DJANGO_SETTINGS_MODULE": "dashboard.site.settings",
            "PYTHONPATH": str(checkout),
            "WHYWAIT_DATA_DIR": str(folder),
            "WHYWAIT_SECRET_KEY": SECRET_KEY,
            "WHYWAIT_URL": PUBLIC_URL,
            "WHYWAIT_WEBHOOK_ALLOW": "127.0.0.1/32",
        }
        if checkout == ROOT:
            self.env.pop("PYTHONDONTWRITEBYTECODE", None)

    def python(self, *arguments, input=None):
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, cwd=self.checkout, env=self.env, input=input, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def run(self, *arguments, input=None):
        return self.python("-m", "dashboard.site", *arguments, input=input)

    def shell(self, code):
        """Runs code in which `rows` maps the name of each table to its manager. Tables outlast the names of classes."""
        preamble = "import django; django.setup(); from django.apps import apps\n"
        preamble += "rows = {model._meta.db_table: model._base_manager for model in apps.get_models(True)}\n"
        return self.python("-c", preamble + code)

    @contextmanager
    def serving(self, role, at):
        """Serves with the clock set to `at`. The clock stands still for `web`, so that its answers can be compared."""
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        command = [sys.executable, "-c", RUN_AT, str(at), str(role != "web"), role, "--port", str(port)]
        with self.log.open("w") as log:
            server = subprocess.Popen(command, cwd=self.checkout, env=self.env, stdout=log, stderr=log)

        def answers():
            if server.poll() is not None:
                raise RuntimeError(self.log.read_text())
            with suppress(httpx.TransportError):
                return client.get("/readyz").is_success

        try:
            with httpx.Client(base_url=self.url, verify=TLS) as client:
                eventually(answers, 120)
            yield
        finally:
            server.kill()
            server.wait()
            print(self.log.read_text())

    def api(self, token):
        headers = {"Authorization": f"Bearer {token}"}
        return httpx.Client(base_url=f"{self.url}/api/v1/", headers=headers, timeout=60, verify=TLS)

    def browser(self, cookies=None):
        return FormClient(base_url=self.url, cookies=cookies, follow_redirects=True, timeout=60, verify=TLS)

    @contextmanager
    def signed_in(self, username):
        with self.browser() as client:
            client.submit("/login/", username=username, password=PASSWORD)
            yield client


class FormClient(httpx.Client):
    def form(self, path):
        """Returns what the page's forms would send if nothing were typed, without the CSRF token."""
        parser = FormParser()
        parser.feed(self.get(path).raise_for_status().text)
        return {name: values for name, values in parser.values.items() if name != "csrfmiddlewaretoken"}

    def submit(self, path, **typed):
        data = self.form(path) | typed | {"csrfmiddlewaretoken": self.cookies["whywait_csrf"]}
        reply = self.post(path, data=data).raise_for_status()
        assert reply.history, f"{path} did not accept the form: {reply.text}"
        return reply


class FormParser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.values, self.select = {}, None

    def handle_starttag(self, tag, attributes):
        given = dict(attributes)
        name, kind = given.get("name"), given.get("type")
        if tag == "select":
            self.select = self.values.setdefault(name, [])
        elif tag == "option" and "selected" in given:
            self.select.append(given["value"])
        elif tag == "input" and name and kind in ("checkbox", "radio"):
            self.values.setdefault(name, []).extend([given.get("value", "on")] if "checked" in given else [])
        elif tag == "input" and name and kind != "submit":
            self.values[name] = [given.get("value") or ""]
