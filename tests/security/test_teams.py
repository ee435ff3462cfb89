"""Every route and live page is tried as a team member, beside another team whose names all have a mark.

A route that `ROUTES` does not list fails the test.
"""

import re

import pytest
from django.contrib.auth.models import User
from django.db.models import Q
from django.http import QueryDict
from django.test import Client
from django.urls import get_resolver, resolve

from dashboard.access import rights
from dashboard.access.models import Team, Token
from dashboard.alerts.models import Alert, AlertRule, Delivery, Silence, Webhook
from dashboard.ledger.models import AllocationRecord, NodeRecord, WaitRecord, WorkRecord
from dashboard.limits.models import Limit, Ticket
from dashboard.retention.models import FailureRecord, RetentionRule
from dashboard.web.pages import LivePage
from tests.security.test_routes import is_refusal, methods_of, routes
from tests.support.facts import T
from tests.support.people import client_of
from tests.support.teams import (
    MARK,
    THEIR_COPIES,
    THEIR_DELAY,
    THEIRS,
    member_of,
    shared_lines_and_own_workers,
    two_teams,
)

# A search or filter repeats its text in the page, so each of these matches the other team without holding the mark.
QUERIES = ["", "q=secret", "q=password", "q=holder", "range=7d", "node=n1", "open=true", "format=csv"]
QUERIES += [f"since=now-2h&stack=job&at={T + 30:.0f}"]
LEAKS = re.compile(rf"{MARK}|(?<![\d.])(?:{THEIR_COPIES // 1000},?5\d\d|{THEIR_DELAY}(?:\.0)?|48 min 37 s)(?![\w-])")
API = "/api/v1"


def split(model, **ours):
    return lambda: (model.objects.filter(**ours).distinct(), model.objects.exclude(**ours))


def nobodys(model):
    return lambda: ([], model.objects.all())


def unless_marked(model, *fields):
    theirs = Q(*((f"{field}__contains", MARK) for field in fields), _connector=Q.OR)
    return lambda: (model.objects.exclude(theirs), model.objects.filter(theirs))


WORK, FAILURES = split(WorkRecord, namespace="shop"), split(FailureRecord, namespace="shop")
ALERTS, SILENCES = split(Alert, parts__namespace="shop"), split(Silence, namespace="shop")
# A question needs input, and is open to every reader whatever its method. Its own tests ask it as a team.
READ, WRITE, QUESTION, REFUSED, NO_DATA = "read", "write", "question", "refused", "no data"
# Each route has what a team member may do there. One with an id also has the team's rows and the others.
ROUTES = {
    **dict.fromkeys(["/", "/nodes/", "/failures/", "/delays/", "/limits/", "/alerts/", "/metrics"], (READ, None)),
    "/work/ID/": (READ, WORK),
    "/failures/ID/": (READ, FAILURES),
    **dict.fromkeys(["/nodes/ID/", "/nodes/ID/starts/", f"{API}/nodes/ID/"], (READ, unless_marked(NodeRecord, "name"))),
    **{
        f"{API}/{name}/": (READ, None)
        for name in (
            *("sources", "waits", "nodes", "work", "allocations", "failures", "delays", "demand", "boosts", "alerts"),
            *("gate/tickets", "limits", "retention", "alert-rules", "webhooks", "deliveries", "teams", "estimates"),
            "history",
        )
    },
    f"{API}/sources/ID/": (READ, lambda: (["ci", "old"], [])),
    f"{API}/waits/ID/": (READ, split(WaitRecord, work__namespace="shop")),
    f"{API}/work/ID/": (READ, WORK),
    f"{API}/allocations/ID/": (READ, split(AllocationRecord, work__namespace="shop")),
    f"{API}/alerts/ID/": (READ, ALERTS),
    f"{API}/limits/ID/": (READ, unless_marked(Limit, "namespace", "job", "node")),
    f"{API}/retention/ID/": (READ, nobodys(RetentionRule)),
    f"{API}/alert-rules/ID/": (READ, split(AlertRule, namespace="")),
    f"{API}/webhooks/ID/": (READ, nobodys(Webhook)),
    f"{API}/deliveries/ID/": (READ, nobodys(Delivery)),
    f"{API}/teams/ID/": (READ, nobodys(Team)),
    **dict.fromkeys(["/failures/ID/pin/", "/failures/ID/unpin/", f"{API}/failures/ID/"], (WRITE, FAILURES)),
    "/alerts/ID/silence/": (WRITE, ALERTS),
    **dict.fromkeys(["/alerts/silences/ID/end/", f"{API}/silences/ID/"], (WRITE, SILENCES)),
    **dict.fromkeys([f"{API}/silences/", "/tokens/"], (WRITE, None)),
    "/tokens/ID/revoke/": (WRITE, nobodys(Token)),
    **dict.fromkeys(["/check/", f"{API}/check/", f"{API}/submissions/"], (QUESTION, None)),
    "/capacity/": (READ, None),
    **dict.fromkeys(["/capacity/replay/", "/limits/replay/", f"{API}/what-if/"], (QUESTION, None)),
    **dict.fromkeys(["/login/sso/", "/login/sso/callback/"], (NO_DATA, None)),
    "/failures/ID/delete-logs/": (REFUSED, FAILURES),
    **{f"/limits/tickets/ID/{verb}/": (REFUSED, nobodys(Ticket)) for verb in ("free", "let-through", "remove")},
    "/nodes/ID/cap/": (REFUSED, nobodys(NodeRecord)),
    **dict.fromkeys([f"{API}/webhooks/ID/rotate/", f"{API}/webhooks/ID/test/"], (REFUSED, nobodys(Webhook))),
    f"{API}/deliveries/ID/resend/": (REFUSED, nobodys(Delivery)),
    f"{API}/gate/nomad/ID/": (REFUSED, lambda: ([], ["ci"])),
    **dict.fromkeys(["/demo/add/", "/demo/remove/", f"{API}/events/", f"{API}/boosts/report/"], (REFUSED, None)),
    **dict.fromkeys([f"{API}/gate/acquire/", f"{API}/gate/release/", f"{API}/configuration/"], (REFUSED, None)),
    **dict.fromkeys(
        ["/login/", "/logout/", "/password/", "/setup/ID/", "/api/schema/", "/api/docs/", "/delays/plotly.js"],
        (NO_DATA, None),
    ),
}


