import ssl

import pytest
import standardwebhooks

from dashboard.alerts import dispatcher, outbox, sending
from dashboard.alerts.models import Delivery, Webhook
from tests.support.alerts import webhook
from tests.support.receiver import Receiver, certificate_for

JSON = "application/json"
HEADERS = {"Authorization": "Bearer hush-1", "user-agent": "hush-2 ${HOME} {x} %0d%0a"}
FORM = {"name": "ops", "url": "https://hooks.example/a", "format": "standard", "enabled": "on"}


def test_headers_reach_an_https_receiver_and_are_shown_nowhere(api, operator, receiver, tmp_path, monkeypatch):
    pem = certificate_for("localhost", tmp_path / "receiver.pem")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    monkeypatch.setattr(sending, "tls", sending.tls.__wrapped__)
    with Receiver(context) as secure:
        given = {"name": "ops", "url": f"https://localhost:{secure.server_port}/in", "headers": HEADERS}
        made = api.post("/api/v1/webhooks/", given, JSON).json()
        api.post(f"/api/v1/webhooks/{made['id']}/test/")
        dispatcher.deliver()
        assert "certificate verify failed" in Delivery.objects.get().error
        assert secure.heard == []
        monkeypatch.setenv("SSL_CERT_FILE", str(pem))
        api.post(f"/api/v1/webhooks/{made['id']}/test/")
        dispatcher.deliver()
    [message] = secure.heard
    assert {name: message.headers[name.lower()] for name in HEADERS} == HEADERS
    assert standardwebhooks.Webhook(made["secret"]).verify(message.body, message.headers)["data"]["test"]
    shown = [api.get(f"/api/v1/{path}").text for path in ("webhooks/", "deliveries/", "configuration/")]
    shown += [operator.get(path).text for path in ("/alerts/", f"/admin/alerts/webhook/{made['id']}/change/")]
    assert "hush" not in str([made, shown, Webhook.objects.values().get(), *Delivery.objects.values()])


@pytest.mark.one_database
def test_bad_headers_are_refused_without_repeating_their_values(api):
    for headers in [
        *({"X": f"hush{sign}Y: b"} for sign in ("\r\n", "\n", "\r", "\0", "\x7f", "é", "\u2028", "\ud800")),
        *({name: "hush"} for name in ("", "a b", "a:b", "a\n", "é", "x" * 101, "Host", "Content-LENGTH", "webhook-id")),
        *({"X": value} for value in ("", None, ["hush"], {"a": "hush"}, "hush" * 2001)),
        {"X": "hush", "x": "hush"},
        {f"X-{n}": "hush" for n in range(21)},
        ["X: hush"],
        "X: hush",
    ]:
        reply = api.post("/api/v1/webhooks/", {"name": "x", "url": FORM["url"], "headers": headers}, JSON)
        assert reply.status_code == 400, headers
        assert "hush" not in reply.text
    both = {"name": "x", "url": "https://ann:pw@hooks.example/", "headers": HEADERS}
    assert "either an Authorization header" in api.post("/api/v1/webhooks/", both, JSON).text
    assert not Webhook.objects.exists()


def test_the_api_keeps_headers_unless_they_are_given_or_would_go_to_another_host(api):
    route = f"/api/v1/webhooks/{webhook(headers=HEADERS).pk}/"
    assert api.put(route, {"name": "new", "url": "https://hooks.example/b"}, JSON).status_code == 200
    assert "Give the headers again" in api.patch(route, {"url": "https://other.example/"}, JSON).json()["headers"][0]
    assert Webhook.objects.get().headers == HEADERS
    api.patch(route, {"url": "https://other.example/", "headers": {"X": "1"}}, JSON)
    assert Webhook.objects.get().headers == {"X": "1"}
    api.patch(route, {"headers": {}}, JSON)
    assert Webhook.objects.get().sealed_headers == ""


def test_the_admin_sets_keeps_and_removes_headers(operator):
    assert "Line 2 has no colon" in operator.post("/admin/alerts/webhook/add/", FORM | {"headers": "A: 1\nB"}).text
    operator.post("/admin/alerts/webhook/add/", FORM | {"headers": "X-Key:  a: b \r\n\r\nX-Org:1\r\n"})
    page = f"/admin/alerts/webhook/{Webhook.objects.get().pk}/change/"
    assert "Stored: X-Key, X-Org." in operator.get(page).text
    assert operator.post(page, FORM).status_code == 302
    assert "Give the headers again" in operator.post(page, FORM | {"url": "http://hooks.example/a"}).text
    assert Webhook.objects.get().headers == {"X-Key": "a: b", "X-Org": "1"}
    operator.post(page, FORM | {"remove_headers": "on"})
    assert Webhook.objects.get().headers == {}


def test_nothing_is_sent_without_headers_that_cannot_be_decrypted(db, receiver, settings):
    hook = webhook(receiver.url, headers=HEADERS)
    settings.SECRET_KEY = "another"
    hook.url = receiver.url
    hook.new_secret()
    hook.save()
    outbox.post_test(hook)
    dispatcher.deliver()
    assert (Delivery.objects.get().error, receiver.heard) == (sending.UNREADABLE_HEADERS, [])
