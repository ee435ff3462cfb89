from datetime import timedelta

import pytest
import time_machine
from django.contrib.auth.models import User
from django.utils import timezone

from dashboard.access import personal_tokens, rights
from dashboard.access.models import Team, Token
from tests.support.people import client_of


def filled_form(client, **fields):
    return {
        "csrfmiddlewaretoken": str(client.get("/tokens/").context["csrf_token"]),
        "name": "laptop",
        "days": 7,
    } | fields


def make(client, **fields):
    return client.post("/tokens/", filled_form(client, **fields))


def test_a_token_reads_no_more_than_its_owner_does_now_and_expires(db):
    Team.objects.create(name="Shop", groups=["shop"]).grants.create(namespace="shop", logs=True)
    ann = User.objects.create_user("ann")
    rights.record_groups(ann, ["shop"])
    reply = make(client_of(ann), logs="on")
    secret = reply.context["secret"]
    assert secret in reply.text
    assert "no-store" in reply["Cache-Control"]
    assert rights.of_token(secret).scopes == {"read", "logs"}
    rights.record_groups(ann, [])
    assert (rights.of_token(secret).scopes, rights.of_token(secret).grants) == ({"read"}, frozenset())
    with time_machine.travel(timezone.now() + timedelta(days=7, seconds=1)):
        assert rights.of_token(secret) is None


def test_an_operators_own_token_only_reads_and_a_viewers_has_no_logs(operator, viewer):
    assert rights.of_token(make(operator, scopes="admin").context["secret"]).scopes == {"read"}
    make(viewer, logs="on")
    assert Token.objects.get(owner__username="viewer").scopes == ["read"]


def test_sending_the_form_again_makes_no_second_token_even_after_a_revocation(viewer):
    form = filled_form(viewer)
    secret = viewer.post("/tokens/", form).context["secret"]
    again = viewer.post("/tokens/", form, follow=True)
    assert "carried out once" in again.text
    assert secret not in again.text + str(dict(viewer.session))
    viewer.post(f"/tokens/{Token.objects.get().pk}/revoke/")
    viewer.post("/tokens/", form)
    assert not Token.objects.exists()


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"days": 365}, "valid choice"),
        ({"name": "first"}, "of this name"),
        ({"name": "x" * 101}, "at most 100"),
        ({}, "may have 1"),
    ],
)
def test_a_token_past_a_limit_is_refused(viewer, monkeypatch, fields, complaint):
    monkeypatch.setattr(personal_tokens, "MOST_TOKENS", 1)
    make(viewer, name="first")
    assert complaint in make(viewer, **fields).text
    assert Token.objects.count() == 1


def test_people_see_and_revoke_only_their_own_tokens(viewer, operator, api):
    make(operator, name="<b>theirs")
    assert "&lt;b&gt;theirs" in operator.get("/tokens/").text
    assert "theirs" not in viewer.get("/tokens/").text
    assert [viewer.post(f"/tokens/{token.pk}/revoke/").status_code for token in Token.objects.all()] == [404, 404]
