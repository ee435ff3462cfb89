import os
import signal

import pytest
from django.test import Client
from hypothesis import HealthCheck, settings

from dashboard.access import rights
from dashboard.access.models import Token
from dashboard.ledger.models import Source
from tests.support.browser import chromium
from tests.support.nomad import Lab
from tests.support.people import client_of
from tests.support.product import Product

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")
# Started in the background or under nohup, the tests would ignore these, and so would every process that they start.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
# Playwright's synchronous API leaves an event loop running on the test's thread.
os.environ["DJANGO_ALLOW_ASYNC_UNSAFE"] = "true"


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
