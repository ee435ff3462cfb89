import pytest

from dashboard.alerts.models import Delivery
from dashboard.ingest import ingest
from dashboard.ledger.models import Source
from tests.support.alerts import evaluate, rule, webhook
from tests.support.facts import queue

RULE = {"name": "r", "kind": "wait_age", "threshold": 5}
URL = "https://user:pw@hooks.example/T0/key"


def call(method, route, body=None):
    return method(f"/api/v1/{route}", body, content_type="application/json")


def rows(client, route):
    return client.get(f"/api/v1/{route}").json()["results"]


def test_a_webhook_shows_its_secret_once_and_its_url_only_to_admins(api, client_with):
    made = call(api.post, "webhooks/", {"name": "ops", "url": URL}).json()
    assert made.pop("secret").startswith("whsec_")
    assert (made["url"], made["format"]) == (URL, "standard")
    assert rows(api, "webhooks/") == [made]
    assert rows(client_with("read"), "webhooks/") == [made | {"url": "https://hooks.example"}]
    route = f"webhooks/{made['id']}/"
    assert call(api.post, f"{route}rotate/").json()["secret"].startswith("whsec_")
    assert call(api.patch, route, {"url": "https://b.example/"}).json()["url"] == "https://b.example/"
    assert "WHYWAIT_WEBHOOK_ALLOW" in call(api.patch, route, {"url": "http://10.0.0.1/"}).text
    assert call(api.delete, route).status_code == 204


def test_a_rule_is_made_changed_and_deleted(api, source):
    hook = webhook()
    made = call(api.post, "alert-rules/", RULE | {"webhooks": [hook.pk], "source": "ci", "job": None}).json()
    assert made.items() >= {"hold_for": 0, "webhooks": [hook.pk], "source": "ci", "enabled": True}.items()
    route = f"alert-rules/{made['id']}/"
    assert call(api.patch, route, {"reason": "port"}).json() == made | {"reason": "port"}
    assert "reason" in call(api.patch, route, {"kind": "source_stale"}).json()
    assert call(api.delete, route).status_code == 204


@pytest.mark.parametrize(
    ("route", "field", "value"),
    [
        *(("alert-rules/", "threshold", value) for value in (-1, "nan", "inf", 1e300, None, [])),
        *(("alert-rules/", "source", value) for value in ("nowhere", "\0", {})),
        *(("alert-rules/", "webhooks", value) for value in ([999], [10**19], [None], ["x"], 1)),
        ("alert-rules/", "hold_for", "nan"),
        ("alert-rules/", "kind", "other"),
        ("alert-rules/", "job", "\0"),
        ("alert-rules/", "repeat_every", 0),
        *(("silences/", "expires_at", value) for value in ("2001-01-01T00:00:00Z", "9999-12-31T23:59:59-23:00", "x")),
        ("silences/", "expires_at", "9999-12-31T23:59:59.999999Z"),
        ("silences/", "duration", 10**18),
    ],
)
def test_a_bad_value_is_refused_by_name(api, route, field, value):
    response = call(api.post, route, (RULE if route == "alert-rules/" else {}) | {field: value})
    assert (response.status_code, list(response.json())) == (400, [field])


def test_a_misspelt_filter_does_not_silence_everything(api):
    assert "no such field" in call(api.post, "silences/", {"jobs": "a", "duration": 600}).json()["jobs"][0]
    assert rows(api, "silences/") == []


def test_a_silence_needs_an_end_and_can_be_ended_early(api):
    assert call(api.post, "silences/", {"job": "a"}).status_code == 400
    made = call(api.post, "silences/", {"job": "a", "duration": 600}).json()
    assert rows(api, "silences/?active=true") == [made]
    call(api.patch, f"silences/{made['id']}/", {"expires_at": "2001-01-01T00:00:00Z"})
    assert rows(api, "silences/?active=true") == []


def test_alerts_and_deliveries_show_each_token_what_it_may_see(api, client_with, source):
    made = rule("wait_age", 1, webhook())
    ingest(source.pk, [queue(0)])
    evaluate()
    [alert] = rows(api, f"alerts/?state=firing&source=ci&rule={made.pk}")
    assert (alert["reason"], alert["node"], alert["examples"][0]["url"]) == ("capacity", None, alert["url"])
    assert rows(api, "alerts/?state=resolved") == []
    bound = client_with("admin", source=Source.objects.create(name="other", kind="pushed"))
    assert rows(bound, "alerts/") == []
    for route in ("webhooks", "alert-rules", "silences", "deliveries"):
        assert bound.get(f"/api/v1/{route}/").status_code == 403
    Delivery.objects.update(state="failed", reply="private")
    reader = client_with("read")
    assert [rows(client, f"deliveries/?alert={alert['id']}")[0]["reply"] for client in (api, reader)] == [
        "private",
        None,
    ]
    delivery = Delivery.objects.get()
    for route in (f"deliveries/{delivery.pk}/resend/", f"webhooks/{delivery.webhook_id}/test/"):
        assert call(reader.post, route).status_code == 403
        assert call(api.post, route).json()["state"] == "pending"
