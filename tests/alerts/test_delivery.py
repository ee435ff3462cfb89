import os
import re
import ssl
import subprocess
import sys
import time
from collections import Counter
from ipaddress import ip_address

import pytest
import standardwebhooks
from django.utils.http import http_date

from dashboard.alerts import addresses, dispatcher, outbox, sending
from dashboard.alerts.models import Delivery, Webhook
from dashboard.ingest import ingest
from tests.support.alerts import evaluate, rule, webhook
from tests.support.facts import key, queue
from tests.support.programs import ROOT, eventually, free_port
from tests.support.receiver import Receiver, answer, certificate_for, endless, hang


@pytest.fixture
def fire(source, hook, receiver):
    """Queues a firing message for a webhook at each path of the receiver."""

    def fire(*paths):
        webhooks = [webhook(receiver.url + path) for path in paths]
        rule("wait_age", 1, *webhooks)
        ingest(source.pk, [queue(0, work=key("büild"))])
        evaluate()
        return webhooks

    return fire


def resolve(source):
    ingest(source.pk, [queue(1, 0, work=key("büild"))])
    evaluate()


def carry():
    """Makes every attempt that is due, and returns the first delivery as it then stands."""
    dispatcher.deliver()
    return Delivery.objects.earliest("pk")


def hurry():
    outbox.pending().update(due_at=0)


def verify(secret, message):
    return standardwebhooks.Webhook(secret).verify(message.body, message.headers)


def test_a_message_verifies_with_the_reference_library_across_a_rotation(fire, receiver, source):
    [hook] = fire("/")
    [old] = hook.secrets
    new = hook.new_secret()
    hook.save()
    assert (carry().state, carry().reply) == ("delivered", "ok")
    assert verify(old, receiver.heard[0])["type"] == verify(new, receiver.heard[0])["type"] == "alert.firing"
    Webhook.objects.update(rotated_at=time.time() - 86401)
    resolve(source)
    carry()
    assert verify(new, receiver.heard[1])["type"] == "alert.resolved"
    with pytest.raises(standardwebhooks.WebhookVerificationError):
        verify(old, receiver.heard[1])


def test_retries_keep_their_id_and_hold_back_only_their_own_alert(fire, receiver, source):
    receiver.behaviours["/"] = answer(500, b"broken\0\xff")
    fire("/")
    resolve(source)
    first = carry()
    assert (first.state, first.status, first.reply) == ("pending", 500, "broken \ufffd")
    receiver.behaviours.clear()
    Delivery.objects.filter(pk=first.pk).update(due_at=time.time() + 3600)
    ingest(source.pk, [queue(0, reason="port")])
    evaluate()
    carry()
    hurry()
    carry()
    heard = [(message.json["data"]["reason"], message.json["data"]["state"]) for message in receiver.heard]
    assert heard == [("capacity", "firing"), ("port", "firing"), ("capacity", "firing"), ("capacity", "resolved")]
    assert receiver.heard[0].id == receiver.heard[2].id == first.message_id
    assert len({message.id for message in receiver.heard}) == 3


def test_retries_back_off_with_jitter_and_end_after_three_days(fire, receiver):
    receiver.behaviours["/"] = answer(503)
    fire("/")
    pauses = []
    for _ in range(9):
        hurry()
        delivery = carry()
        pauses.append(delivery.due_at - delivery.attempted_at)
    assert pauses[0] < 5
    assert pauses[0] + pauses[1] < 50
    assert pauses[:8] == sorted(pauses[:8])
    assert abs(pauses[7] - pauses[8]) > 0.001
    assert delivery.give_up_at == pytest.approx(delivery.created_at + 3 * 86400, abs=60)
    Delivery.objects.update(give_up_at=0, due_at=0)
    assert carry().state == "failed"


@pytest.mark.parametrize(
    ("header", "least", "most"),
    [("120", 119, 121), (None, 3000, 3601), ("9" * 400, 86399, 86401), ("soon", 0, 5), ("-5", 0, 5)],
)
def test_retry_after_is_heeded(fire, receiver, header, least, most):
    receiver.behaviours["/"] = answer(429, Retry_After=header or http_date(time.time() + 3600))
    fire("/")
    delivery = carry()
    assert least < delivery.due_at - delivery.attempted_at < most


def test_a_410_turns_the_webhook_off_until_an_operator_turns_it_on(fire, receiver, source):
    receiver.behaviours["/"] = answer(410)
    [hook] = fire("/")
    resolve(source)
    assert (carry().status, carry().next_attempt_at) == (410, None)
    hook.refresh_from_db()
    assert (hook.enabled, bool(hook.gone_at), len(receiver.heard)) == (False, True, 1)
    receiver.behaviours.clear()
    hook.enabled = True
    hook.save()
    Delivery.objects.update(due_at=0)
    carry()
    assert hook.gone_at is None
    assert [message.json["type"] for message in receiver.heard[1:]] == ["alert.firing", "alert.resolved"]


def test_redirects_and_proxies_are_not_used(fire, receiver, monkeypatch):
    with Receiver() as elsewhere:
        monkeypatch.delenv("no_proxy")
        monkeypatch.delenv("NO_PROXY", raising=False)
        monkeypatch.setenv("http_proxy", elsewhere.url)
        receiver.behaviours["/"] = answer(307, Location=elsewhere.url)
        fire("/")
        assert carry().error == "HTTP 307: redirects are not followed."
        assert elsewhere.heard == []


