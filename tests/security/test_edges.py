"""Each parameter and field of the API, the pages and the admin, at the edges of numbers, times and text.

A fuzzer meets these by luck. Here every one is tried, and what a write accepts is then read and acted on.
"""

import json
from contextlib import contextmanager
from functools import cache

import pytest
from django import forms
from django.contrib import admin
from django.db import connection
from django.test.signals import template_rendered
from django.urls import reverse
from drf_spectacular.generators import SchemaGenerator

from dashboard.alerts.models import Delivery
from dashboard.boosts.models import Maximum
from dashboard.ledger.models import AutoscaledPool, NodeRecord, Source, WaitRecord, WorkRecord
from dashboard.retention import log_tails
from dashboard.retention.models import FailureRecord
from dashboard.site.expiry import sweep
from dashboard.steering.models import Steering
from tests.support.admin import EDITABLE, create, fields_of
from tests.support.alerts import evaluate, rule, webhook
from tests.support.databases import rolled_back
from tests.support.events import ended, placed, push, seen, waiting

pytestmark = pytest.mark.slow

NUMBERS = [-1, 0, 2**31, 2**63 - 1, 2**63, -(10**40), 1e308]
WORDS = ["nan", "²", "9" * 5000, "0001-01-01T00:00:00+14:00", "9999-12-31T23:59:59-14:00", "http://[", '%\\"* #']
TEXTS = [*map(str, NUMBERS), *WORDS]
VALUES = [*NUMBERS, *WORDS, "", "\0", None, True, {}, [2**63]]
FIELDS_WITHOUT_NUMBERS = (forms.CharField, forms.TypedChoiceField, forms.BooleanField)
PAGES = {
    "/": "q source pool reason verdict namespace job page",
    "/work/{work}/": "page",
    "/nodes/": "q source pool page",
    "/nodes/{node}/": "page",
    "/nodes/{node}/starts/": "range",
    "/limits/": "q source page",
    "/failures/": "q source namespace job node like pinned from page",
    "/delays/": "source pool namespace job range phase",
    "/alerts/": "source firing silenced",
}
BODIES = {
    "limits/": {"source": "ci", "kind": "starting", "per": "node", "max": 1},
    "retention/": {"keep_failed_for": 86400},
    "alert-rules/": {"name": "r", "kind": "failures", "threshold": 0},
    "silences/": {"duration": 60},
    "webhooks/": {"name": "w", "url": "https://hooks.example/"},
    "gate/acquire/": {"source": "ci", "job": "build", "name": "1", "allocation": "new", "node": "n1"},
    "gate/release/": {"source": "ci", "allocation": "b"},
}


@cache
def schema():
    return SchemaGenerator().get_schema(public=True)


@pytest.fixture
def ids(source, api, client_with):
    """Makes one of everything."""
    events = seen(0), waiting(0, count=3), placed(1), ended(2, outcome="failed"), placed(3, "b")
    push(client_with("ingest", source=source), *events)
    for route, body in BODIES.items():
        api.post(f"/api/v1/{route}", body, "application/json")
    api.delete(f"/api/v1/silences/{api.get('/api/v1/silences/').json()['results'][0]['id']}/")
    rule("wait_age", 1, webhook())
    evaluate()
    api.post("/api/v1/silences/", BODIES["silences/"], "application/json")
    nomad = Source.objects.create(name="nomad", kind="nomad", address="http://127.0.0.1:1")
    Maximum.objects.create(source=nomad)
    Steering.objects.create(source=nomad)
    AutoscaledPool.objects.create(source=source, pool="default", node_within=60)
    create(api, "teams")
    log_tails.allowance().save()
    assert Delivery.objects.exists()
    return {
        model.__name__.lower().removesuffix("record"): model.objects.earliest("pk").pk
        for model in (WorkRecord, NodeRecord, WaitRecord, FailureRecord)
    }


@pytest.fixture
def attempt(caplog, monkeypatch):
    """Undoes what is done inside, and at the end of the test reports every error that was raised or logged."""
    errors = []

    @contextmanager
    def attempt(*what):
        caplog.clear()
        try:
            with rolled_back(), monkeypatch.context() as patch:
                # The test client would copy the context of each of a form's many templates.
                patch.setattr(template_rendered, "send", lambda **_: None)
                yield
            assert not [record.exc_info[1] for record in caplog.records if record.exc_info]
        except Exception as error:
            errors.append(f"{' '.join(str(part)[:50] for part in what)}: {error!r:.150}")

    yield attempt
    assert not errors, "\n".join(errors)


