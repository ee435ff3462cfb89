"""The second process of an import. Each case runs in a process of its own, because the test's has threads."""

import sys

import pytest

from tests.support.postgres import Postgres

PROGRAM = """
import os
from dashboard.follow.forking import forked

def work(number):
    if number == 2:
        {}
    print(number, flush=True)

try:
    with forked(work) as call:
        for number in range({}):
            call(number)
except Exception as error:
    print(type(error).__name__)
"""


def test_calls_run_in_order_and_an_error_in_the_last_is_not_lost(product):
    assert product.python(PROGRAM.format("raise KeyError", 3)).split() == ["0", "1", "KeyError"]


def test_a_process_that_dies_is_an_error(product):
    assert product.python(PROGRAM.format("os._exit(1)", 9)).split() == ["0", "1", "ChildProcessError"]


BACKENDS = """
import django
django.setup()
from django.db import connection
from dashboard.follow.forking import forked

def show_backend(last):
    with connection.cursor() as cursor:
        print(cursor.execute("SELECT pg_backend_pid()").fetchone()[0], flush=True)
    if last:
        connection.connection.close()
    connection.close()

show_backend(False)
with forked(show_backend) as call:
    for _ in range(3):
        call(True)
show_backend(False)
"""


@pytest.mark.one_database
def test_the_second_process_opens_its_own_connections_to_postgresql(product):
    """The program uses no table, so the database is not migrated."""
    with Postgres() as postgres:
        done = product.complete([sys.executable, "-c", BACKENDS], product.env | {"DATABASE_URL": postgres.url})
    assert (done.returncode, len(set(done.stdout.split()))) == (0, 5), done.stderr.decode()
