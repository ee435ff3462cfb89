"""Runs `whywait token create` in one process that stays up, because starting Django costs far more than the command."""

import json
import os
import runpy
import subprocess
import sys
import threading
from functools import cache

from click.testing import CliRunner
from django.conf import settings
from django.db import connections
from django.db.utils import ConnectionHandler

from dashboard.site.cli import main
from tests.support.programs import ROOT

one_at_a_time = threading.Lock()


@cache
def process():
    """The process ends when its standard input does, however the tests end."""
    command = [sys.executable, "-m", __name__]
    return subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def create(env, *arguments):
    """Returns the secret of a new token in the database that `env` describes."""
    with one_at_a_time:
        print(json.dumps([env, arguments]), file=process().stdin, flush=True)
        succeeded, output = json.loads(process().stdout.readline())
    assert succeeded, output
    return output.strip()


def create_here(env, arguments):
    os.environ.clear()
    os.environ.update(env)
    current = runpy.run_path(ROOT / "dashboard/site/settings.py")
    current["DATABASES"]["default"]["OPTIONS"].pop("pool", None)
    settings.DATA_DIR = current["DATA_DIR"]
    connections["default"] = ConnectionHandler(current["DATABASES"])["default"]
    done = CliRunner().invoke(main, ["token", "create", *arguments])
    connections["default"].close()
    return (True, done.stdout) if done.exit_code == 0 else (False, f"{done.output}{done.exception!r}")


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(create_here(*json.loads(line))), flush=True)
