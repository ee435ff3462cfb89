import httpx
import pytest

from dashboard.client import server


@pytest.fixture
def connect_as(monkeypatch):
    """Sends the client commands' requests to an in-process client."""

    def use(client):
        def handle(request):
            reply = client.generic(request.method, request.url.raw_path.decode(), request.content, "application/json")
            return httpx.Response(reply.status_code, content=reply.content)

        transport = httpx.MockTransport(handle)
        monkeypatch.setattr(
            server, "connect", lambda **_: httpx.Client(base_url="http://x/api/v1/", transport=transport)
        )

    return use
