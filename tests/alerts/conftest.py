from ipaddress import ip_network

import pytest

from dashboard.alerts import dispatcher
from dashboard.alerts.models import AlertRule
from tests.support.alerts import webhook
from tests.support.receiver import Receiver


@pytest.fixture(autouse=True)
def no_lingering(monkeypatch):
    monkeypatch.setattr(dispatcher, "STAY_FOR", 0)


@pytest.fixture
def hook(db):
    """A webhook that nothing is really sent to, in an install without the default rules."""
    AlertRule.objects.all().delete()
    return webhook()


@pytest.fixture
def receiver(settings):
    settings.WEBHOOK_ALLOW = [ip_network("127.0.0.0/8")]
    with Receiver() as receiver:
        yield receiver
