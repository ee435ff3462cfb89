"""A webhook that fails, and its mending."""

import time
from collections import Counter

import pytest

from dashboard.alerts import dispatcher, outbox
from dashboard.alerts.models import Delivery, Webhook
from dashboard.ingest import ingest
from tests.support.alerts import evaluate, rule, silence, webhook
from tests.support.facts import queue
from tests.support.receiver import answer


@pytest.fixture
def ops(hook, receiver):
    hook.url = receiver.url + "/typo"
    hook.save()
    receiver.behaviours["/typo"] = answer(404)
    rule("wait_age", 1, hook)
    return hook


def come_and_go(source, times, start=0):
    for second in range(start, start + 2 * times):
        ingest(source.pk, [queue(second, 1 - second % 2)])
        evaluate()


def change(api, hook, **fields):
    return api.patch(f"/api/v1/webhooks/{hook.pk}/", fields, "application/json")


def test_a_failing_webhook_is_shown_however_many_other_deliveries_follow(ops, source, receiver, api, operator):
    assert api.get(f"/api/v1/webhooks/{ops.pk}/").json()["health"] == "untried"
    come_and_go(source, 1)
    other = webhook(receiver.url, "other")
    for _ in range(11):
        outbox.post_test(other)
    dispatcher.deliver()
    page, listed = operator.get("/alerts/").text, operator.get("/admin/alerts/webhook/").text
    assert "ops is failing" in page
    assert "other is failing" not in page
    assert "HTTP 404. 2 messages wait." in page
    assert "HTTP 404. 2 messages wait." in listed
    assert listed.count("Failing, last at") == listed.count("Working, last at") == 1
    rows = api.get("/api/v1/webhooks/").json()["results"]
    health = {row["name"]: (row["health"], row["error"], row["waiting"]) for row in rows}
    assert health == {"ops": ("failing", "HTTP 404", 2), "other": ("working", "", 0)}
    change(api, ops, url=receiver.url)
    dispatcher.deliver()
    assert "is failing" not in operator.get("/alerts/").text


@pytest.mark.parametrize("through", ["api", "admin"])
def test_a_corrected_url_gets_its_backlog_in_order_before_anything_newer(ops, source, receiver, api, operator, through):
    come_and_go(source, 3)
    dispatcher.deliver()
    outbox.pending().update(due_at=time.time() + 7200)
    if through == "api":
        change(api, ops, url=receiver.url)
    else:
        form = {"name": "ops", "url": receiver.url, "format": "standard", "enabled": "on"}
        operator.post(f"/admin/alerts/webhook/{ops.pk}/change/", form | {"rules": ops.rules.get().pk})
    come_and_go(source, 1, start=6)
    assert outbox.next_in_line(time.time()).get() == Delivery.objects.earliest("pk")
    dispatcher.deliver()
    assert [m.id for m in receiver.at("/")] == [delivery.message_id for delivery in Delivery.objects.order_by("pk")]
    assert len(receiver.at("/")) == 8


def test_a_message_that_is_always_refused_does_not_block_the_backlog(ops, source, receiver, api):
    come_and_go(source, 2)
    refused = Delivery.objects.earliest("pk").message_id
    receiver.behaviours["/"] = lambda request: answer(500 if request.headers["webhook-id"] == refused else 200)(request)
    change(api, ops, url=receiver.url)
    dispatcher.deliver()
    states = list(Delivery.objects.order_by("pk").values_list("state", flat=True))
    assert states == ["pending", "pending", "delivered", "delivered"]


def test_an_attempt_at_the_old_url_does_not_put_off_the_retry(ops, source, receiver, api):
    come_and_go(source, 1)
    [under_way] = outbox.claim(Counter())
    change(api, ops, url=receiver.url)
    outbox.record(under_way, outbox.AttemptResult(410, retry_after=3600))
    assert outbox.next_in_line(time.time() + outbox.CLAIM + 1).get() == under_way


def test_alerts_that_come_and_go_after_a_410_are_counted_and_sent_later(ops, source, receiver, api, viewer):
    receiver.behaviours["/typo"] = answer(410)
    come_and_go(source, 1)
    dispatcher.deliver()
    come_and_go(source, 2, start=2)
    page = viewer.get("/alerts/").text
    assert "ops is turned off" in page
    assert "6 messages wait." in page
    outbox.pending().update(give_up_at=0)
    receiver.behaviours.clear()
    change(api, ops, enabled=True)
    assert not outbox.pending().filter(give_up_at__lt=time.time()).exists()
    dispatcher.deliver()
    assert [message.json["type"] for message in receiver.heard[1:]] == ["alert.firing", "alert.resolved"] * 3


def test_a_webhook_whose_address_is_no_longer_allowed_can_be_turned_off(ops, settings, api, operator):
    settings.WEBHOOK_ALLOW = []
    form, route = {"name": "ops", "url": ops.url, "format": "standard"}, f"/api/v1/webhooks/{ops.pk}/"
    for turn_off in (
        lambda: change(api, ops, enabled=False),
        lambda: api.put(route, form | {"enabled": False}, "application/json"),
        lambda: operator.post(f"/admin/alerts/webhook/{ops.pk}/change/", form),
    ):
        Webhook.objects.update(enabled=True)
        turn_off()
        assert not Webhook.objects.get().enabled
    assert "WHYWAIT_WEBHOOK_ALLOW" in change(api, ops, url=ops.url + "2").text


def test_a_silence_does_not_hide_why_a_webhook_fails(ops, source, api):
    ingest(source.pk, [queue(0)])
    evaluate()
    dispatcher.deliver()
    silence()
    evaluate()
    assert api.get(f"/api/v1/webhooks/{ops.pk}/").json()["error"] == "HTTP 404"
    [row] = api.get("/api/v1/deliveries/").json()["results"]
    assert (row["state"], row["error"]) == ("withheld", "Not sent, because its alert was silenced.")