def site_routes():
    found = routes(get_resolver().url_patterns)
    return {re.sub(r"plotly-.*", "plotly.js", path): view for path, view in found if not path.startswith("/admin/")}


def addresses(route):
    """Yields each address of the route, and whether its row is the team's own."""
    if (rows := ROUTES[route][1]) is None:
        yield route, True
        return
    own, others = map(list, rows())
    assert own or others, f"Nothing is planted for {route}."
    for row in own + others[:3]:
        yield route.replace("ID", str(getattr(row, "pk", row))), row in own


def text_of(reply):
    body = b"".join(reply.streaming_content) if reply.streaming else reply.content
    return f"{body.decode()} {dict(reply.headers)}"


def leaks(text):
    return [text[max(found.start() - 80, 0) : found.end() + 40] for found in LEAKS.finditer(text)][:1]


def test_every_route_is_covered():
    assert sorted(site_routes().keys() - ROUTES.keys()) == []


@pytest.mark.slow
def test_a_team_meets_nothing_of_another_team(db):
    shared_lines_and_own_workers(two_teams())
    ann = member_of("sh*", logs=True)
    member, viewer, wrong = client_of(ann), rights.of_user(ann), []
    secret = rights.mint(Token(scopes=["read", "logs"], team=ann.teams.get()))
    token = Client(headers={"Authorization": f"Bearer {secret}"})
    for route, view in site_routes().items():
        may = ROUTES[route][0]
        for address, own in addresses(route) if may != NO_DATA else ():
            is_api = hasattr(view, "cls")
            for method in methods_of(view):
                reads = method == "GET"
                for query in QUERIES if reads and "ID" not in route else [""]:
                    for client in [member, token] if is_api and not query else [member]:
                        reply = client.generic(method, f"{address}?{query}")
                        wrong += [(method, address, query, leak) for leak in leaks(text_of(reply))]
                        if reply.status_code == 405 or query:
                            continue
                        if may == QUESTION:
                            expected = reply.status_code in (200, 400)
                        elif may == REFUSED or not (reads or (may == WRITE and client is member)):
                            expected = is_refusal(reply) or (route.endswith("nomad/ID/") and reply.status_code == 404)
                        elif own:
                            expected = reply.status_code in ((200,) if reads else (200, 204, 302, 400))
                        else:
                            expected = reply.status_code == 404
                        wrong += [] if expected else [(method, address, reply.status_code)]
                    if reads and isinstance(view, LivePage):  # A socket sends exactly these fragments.
                        sent = view.fragments(QueryDict(query), viewer, resolve(address).kwargs)
                        wrong += [("socket", address, query, leak) for leak in leaks(str(sent))]
    assert wrong == []


