"""The safeguards of the admin, tried on every model that it has, so that a new form cannot go without them."""

import re
import threading
from html import unescape

import pytest
from django.apps import apps
from django.contrib import admin
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import User
from django.db import connection
from django.urls import reverse

from dashboard.access import sent_forms
from dashboard.access.models import Grant, Team, Token
from dashboard.alerts.models import AlertRule, Delivery, Silence, Webhook
from dashboard.ledger.models import AutoscaledPool, Source
from dashboard.limits.models import Limit
from dashboard.retention.models import LogAllowance
from dashboard.site.admin import PURPOSES
from dashboard.site.deletion_lists import LIST_CHANGED
from tests.support.admin import EDITABLE, one_of_each, open_form
from tests.support.delays import measured
from tests.support.facts import queue
from tests.support.people import client_of
from tests.support.product import PASSWORD

ADDABLE = [model for model in EDITABLE if model is not LogAllowance]
# An add form needs these besides what the change form of such a row posts.
TO_ADD = {
    User: {"password1": PASSWORD, "password2": PASSWORD},
    Team: {"grants-TOTAL_FORMS": 0, "grants-INITIAL_FORMS": 0},
    AutoscaledPool: {"pool": "gpu"},
}
SECRET = re.compile(r"ww_[\w-]{40,}|whsec_[\w+/=]+")
NO_GRANTS = {"grants-TOTAL_FORMS": 0, "grants-INITIAL_FORMS": 0}
each_model = pytest.mark.parametrize("model", ADDABLE, ids=lambda model: model._meta.label)


@pytest.fixture
def rows(api, operator, source):
    return one_of_each(api)


def page_of(model, name, *arguments):
    return reverse(f"admin:{model._meta.app_label}_{model._meta.model_name}_{name}", args=arguments)


