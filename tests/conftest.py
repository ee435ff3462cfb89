import gc
import os
import shutil
import signal
import time
import uuid
from contextlib import nullcontext
from functools import partial

import pytest
from django.contrib.auth.models import Permission
from django.contrib.contenttypes.management import create_contenttypes
from django.contrib.contenttypes.models import ContentType
from django.db import connection
from django.db.models.signals import post_migrate
from django.test import Client
from hypothesis import HealthCheck, settings

from dashboard.access import rights
from dashboard.access.models import Token
from dashboard.alerts.models import AlertRule
from dashboard.ledger import transactions
from dashboard.ledger.models import Source
from tests.support import cpu, databases, forkserver
from tests.support.browser import chromium
from tests.support.nomad import Lab
from tests.support.ordering import commits, likely_length, mostly_waits
from tests.support.people import client_of
from tests.support.product import Product
from tests.support.reads import DirectReads

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")
# Started in the background or under nohup, the tests would ignore these, and so would every process that they start.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
# Playwright's synchronous API leaves an event loop running on the test's thread.
os.environ["DJANGO_ALLOW_ASYNC_UNSAFE"] = "true"


def pytest_configure():
    databases.template_folder()
    forkserver.shared_folder()
    # The command sets the same threshold. At Python's default, much of a run goes on looking for cycles.
    gc.set_threshold(50_000, 5, 10)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if uses_the_database(item) and not item.get_closest_marker("one_database"):
            item.add_marker("both_databases")
        item.runtest = partial(cpu.call_with_large_stack, item.runtest)
    yield
    items.sort(key=likely_length, reverse=True)


def pytest_collection_finish():
    gc.freeze()  # The modules and tests live to the end, so no search for cycles need visit them.


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    """Goes first, so that waiting for a core does not count towards the test's timeout."""
    with nullcontext() if mostly_waits(item) else cpu.own_core():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Lowers a test's priority, unless it starts servers, which would inherit that, or has threads that race."""
    spared = mostly_waits(item) or item.get_closest_marker("cpu_bound") or commits(item)
    with nullcontext() if spared else cpu.low_priority():
        return (yield)


def uses_the_database(item):
    """Says whether TEST_DATABASE_URL can reach this test. A module that imports `Product` may make its own."""
    fixtures = {"django_db_setup", "db", "transactional_db", "product"}
    return (
        fixtures.intersection(item.fixturenames)
        or item.get_closest_marker("django_db")
        or hasattr(item.module, "Product")
    )


def delete_all_rows(style, tables, **_):
    """Replaces Django's TRUNCATE, which makes new files for each table and is many times slower. It locks alike."""
    return [f"LOCK {', '.join(tables)}", *(f"DELETE FROM {table}" for table in tables)]


@pytest.fixture(scope="session")
def django_db_setup(django_test_environment, django_db_blocker):
    """Gives this process a copy of the template. On SQLite it is a file, so that threads really contend for it."""
    if server := os.environ.get("TEST_DATABASE_URL"):
        name = connection.settings_dict["NAME"] = f"test_{uuid.uuid4().hex}"
        databases.execute(server, f"CREATE DATABASE {name} TEMPLATE {databases.template(server)}")
    else:
        shutil.copy(databases.template(), connection.settings_dict["NAME"])
    with django_db_blocker.unblock():
        initial_rows = {model: list(model.objects.all()) for model in (ContentType, Permission, AlertRule)}

    def restore_initial_rows(**_):
        for model, rows in initial_rows.items():
            model.objects.bulk_create(rows, ignore_conflicts=True)

    # A transactional test ends by emptying every table, and sending this signal. Migrating made these rows, and
    # putting them back is much quicker than Django's own receivers, which work them out again for each app.
    post_migrate.disconnect(create_contenttypes)
    post_migrate.disconnect(dispatch_uid="django.contrib.auth.management.create_permissions")
    post_migrate.connect(restore_initial_rows, sender=AlertRule._meta.app_config)
    if server:
        connection.ops.sql_flush = delete_all_rows
    yield
    if server:
        connection.close()
        connection.close_pool()
        databases.drop(server, name)


@pytest.fixture(autouse=True)
def direct_reads():
    with connection.execute_wrapper(found := DirectReads()):
        yield found
    assert found == []


@pytest.fixture(autouse=True)
def no_pauses_when_alone(request, monkeypatch):
    """Bulk work pauses to let other writers in. Only a test that commits can have another writer."""
    if not commits(request.node):
        monkeypatch.setattr(transactions, "LONGEST_PAUSE", 0)


@pytest.fixture
def stopped_clock(time_machine):
    """Keeps a count of queries the same on a slow machine. The gate reads more for a ticket that is not brand new."""
    time_machine.move_to(time.time(), tick=False)


@pytest.fixture
def source(db):
    return Source.objects.create(name="ci", kind="pushed")


@pytest.fixture
def client_with(db):
    """Makes an in-process client with a token of the given scopes."""

    def make(*scopes, source=None):
        secret = rights.mint(Token(name="test", scopes=list(scopes), source=source))
        return Client(headers={"Authorization": f"Bearer {secret}"})

    return make


@pytest.fixture
def api(client_with):
    return client_with("admin")


@pytest.fixture
def operator(db, django_user_model):
    return client_of(django_user_model.objects.create_superuser("operator"))


@pytest.fixture
def viewer(db, django_user_model):
    return client_of(django_user_model.objects.create_user("viewer"))


@pytest.fixture
def product(tmp_path):
    product = Product(tmp_path)
    yield product
    product.close()
    if product.log.exists():
        print(product.log.read_text())


@pytest.fixture
def lab(tmp_path):
    """Starts real Nomad clusters, which end with the test."""
    labs = []

    def start(*arguments, **options):
        labs.append(Lab(tmp_path / f"nomad-{len(labs)}", *arguments, **options))
        return labs[-1]

    yield start
    for started in labs:
        started.close()


@pytest.fixture
def browser():
    with chromium() as browser:
        yield browser
