"""Alerts through the product's real processes."""

import time

import pytest
import standardwebhooks
from playwright.sync_api import expect

from tests.support.browser import signed_in
from tests.support.programs import eventually
from tests.support.receiver import hang
from tests.support.redis import Redis

REASONS = ["capacity", "port", "constraint"]


def set_up(product, receiver):
    """Returns the webhook's secret, and a function that states an event about three jobs."""
    events = product.client(product.token("ingest", source="ci"))
    hook = product.api.post("webhooks/", json={"name": "ops", "url": f"{receiver.url}/"}).raise_for_status().json()
    rule = {"name": "Stuck", "kind": "wait_age", "threshold": 0, "hold_for": 0, "webhooks": [hook["id"]]}
    product.api.post("alert-rules/", json=rule).raise_for_status()

    def state(event, reasons=REASONS):
        body = [{"type": event, "time": time.time(), "job": job, "name": "1", "reason": job} for job in reasons]
        events.post("events/", json=body).raise_for_status()

    return hook["secret"], state


def assert_all_arrive(product, receiver, secret):
    eventually(lambda: [row["state"] for row in product.rows("deliveries")] == ["delivered"] * 6, 90)
    for reason in REASONS:
        heard = [message for message in receiver.heard if message.json["data"]["reason"] == reason]
        types = [standardwebhooks.Webhook(secret).verify(message.body, message.headers)["type"] for message in heard]
        assert len(heard) > 2
        assert types == sorted(types)
        assert len({message.id for message in heard}) == len(set(types)) == 2


@pytest.mark.slow
def test_every_alert_arrives_though_the_worker_is_killed_and_redis_emptied(product, receiver, tmp_path):
    with Redis(tmp_path) as redis:
        product.env |= {"REDIS_URL": redis.url, "WHYWAIT_WEBHOOK_ALLOW": "127.0.0.1"}
        product.start(role="web")
        defaults = product.rows("alert-rules")
        assert len({rule["kind"] for rule in defaults}) == 6
        assert {rule["kind"] for rule in defaults if rule["group_by"]} == {"wait_age", "queue_depth", "failures"}
        assert not any(rule["webhooks"] for rule in defaults)
        worker = product.spawn("worker")
        product.spawn("beat")
        receiver.behaviours["/"] = hang
        secret, state = set_up(product, receiver)
        state("work.waiting")
        eventually(lambda: len(receiver.heard) >= 3, 90)
        product.stop(worker, kill=True)
        redis.empty()
        receiver.behaviours.clear()
        state("work.ended")
        product.spawn("worker")
        product.spawn("worker")
        assert_all_arrive(product, receiver, secret)


@pytest.mark.slow
def test_up_stops_in_mid_delivery_and_carries_on_when_started_again(product, receiver):
    product.env["WHYWAIT_WEBHOOK_ALLOW"] = "127.0.0.0/8"
    product.start()
    receiver.behaviours["/"] = hang
    secret, state = set_up(product, receiver)
    state("work.waiting")
    eventually(lambda: len(receiver.heard) >= 3)
    assert product.stop() == 0
    receiver.behaviours.clear()
    product.start()
    state("work.ended")
    assert_all_arrive(product, receiver, secret)
    assert "Traceback" not in product.log.read_text()


@pytest.mark.one_database
def test_the_page_follows_an_alert_from_firing_through_a_silence_to_resolved(product, receiver, browser):
    product.start(WHYWAIT_WEBHOOK_ALLOW="127.0.0.1")
    _, state = set_up(product, receiver)
    page = signed_in(browser, product, "/alerts/")
    expect(page.get_by_text("Nothing is firing")).to_be_visible()
    state("work.waiting", ["capacity"])
    expect(page.locator("#firing .firing")).to_contain_text("Waiting for worker capacity")
    expect(page.locator("#deliveries")).to_contain_text("delivered")
    page.get_by_role("button", name="Silence for 1 h").dblclick()
    expect(page.locator("#firing .silenced")).to_be_visible()
    page.get_by_text("End now").click()
    expect(page.locator("#firing .firing")).to_be_visible()
    state("work.ended", ["capacity"])
    expect(page.locator("#resolved")).to_contain_text("Cleared after")
    assert page.errors == []