def answered(reply):
    assert reply.status_code < 500 or "Demand is not known" in reply.text
    return reply


def act_on_settings(operator):
    evaluate()
    sweep()
    for path in ("/alerts/", "/limits/", "/failures/", "/api/v1/failures/"):
        assert operator.get(path).status_code == 200


def worth_trying(values, *, takes_numbers):
    """Returns all the values, except that PostgreSQL gets just one number in a field that takes no numbers.

    To the database, any digits in such a field are just text. That number is positive, as no source's name begins with
    a minus sign.
    """
    if takes_numbers or connection.vendor == "sqlite":
        return values
    return [value for value in values if str(value) not in map(str, set(NUMBERS) - {2**63})]


def test_query_parameters_of_the_api(ids, api, attempt):
    for path, operations in schema()["paths"].items():
        for parameter in operations.get("get", {}).get("parameters", ()):
            name = parameter["name"]
            for text in TEXTS:
                with attempt(path, name, text):
                    if parameter["in"] == "path":
                        answered(api.get(path.replace(f"{{{name}}}", text)))
                    else:
                        answered(api.get(path.format(id=ids["wait"]), {name: text}))


def test_query_parameters_of_the_pages(ids, operator, attempt):
    for path, names in PAGES.items():
        for name in names.split():
            for text in TEXTS:
                with attempt(path, name, text):
                    answered(operator.get(path.format(**ids), {name: text}))


@pytest.mark.parametrize("route", BODIES)
def test_fields_of_the_api(ids, api, operator, attempt, route):
    reference = schema()["paths"][f"/api/v1/{route}"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    for name, field in schema()["components"]["schemas"][reference["$ref"].rpartition("/")[2]]["properties"].items():
        for value in worth_trying(VALUES, takes_numbers=field.get("type") != "string" or "format" in field):
            with attempt(route, name, value):
                body = json.dumps((BODIES[route] if name != "expires_at" else {}) | {name: value})
                if answered(api.post(f"/api/v1/{route}?wait=0", body, "application/json")).status_code < 300:
                    assert api.get(f"/api/v1/{route}").status_code in (200, 405)
                    if not isinstance(value, str):
                        act_on_settings(operator)


def listing_of(model):
    return reverse(f"admin:{model._meta.app_label}_{model._meta.model_name}_changelist")


@pytest.mark.parametrize("model", admin.site._registry, ids=lambda model: model._meta.label)
def test_lists_of_the_admin(ids, operator, attempt, model):
    listing = listing_of(model)
    relations = [f"{field.name}__id__exact" for field in model._meta.fields if field.is_relation]
    for text in TEXTS:
        for name in ("p", "o", "q", "id__in", *relations):
            with attempt(listing, name, text):
                answered(operator.get(listing, {name: text}))
        with attempt(listing, "id", text):
            answered(operator.get(f"{listing}{text}/change/"))
        with attempt(listing, "delete", text):
            answered(operator.post(listing, {"action": "delete_selected", "_selected_action": text}))
    if model not in EDITABLE and (row := model.objects.last()):
        assert not operator.get(f"{listing}{row.pk}/change/").context["adminform"].form.fields


@pytest.mark.parametrize("model", EDITABLE, ids=lambda model: model._meta.label)
def test_forms_of_the_admin(stopped_clock, ids, operator, attempt, model):
    path = f"{listing_of(model)}{model.objects.latest('pk').pk}/change/"
    page = operator.get(path)
    typed = fields_of(page) | {"_confirmed": "1"}
    with attempt(path, "as it is"):
        assert operator.post(path, typed).status_code == 302
    for name, field in page.context["adminform"].form.fields.items():
        name = f"{name}_0" if f"{name}_0" in typed else name  # A date and a time have a box each.
        outcomes = []
        for text in worth_trying(TEXTS, takes_numbers=type(field) not in FIELDS_WITHOUT_NUMBERS):
            with attempt(path, name, text):
                if answered(operator.post(path, typed | {name: text})).status_code == 302:
                    # A checkbox, or a field that the form ignores, stores the same whatever the text is.
                    if (stored := list(model.objects.order_by("pk").values())) in outcomes:
                        continue
                    outcomes.append(stored)
                    answered(operator.get(listing_of(model)))
                    if text not in WORDS:
                        act_on_settings(operator)
