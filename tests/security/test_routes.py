"""Every route and method, tried as everybody. A route that is not classified here fails the test."""

import re

import pytest
from django.contrib.auth.models import User
from django.test import Client
from django.urls import get_resolver

from dashboard.ledger.models import Source
from tests.support.people import client_of

PEOPLE = {"viewer", "operator"}
TOKENS = {"read", "logs", "ingest", "gate", "admin"}
EVERYBODY = {"anonymous", *PEOPLE, *TOKENS}
OPERATOR = {"operator"}
READ, ADMIN, GATE = {*PEOPLE, "read", "admin"}, {"operator", "admin"}, {"operator", "admin", "gate"}

PAGES = ["/", "/work/ID/", "/nodes/", "/nodes/ID/", "/nodes/ID/starts/", "/failures/", "/failures/ID/"]
PAGES += ["/delays/", "/limits/", "/alerts/", "/capacity/"]
BUTTONS = [f"/failures/ID/{verb}/" for verb in ("pin", "unpin", "delete-logs")]
BUTTONS += [f"/limits/tickets/ID/{verb}/" for verb in ("free", "let-through", "remove")] + ["/nodes/ID/cap/"]
BUTTONS += ["/alerts/ID/silence/", "/alerts/silences/ID/end/", "/demo/add/", "/demo/remove/"]
LISTS = ["sources", "waits", "nodes", "work", "allocations", "failures", "alerts"]
SETTINGS = ["retention", "limits", "alert-rules", "silences", "teams"]
CLASSIFIED = {
    **{("GET", path): PEOPLE for path in [*PAGES, "/password/"]},
    **{("POST", path): OPERATOR for path in BUTTONS},
    **{
        ("GET", path): EVERYBODY
        for path in ("/login/", "/setup/ID/", "/delays/plotly.js", "/api/schema/", "/api/docs/")
    },
    **{("POST", path): EVERYBODY for path in ("/login/", "/logout/", "/setup/ID/")},
    ("POST", "/password/"): PEOPLE,
    **{("GET", path): EVERYBODY for path in ("/login/sso/", "/login/sso/callback/")},
    **dict.fromkeys([("GET", "/tokens/"), ("POST", "/tokens/"), ("POST", "/tokens/ID/revoke/")], PEOPLE),
    ("GET", "/metrics"): READ,
    **{(method, "/check/"): PEOPLE for method in ("GET", "POST")},
    **{("POST", f"/api/v1/{name}/"): READ for name in ("check", "what-if")},
    **{("POST", f"/{name}/replay/"): PEOPLE for name in ("capacity", "limits")},
    ("GET", "/api/v1/submissions/"): READ,
    **{
        ("GET", f"/api/v1/{name}/"): READ
        for name in ("delays", "history", "estimates", "demand", "boosts", "gate/tickets")
    },
    **{
        ("GET", f"/api/v1/{name}/{one}"): READ
        for name in [*LISTS, *SETTINGS, "webhooks", "deliveries"]
        for one in ("", "ID/")
    },
    **{("POST", f"/api/v1/{name}/"): ADMIN for name in [*SETTINGS, "webhooks"]},
    **{(m, f"/api/v1/{name}/ID/"): ADMIN for name in [*SETTINGS, "webhooks"] for m in ("PUT", "PATCH", "DELETE")},
    **{
        ("POST", f"/api/v1/{path}/"): ADMIN
        for path in ("webhooks/ID/rotate", "webhooks/ID/test", "deliveries/ID/resend")
    },
    **{(method, "/api/v1/configuration/"): ADMIN for method in ("GET", "POST")},
    ("PATCH", "/api/v1/failures/ID/"): ADMIN,
    **{("POST", f"/api/v1/{path}/"): GATE for path in ("gate/acquire", "gate/release", "boosts/report")},
    ("POST", "/api/v1/events/"): {"ingest"},
    ("POST", "/api/v1/gate/nomad/ID/"): set(),  # Only a workload's own identity, which tests/limits has.
}


def routes(patterns, prefix="/"):
    for pattern in patterns:
        path = prefix + re.sub(r"\(\?P<\w+>[^)]*\)|<[\w:]+>", "ID", str(pattern.pattern)).strip("^$")
        if hasattr(pattern, "url_patterns"):
            yield from routes(pattern.url_patterns, path)
        else:
            yield path, pattern.callback


def methods_of(view):
    """A REST view says which it has. Any other is tried with both of a browser's."""
    if hasattr(view, "cls"):
        names = getattr(view, "actions", None) or [
            name for name in view.cls.http_method_names if hasattr(view.cls, name)
        ]
        return [name.upper() for name in names if name not in ("head", "options")]
    return ["GET", "POST"]


def is_refusal(reply):
    return reply.status_code in (401, 403) or (reply.status_code == 302 and "/login/?next=" in reply.url)


@pytest.fixture
def callers(source, client_with):
    Source.objects.create(name="999", kind="nomad", address="http://127.0.0.1:1")
    people = {"viewer": User.objects.create_user("viewer"), "operator": User.objects.create_superuser("operator")}
    tokens = {scope: client_with(scope, source=source if scope == "ingest" else None) for scope in TOKENS}
    clients = {"anonymous": Client(), **tokens}

    def signed_in():
        for name, user in people.items():
            if name not in clients or not clients[name].cookies["whywait_session"].value:
                clients[name] = client_of(user)
        return clients

    return signed_in


@pytest.mark.parametrize("public", [False, pytest.param(True, marks=[pytest.mark.slow, pytest.mark.one_database])])
def test_each_route_lets_in_exactly_those_it_should(callers, settings, public):
    settings.PUBLIC = public
    wrong, walked = [], set()
    for path, view in routes(get_resolver().url_patterns):
        name = re.sub(r"plotly-.*", "plotly.js", path)
        for method in methods_of(view) if path != "/admin/login/" else ():
            replies = {who: c.generic(method, path.replace("ID", "999")) for who, c in callers().items()}
            assert all(reply.status_code < 500 or reply.status_code == 503 for reply in replies.values()), path
            assert all("default-src 'self'" in reply["Content-Security-Policy"] for reply in replies.values()), path
            admitted = {who for who, reply in replies.items() if not is_refusal(reply) and reply.status_code != 405}
            if path.startswith("/admin/"):
                # Django sends a stranger who signs out back to its index, and refuses some pages even to an operator.
                expected = admitted if path == "/admin/logout/" else admitted & OPERATOR
            else:
                expected = EVERYBODY if public and method == "GET" and name in PAGES else CLASSIFIED.get((method, name))
                walked.add((method, name))
            if admitted != (expected or set()) or (expected is None and hasattr(view, "cls")):
                wrong.append((method, path, sorted(admitted), expected))
    assert wrong == []
    assert set(CLASSIFIED) <= walked


def test_a_session_cannot_write_without_its_csrf_token(operator):
    operator.handler.enforce_csrf_checks = True
    for path in ("/demo/add/", "/api/v1/limits/", "/api/v1/gate/acquire/"):
        assert operator.post(path, "{}", "application/json").status_code == 403
