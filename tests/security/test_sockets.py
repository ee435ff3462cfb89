import json
import zlib

import httpx
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.support.events import ended, lines

VIEWER = """
from django.contrib.auth.models import User
from tests.support.people import client_of
print(client_of(User.objects.create_user("viewer")).cookies["whywait_session"].value)
"""


def first_update(product, page="/", path="/ws/", origin=..., **headers):
    origin = product.url if origin is ... else origin
    with connect(f"ws://127.0.0.1:{product.port}{path}", origin=origin, additional_headers=headers) as socket:
        socket.send(page)
        return zlib.decompress(socket.recv(60)).decode()


def failure_page(product):
    client = product.client(product.token("ingest", source="ci"))
    client.post("events/", content=lines(ended(1, outcome="failed", log="the secret log"))).raise_for_status()
    return f"/failures/{product.rows('failures')[0]['id']}/"


def test_the_socket_needs_a_session_and_the_sites_own_origin(product):
    product.start(role="web")
    operator, viewer = (f"whywait_session={key}" for key in (product.cookie, product.python(VIEWER)))
    page = failure_page(product)
    assert "the secret log" in first_update(product, page, Cookie=operator)
    assert "the secret log" not in first_update(product, page, Cookie=viewer)
    token = product.token("read", "logs", "ingest", "gate", "admin", source="ci")
    for refused in (
        {},
        {"Cookie": "whywait_session=made-up"},
        {"Authorization": f"Bearer {token}"},
        {"Cookie": operator, "origin": None},
        {"Cookie": operator, "origin": "http://127.0.0.1:1"},
        {"Cookie": operator, "origin": "https://example.com"},
        {"Cookie": operator, "path": "/other/"},
    ):
        with pytest.raises(InvalidStatus, match="403"):
            first_update(product, **refused)
    for no_page in ("/admin/", "/api/v1/waits/", "//[", "/?q=%00"):
        with pytest.raises(ConnectionClosed, match="4404"):
            first_update(product, no_page, Cookie=operator)
    assert "Traceback" not in product.log.read_text()


def test_one_setting_opens_the_pages_but_not_the_logs_or_the_api(product):
    product.start(role="web", WHYWAIT_PUBLIC="true")
    page = failure_page(product)
    for shown in (first_update(product, page), httpx.get(product.url + page).text):
        assert "no cause was reported" in shown
        assert "the secret log" not in shown
    assert httpx.get(f"{product.url}/api/v1/waits/").status_code == 401


MEMBER = """
from tests.support.people import client_of
from tests.support.teams import member_of
print(client_of(member_of("default", logs=True)).cookies["whywait_session"].value)
"""


def test_an_open_socket_sends_nothing_more_once_a_grant_is_taken_away(product):
    product.start(role="web")
    page, cookie = failure_page(product), {"Cookie": f"whywait_session={product.python(MEMBER)}"}
    with connect(f"ws://127.0.0.1:{product.port}/ws/", origin=product.url, additional_headers=cookie) as socket:
        socket.send(page)
        assert "the secret log" in zlib.decompress(socket.recv(60)).decode()
        admin = product.client(product.token("admin"))
        admin.patch(f"teams/{product.rows('teams')[0]['id']}/", json={"grants": []}).raise_for_status()
        socket.send("/failures/")
        on_their_way = []
        with pytest.raises(ConnectionClosed, match="4403"):
            on_their_way += (json.loads(zlib.decompress(socket.recv(60)))["url"] for _ in range(3))
        assert set(on_their_way) <= {page}
    assert "the secret log" not in first_update(product, page, **cookie)
