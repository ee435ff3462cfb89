"""No admin form and no write to the API undoes a change that someone else made meanwhile."""

import threading

import pytest
from django.contrib.auth.models import User
from django.db import connection

from api.common.viewsets import EditableResource
from dashboard.access.models import Grant, Team, Token
from dashboard.alerts.models import AlertRule, Silence, Webhook
from dashboard.boosts.models import Maximum
from dashboard.ledger.models import AutoscaledPool, Source
from dashboard.limits.models import Limit
from dashboard.retention.models import LogAllowance, RetentionRule
from dashboard.steering.models import Steering
from tests.support.admin import EDITABLE, RESOURCES, create, one_of_each, open_form, version_in

NEWER = {
    Limit: {"max": 7},
    RetentionRule: {"keep_failed_for": 7200},
    AlertRule: {"threshold": 7},
    Silence: {"comment": "moving"},
    Webhook: {"enabled": False},
    Team: {"groups": ["ops"]},
    Token: {"scopes": ["read"]},
    User: {"is_active": False},
    Source: {"keep_logs": False},
    AutoscaledPool: {"node_within": 77},
    Maximum: {"max_seconds": 7},
    Steering: {"mark_after": 7},
    LogAllowance: {"megabytes": 77},
}
REFUSAL = "This was changed after you opened the form"


@pytest.fixture
def rows(api, operator, source):
    return one_of_each(api)


@pytest.mark.parametrize("model", EDITABLE, ids=lambda model: model._meta.label)
def test_a_form_left_open_is_refused_once_and_says_why(rows, operator, model):
    path, typed = open_form(operator, rows[model])
    stored = model.objects.filter(pk=rows[model].pk)
    stored.update(**NEWER[model])
    refused = operator.post(path, typed)
    assert REFUSAL in refused.text
    assert stored.values(*NEWER[model]).get() == NEWER[model]
    assert operator.post(path, typed | {"form_version": version_in(refused)}).status_code == 302
    assert stored.values(*NEWER[model]).get() != NEWER[model]


def test_a_change_to_an_inline_row_or_a_secret_counts_and_whywaits_own_writes_do_not(rows, operator):
    forms = {model: open_form(operator, rows[model]) for model in (Team, Steering, Source)}
    Grant.objects.update(logs=True)
    Steering.objects.update(sealed_token="another")
    Source.objects.update(last_heard_at=5, lease_until=9)
    assert [REFUSAL in operator.post(*form).text for form in forms.values()] == [True, True, False]


def test_a_preview_passes_the_version_on(rows, operator):
    path, typed = open_form(operator, rows[RetentionRule])
    RetentionRule.objects.update(**NEWER[RetentionRule])
    assert version_in(operator.post(path, typed | {"_preview": "1"})) == typed["form_version"]
    assert REFUSAL in operator.post(path, typed | {"_confirmed": "1"}).text


def test_a_page_from_before_a_rotation_cannot_rotate_again(rows, operator):
    path, typed = open_form(operator, rows[Webhook])
    rotate = path.replace("change", "rotate")
    assert "whsec_" in operator.post(rotate, typed).text
    assert "its secret was not rotated" in operator.post(rotate, typed, follow=True).text
    assert rows[Webhook].current_secret in Webhook.objects.get().secrets


def subclasses(base):
    return [each for child in base.__subclasses__() for each in (child, *subclasses(child))]


@pytest.fixture
def meanwhile(monkeypatch):
    """Makes a second request just after the first has read its object, and returns the second's reply."""

    def race(first, second):
        read, replies = EditableResource.get_object, []

        def send():
            replies.append(second())
            connection.close()

        def read_and_pause(view):
            found = read(view)
            if other.ident is None:
                other.start()
                other.join(0.1)  # Without the lock, the second request would finish here.
            return found

        other = threading.Thread(target=send)
        with monkeypatch.context() as patch:
            patch.setattr(EditableResource, "get_object", read_and_pause)
            assert first().status_code == 200
            other.join()
        return replies[0]

    return race


@pytest.mark.django_db(transaction=True)
def test_a_patch_undoes_no_concurrent_change_deletion_or_rotation(client_with, source, meanwhile):
    api, other = client_with("admin"), client_with("admin")
    for route, (_, mine, theirs) in RESOURCES.items():
        path = create(api, route)

        def patch(client=api, body=mine, path=path):
            return client.patch(path, body, "application/json")

        meanwhile(patch, lambda patch=patch, theirs=theirs: patch(other, theirs))
        assert (mine | theirs).items() <= api.get(path).json().items(), route
        if route == "webhooks":
            secret = meanwhile(patch, lambda path=path: other.post(f"{path}rotate/")).json()["secret"]
            assert Webhook.objects.get().current_secret == secret
        assert meanwhile(patch, lambda path=path: other.delete(path)).status_code == 204
        assert api.get(path).status_code == 404, route
    assert len([each for each in subclasses(EditableResource) if each.serializer_class]) == len(RESOURCES)