def test_a_replay_tells_a_team_nothing_of_another_team(db):
    shared_lines_and_own_workers(two_teams())
    member = client_of(member_of("shop"))
    changes = [{"limit": {"kind": "active", "per": per, "max": 1, "order": "fair"}} for per in ("node", "namespace")]
    pools = [{}, {"pool": "main"}, {"pool": "shop:linux"}, {"pool": "mistyped"}]
    changes += [{"add_nodes": pool | {"count": count}} for pool in pools for count in (1, -1)]
    replies = [
        member.post(f"{API}/what-if/", {"source": name} | change, "application/json")
        for name in ("ci", "builds")
        for change in changes
    ]
    assert [leak for reply in replies for leak in leaks(reply.text)] == []
    assert {reply.json()["actual"]["count"] for reply in replies if reply.status_code == 200} == {1}
    theirs = {"source": "builds", "add_nodes": {"pool": f"{THEIRS}:linux", "count": 1}}
    assert member.post(f"{API}/what-if/", theirs, "application/json").status_code == 400


def test_another_teams_exact_names_find_nothing(db):
    two_teams()
    member = client_of(member_of("shop", logs=True))
    for name in ("waits", "work", "failures", "submissions"):
        for text in (f"{MARK}-crash", f"{MARK}-queued", f"{MARK}-4", f"http://nomad/ui/jobs/{MARK}-crash@{THEIRS}"):
            assert member.get(f"{API}/{name}/", {"q": text}).json()["results"] == [], (name, text)
    for name in ("waits", "work", "allocations", "failures", "boosts"):
        assert member.get(f"{API}/{name}/", {"namespace": THEIRS}).json()["results"] == [], name
    assert member.get(f"{API}/delays/", {"namespace": THEIRS}).json()["total"]["count"] == 0


def test_an_operator_meets_what_was_planted(db, operator):
    two_teams()
    room = WaitRecord.objects.get(work__job="room")
    failure, node = FailureRecord.objects.get(namespace="shop"), NodeRecord.objects.get()
    paths = ["/", "/limits/", "/alerts/", "/failures/?q=password", "/delays/", "/metrics", f"/work/{room.work_id}/"]
    paths += [failure.get_absolute_url(), node.get_absolute_url(), f"{API}/waits/{room.pk}/"]
    paths += [f"{API}/{name}/" for name in ("delays", "demand", "sources", "boosts", "deliveries", "silences")]
    assert [path for path in paths if not leaks(text_of(operator.get(path)))] == []
    assert THEIRS in operator.get("/").text


@pytest.mark.slow
@pytest.mark.one_database
def test_every_admin_view_checks_its_permission(db):
    """Only operators are staff, so this stands for a flag that was set by hand."""
    two_teams()
    ann = member_of("shop")
    User.objects.filter(pk=ann.pk).update(is_staff=True)
    client, wrong = client_of(ann), []
    own_pages = {"/admin/", "/admin/jsi18n/", "/admin/password_change/", "/admin/password_change/done/"}
    for path, view in routes(get_resolver().url_patterns):
        if not path.startswith("/admin/") or path in ("/admin/login/", "/admin/logout/"):
            continue
        model = getattr(getattr(view, "model_admin", None), "model", None)
        address = path.replace("ID", str(getattr(model and model.objects.first(), "pk", 1)))
        for reply in client.get(address), client.post(address):
            # Django redirects its old addresses of objects, and the ones of rows that do not exist.
            elsewhere = reply.status_code == 302 and reply.url in (f"{address}change/", "/admin/")
            if not (is_refusal(reply) or elsewhere or reply.status_code in (404, 405) or path in own_pages):
                wrong.append((address, reply.status_code))
    assert wrong == []
