import re
from datetime import timedelta

import pytest
from django.contrib.auth.models import User
from django.test import Client
from django.utils import timezone

from dashboard.access import setup
from dashboard.access.models import Token
from dashboard.ingest import ingest
from dashboard.ledger.models import Source
from tests.support.facts import queue

PASSWORD = "a long test password"
pytestmark = pytest.mark.django_db


def create(client, key, name):
    return client.post(f"/setup/{key}/", {"username": name, "password1": PASSWORD, "password2": PASSWORD})


def test_the_link_makes_one_operator_and_then_stops_working(client):
    key = setup.new_key()
    assert create(client, key + "x", "forger").status_code == 404
    assert create(client, key, "first").status_code == 302
    assert client.get("/admin/").status_code == 200
    assert "Try the demo" in client.get("/").text
    assert create(Client(), key, "second").status_code == 404
    assert [user.username for user in User.objects.all()] == ["first"]


def test_sign_in_is_throttled_by_name_and_address(client):
    User.objects.create_user("ada", password=PASSWORD)
    statuses = [client.post("/login/", {"username": "ada", "password": "guess"}).status_code for _ in range(5)]
    assert statuses == [200] * 4 + [429]
    assert client.post("/login/", {"username": "ada", "password": PASSWORD}).status_code == 429
    assert client.post("/login/", {"username": "ada", "password": PASSWORD}, REMOTE_ADDR="127.0.0.2").status_code == 302


def test_a_token_is_shown_once_stored_as_a_digest_and_can_expire(operator):
    secret = re.search(r"ww_[\w-]+", operator.post("/admin/access/token/add/", {"name": "t", "scopes": "read"}).text)[0]
    assert secret not in repr(list(Token.objects.values_list()))
    assert secret not in operator.get(f"/admin/access/token/{Token.objects.get().pk}/change/").text
    client = Client(headers={"Authorization": f"Bearer {secret}"})
    assert client.get("/api/v1/waits/").status_code == 200
    Token.objects.update(expires_at=timezone.now() - timedelta(seconds=1))
    assert client.get("/api/v1/waits/").status_code == 401


def test_a_bound_token_sees_only_its_source(source, client_with):
    other = Source.objects.create(name="other", kind="pushed")
    ingest(source.pk, [queue(0)])
    ingest(other.pk, [queue(0)])
    client = client_with("read", source=source)
    assert [row["source"] for row in client.get("/api/v1/waits/").json()["results"]] == ["ci"]
    assert [row["name"] for row in client.get("/api/v1/sources/").json()["results"]] == ["ci"]
    assert client.get(f"/api/v1/waits/{other.waitrecord_set.get().pk}/").status_code == 404


def test_roles_are_set_in_the_admin_and_the_last_operator_stays(operator):
    form = {"username": "sam", "password1": PASSWORD, "password2": PASSWORD, "role": "Viewer with logs"}
    operator.post("/admin/auth/user/add/", form)
    sam = User.objects.get(username="sam")
    assert (sam.is_staff, sam.has_perm("access.read_logs")) == (False, True)
    me = User.objects.get(username="operator")
    reply = operator.post(
        f"/admin/auth/user/{me.pk}/change/", {"username": "operator", "role": "Viewer", "is_active": "on"}
    )
    assert "only operator" in reply.text