def token_from(client, path):
    return {"csrfmiddlewaretoken": re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', client.get(path).text)[1]}


def everything_stored():
    models = [model for model in apps.get_models() if model._meta.managed and model._meta.app_label != "sessions"]
    keys = {model._meta.db_table: model._meta.pk.column for model in models}
    with connection.cursor() as cursor:
        return {table: cursor.execute(f"SELECT * FROM {table} ORDER BY {pk}").fetchall() for table, pk in keys.items()}


def send_twice(client, path, typed):
    """Checks that the second changes nothing, says so and shows no secret, and returns the first's reply."""
    first = client.post(path, typed)
    stored = everything_stored()
    second = client.post(path, typed, follow=True)
    assert sent_forms.ALREADY_DONE in second.text, path
    assert everything_stored() == stored
    for secret in SECRET.findall(first.text):
        assert secret not in f"{second.text} {stored} {dict(client.session)} {client.cookies}"
        assert "no-store" in first["Cache-Control"]
    return first


@each_model
def test_a_form_that_is_sent_twice_is_carried_out_once(rows, operator, model):
    row = rows[model]
    change, typed = open_form(operator, row)
    token = token_from(operator, change)
    send_twice(operator, change, typed | token)
    send_twice(operator, page_of(model, "delete", row.pk), token | {"post": "yes"})
    before = model.objects.count()
    typed |= TO_ADD.get(model, {}) | {"source": getattr(row, "source_id", None) or ""}
    send_twice(operator, page_of(model, "add") + ("?kind=nomad" if model is Source else ""), typed | token)
    assert model.objects.count() == before + 1
    bulk = {"action": "delete_selected", "_selected_action": model.objects.latest("pk").pk, "post": "yes"}
    send_twice(operator, page_of(model, "changelist"), bulk | token)
    assert model.objects.count() == before


@pytest.mark.one_database
def test_every_button_and_action_is_carried_out_once(rows, operator):
    Source.objects.update(enabled=False, frozen_at=1)  # The connection test then connects to nothing.
    operator.post(page_of(Webhook, "test", rows[Webhook].pk))
    token, tried = token_from(operator, "/admin/"), []
    for model, page in admin.site._registry.items():
        buttons = [url.name.rpartition("_")[2] for url in page.urls if str(url.pattern).startswith("<int:pk>/")]
        for button in buttons:
            send_twice(operator, page_of(model, button, model.objects.latest("pk").pk), token)
        for action in page.actions:
            chosen = {"action": action, "_selected_action": model.objects.latest("pk").pk}
            send_twice(operator, page_of(model, "changelist"), token | chosen)
        tried += [*buttons, *page.actions]
    assert {"rotate", "test", "resend", "send_a_test", "test_connection"} <= set(tried)
    assert rows[Webhook].current_secret in Webhook.objects.get().secrets
    assert Delivery.objects.count() == 3


def test_a_persons_own_forms_are_carried_out_once(db):
    ann = client_of(User.objects.create_user("ann", password="the old password"))
    token = token_from(ann, "/tokens/")
    assert SECRET.search(send_twice(ann, "/tokens/", token | {"name": "laptop", "days": 7}).text)
    assert SECRET.search(ann.post("/tokens/", token | {"name": "another tab", "days": 7}).text)
    send_twice(ann, f"/tokens/{Token.objects.first().pk}/revoke/", token)
    typed = token | {"old_password": "the old password", "new_password1": PASSWORD, "new_password2": PASSWORD}
    assert "Your password is changed" in ann.post("/password/", typed, follow=True).text
    assert sent_forms.ALREADY_DONE in ann.post("/password/", typed, follow=True).text


def test_a_form_with_an_error_or_from_a_new_page_is_no_repeat(operator):
    add = page_of(Token, "add")
    token = token_from(operator, add)
    assert ["is required" in operator.post(add, token).text for _ in range(2)] == [True, True]
    for each in (token, token_from(operator, add)):
        operator.post(add, each | {"name": "ci", "scopes": "read"})
    assert Token.objects.count() == 2


@pytest.mark.django_db(transaction=True)
def test_requests_that_arrive_together_make_one_row(operator):
    add, statuses = page_of(Token, "add"), []
    typed = token_from(operator, add) | {"name": "ci", "scopes": "read"}

    def send(client):
        statuses.append(client.post(add, typed).status_code)
        connection.close()

    threads = [threading.Thread(target=send, args=[client_of(User.objects.get())]) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (sorted(statuses), Token.objects.count()) == ([200, 302, 302], 1)


@each_model
def test_a_confirmation_names_every_setting_that_is_deleted(rows, operator, model):
    settings = [*ADDABLE, Grant]
    # Every setting is made to depend on all that it can.
    for each in settings:
        for field in each._meta.fields:
            if field.related_model in rows and field.related_model is not each:
                each.objects.filter(pk=each.objects.latest("pk").pk).update(**{field.name: rows[field.related_model]})
    before = {(each, row.pk): f"{each._meta.verbose_name}: {row}" for each in settings for row in each.objects.all()}
    delete = page_of(model, "delete", rows[model].pk)
    chosen = {"action": "delete_selected", "_selected_action": rows[model].pk}
    pages = [operator.get(delete).text, operator.post(page_of(model, "changelist"), chosen).text]
    assert operator.post(delete, {"post": "yes"}).status_code == 302
    gone = {name for (each, pk), name in before.items() if not each.objects.filter(pk=pk).exists()}
    assert len(gone) >= (9 if model is Source else 1)
    for page in pages:
        assert [name for name in gone if name.lower() not in unescape(page).lower()] == []
        assert page.count("<li>Silence: ") <= 1


@pytest.mark.parametrize("in_bulk", [False, True])
def test_a_setting_that_is_added_after_the_confirmation_was_opened_stops_the_deletion(operator, source, in_bulk):
    path = page_of(Source, "changelist") if in_bulk else page_of(Source, "delete", source.pk)

    def confirmation():
        chosen = {"action": "delete_selected", "_selected_action": source.pk}
        page = operator.post(path, chosen) if in_bulk else operator.get(path)
        return dict(re.findall(r'type="hidden" name="(\w+)" value="(.*?)"', page.text))

    rule = AlertRule.objects.create(name="Stuck", kind="failures", threshold=1, source=source)
    earlier = confirmation()
    Silence.objects.create(rule=rule, expires_at="2100-01-01T00:00Z")
    assert LIST_CHANGED in operator.post(path, earlier, follow=True).text
    assert Silence.objects.exists()
    fresh = confirmation()
    measured(source, queue(0))  # History that arrives meanwhile is no reason to ask again.
    operator.post(path, fresh)
    assert not Silence.objects.exists()


@pytest.mark.one_database
def test_removing_the_demo_asks_first_if_settings_would_go_with_it(operator):
    operator.post("/demo/add/")
    rule = AlertRule.objects.create(name="Mine", kind="failures", threshold=1, source=Source.objects.get())
    assert "Alert rule: Mine" in operator.post("/demo/remove/", follow=True).text
    assert Source.objects.exists()
    rule.delete()
    operator.post("/demo/remove/")
    assert not Source.objects.exists()


@pytest.mark.parametrize("in_bulk", [False, True])
def test_an_operator_who_changed_things_can_be_deleted_and_the_history_stays(operator, in_bulk):
    ann = User.objects.create_superuser("ann")
    client_of(ann).post(page_of(Team, "add"), {"name": "Shop"} | NO_GRANTS)
    chosen = {"action": "delete_selected", "_selected_action": ann.pk, "post": "yes"}
    operator.post(page_of(User, "changelist") if in_bulk else page_of(User, "delete", ann.pk), chosen)
    assert not User.objects.filter(username="ann").exists()
    assert LogEntry.objects.get(object_repr="Shop").user.username == "ann (deleted)"
    for path in (page_of(User, "changelist"), page_of(Team, "add")):
        assert "(deleted)" not in operator.get(path).text


def test_an_operator_cannot_be_left_without_a_password(operator):
    ann = User.objects.create_superuser("ann", password=PASSWORD)
    typed = {"usable_password": "false", "unset-password": "1"}
    assert "An operator needs a password" in operator.post(f"/admin/auth/user/{ann.pk}/password/", typed).text


@pytest.mark.one_database
def test_someone_who_is_signed_in_is_never_asked_to_sign_in(viewer, client):
    for path in ("/admin/", "/login/?next=/admin/", "/admin/login/?next=/admin/alerts/rule/"):
        reply = viewer.get(path, follow=True)
        assert (reply.status_code, "You are signed in as" in reply.text) == (403, True)
    for path in ("/login/", "/login/?next=/login/", "/login/?next=https://elsewhere.example/"):
        assert viewer.get(path, follow=True).redirect_chain[-1] == ("/", 302)
    assert 'name="password"' in client.get("/admin/", follow=True).text


def test_a_new_token_cannot_have_expired_and_an_old_one_can_be_ended(operator):
    typed, past = {"name": "ci", "scopes": "read"}, {"expires_at_0": "2001-01-01", "expires_at_1": "00:00"}
    assert "This is in the past" in operator.post(page_of(Token, "add"), typed | past).text
    operator.post(page_of(Token, "add"), typed)
    ended = operator.post(page_of(Token, "change", Token.objects.get().pk), typed | past, follow=True)
    assert "ci has expired" in ended.text


@pytest.mark.parametrize(
    ("model", "field"), [(AlertRule, "job"), (Silence, "node"), (Limit, "namespace"), (Team, "grants-0-namespace")]
)
def test_a_name_that_whywait_has_never_seen_gets_a_warning(rows, operator, source, model, field):
    measured(source, queue(0))
    for name, warned in (("mistyped", True), ("*", False)):
        path, typed = open_form(operator, rows[model])
        reply = operator.post(path, typed | {field: name}, follow=True)
        assert reply.redirect_chain
        assert ("whywait has seen no" in reply.text) is warned


def test_a_name_that_whywait_has_seen_gets_none(rows, operator, source):
    measured(source, waiting := queue(0))
    path, typed = open_form(operator, rows[Silence])
    reply = operator.post(path, typed | {"namespace": waiting.work.namespace, "job": waiting.work.job}, follow=True)
    assert "changed successfully" in reply.text
    assert "has seen no" not in reply.text


def test_a_team_or_its_token_that_sees_nothing_gets_a_warning(operator):
    assert "granted no namespace" in operator.post(page_of(Team, "add"), {"name": "t"} | NO_GRANTS, follow=True).text
    typed = {"name": "ci", "scopes": "read", "team": Team.objects.get().pk}
    assert "sees no work yet" in operator.post(page_of(Token, "add"), typed).text


@pytest.mark.one_database
def test_every_page_has_the_dashboards_navigation_and_is_explained(operator):
    assert {model._meta.label for model in admin.site._registry} == set(PURPOSES)
    for model in admin.site._registry:
        page = operator.get(page_of(model, "changelist"), follow=True).text
        assert 'href="/nodes/"' in page
        assert "admin/css/base.css" not in page
