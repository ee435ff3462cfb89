import pytest

from dashboard.client import server
from tests.support.in_process import httpx_client


@pytest.fixture
def connect_as(monkeypatch):
    """Sends the client commands' requests to an in-process client."""
    return lambda client: monkeypatch.setattr(server, "connect", lambda **_: httpx_client(client))