def test_a_refused_address_is_tried_again_once_it_is_allowed(fire, receiver, settings):
    fire("/")
    allowed, settings.WEBHOOK_ALLOW = settings.WEBHOOK_ALLOW, []
    assert "WHYWAIT_WEBHOOK_ALLOW" in carry().error
    assert receiver.heard == []
    settings.WEBHOOK_ALLOW = allowed
    hurry()
    assert carry().state == "delivered"


@pytest.mark.parametrize(
    ("behaviour", "state", "error"),
    [
        (hang, "pending", "No answer within 2 s."),
        (endless(b"HTTP/1.1 200 OK\r\nX: ", b"x", 0.05), "pending", "No answer within 2 s."),
        (endless(b"HTTP/1.1 200 OK\r\n\r\n", b"x", 0.05), "delivered", ""),
        (endless(b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\n\r\n", b"x" * 65536), "delivered", ""),
        (lambda handler: None, "pending", "Server disconnected without sending a response."),
    ],
)
def test_an_attempt_ends_whatever_the_receiver_does(fire, receiver, monkeypatch, behaviour, state, error):
    monkeypatch.setattr(sending, "DEADLINE", 2)
    receiver.behaviours["/"] = behaviour
    fire("/")
    delivery = carry()
    assert (delivery.state, delivery.error) == (state, error)
    assert len(delivery.reply) <= 2048


def test_hanging_receivers_do_not_hold_up_a_healthy_one(transactional_db, fire, receiver, monkeypatch):
    monkeypatch.setattr(sending, "DEADLINE", 200)
    monkeypatch.setattr(outbox, "CLAIM", 200)
    receiver.behaviours["/hang"] = hang
    for hanging in fire(*["/hang"] * 30):
        for _ in range(5):
            outbox.post_test(hanging)
    dispatcher.wake()
    try:
        eventually(lambda: len(receiver.heard) == 30 * outbox.AT_ONCE_PER_WEBHOOK)
        healthy = outbox.post_test(webhook(receiver.url))
        eventually(Delivery.objects.filter(pk=healthy.pk, state="delivered").exists)
        assert Delivery.objects.exclude(attempts=0).count() == 1
    finally:
        Webhook.objects.update(enabled=False)
        receiver.closing.set()
        eventually(lambda: not dispatcher.running.locked())


def test_a_claim_is_exclusive_until_it_runs_out(fire):
    fire("/")
    [first] = outbox.claim(Counter())
    assert outbox.claim(Counter()) == []
    Delivery.objects.update(claimed_until=time.time() - 1)
    [second] = outbox.claim(Counter())
    outbox.record(second, sending.AttemptResult(200))
    outbox.record(first, sending.AttemptResult(500))
    assert Delivery.objects.get().state == "delivered"


def test_resending_an_old_firing_message_leaves_the_receiver_on_resolved(fire, receiver, source):
    fire("/")
    resolve(source)
    outbox.resend(carry())
    carry()
    assert [message.json["type"] for message in receiver.heard] == ["alert.firing", "alert.resolved"] * 2
    assert [message.id for message in receiver.heard[:2]] == [message.id for message in receiver.heard[2:]]


def test_another_secret_key_is_named_as_the_cause(fire, settings):
    fire("/")
    settings.SECRET_KEY = "another"
    assert "another secret key" in carry().error


def test_a_url_may_carry_a_password_and_a_test_is_tried_once(db, receiver):
    receiver.behaviours["/"] = answer(401)
    outbox.post_test(webhook(receiver.url.replace("//", "//ops:pw@")))
    assert carry().state == "failed"
    assert receiver.heard[0].headers["authorization"] == "Basic b3BzOnB3"
    assert receiver.heard[0].json["data"]["test"] is True


def test_tls_checks_the_name_and_a_dead_address_gives_way_to_the_next(db, receiver, tmp_path, monkeypatch):
    pem = certificate_for("hooks.test", tmp_path / "hooks.pem")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    monkeypatch.setenv("SSL_CERT_FILE", str(pem))
    monkeypatch.setattr(sending, "tls", sending.tls.__wrapped__)
    monkeypatch.setattr(addresses, "literal", lambda host: [])
    monkeypatch.setattr(addresses, "resolve", lambda host: [ip_address("127.0.0.2"), ip_address("127.0.0.1")])
    with Receiver(context) as secure:
        for name in ("hooks.test", "other.test"):
            outbox.post_test(webhook(f"https://{name}:{secure.server_port}/"))
        assert carry().state == "delivered"
    assert "Hostname mismatch" in Delivery.objects.latest("pk").error
    assert len(secure.heard) == 1


def test_the_documented_receiver_accepts_only_signed_messages(db, receiver):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/webhooks.md").read_text(), re.S)[1]
    port = free_port()
    known, unknown = (webhook(f"http://127.0.0.1:{port}/") for _ in range(2))

    def try_out(hook):
        delivery = outbox.post_test(hook)
        carry()
        delivery.refresh_from_db()
        return delivery

    assert try_out(known).error == "Connection refused."
    env = os.environ | {"WEBHOOK_SECRET": known.secrets[0]}
    with subprocess.Popen([sys.executable, "-c", code.replace("9000", str(port))], env=env) as process:
        try:
            assert eventually(lambda: try_out(known).status) == 204
            assert try_out(unknown).status == 401
        finally:
            process.kill()
