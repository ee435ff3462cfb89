"""The format `alertmanager`, against a real Alertmanager."""

import time

import pytest
from django.db.models import F

from dashboard.access.models import Team
from dashboard.alerts import alertmanager as entries
from dashboard.alerts import dispatcher, keep_alive, operator_actions, outbox, withholding
from dashboard.alerts.models import AlertRule, Delivery, Silence
from dashboard.ingest import ingest
from dashboard.ledger.deletion import delete_source
from dashboard.ledger.models import Source
from tests.support.alertmanager import Alertmanager
from tests.support.alerts import evaluate, rule, webhook
from tests.support.facts import key, queue
from tests.support.programs import eventually


@pytest.fixture
def router(receiver, tmp_path):
    with Alertmanager(tmp_path, receiver.url) as router:
        yield router


@pytest.fixture
def routed(hook, router, monkeypatch):
    monkeypatch.setattr(withholding, "APPLIED_WITHIN", 0)
    monkeypatch.setattr("dashboard.alerts.evaluation.REDESCRIBE_AFTER", 0)
    return webhook(router.url, format="alertmanager")


def check():
    evaluate()
    keep_alive.queue_due()
    dispatcher.deliver()


def half_a_minute_later():
    Delivery.objects.update(attempted_at=F("attempted_at") - 40, due_at=F("due_at") - 40)
    check()


def waits(source, at, **copies):
    ingest(source.pk, [queue(at, count, work=key(f"{name}-job", namespace=name)) for name, count in copies.items()])
    check()


def silence(**terms):
    return Silence.objects.create(expires_at="2100-01-01T00:00Z", **terms)


@pytest.mark.parametrize("group_by", [[], ["namespace"], ["namespace", "job"]])
def test_each_namespace_is_routed_kept_alive_and_resolved(routed, router, receiver, source, group_by):
    rule("wait_age", 1, routed, group_by=group_by)
    waits(source, 0, pay=2)
    first = router.by_namespace()["pay"]
    labels = {
        "alertname": "wait_age rule",
        "kind": "wait_age",
        "source": "ci",
        "reason": "capacity",
        "namespace": "pay",
    }
    assert first["labels"].items() >= labels.items()
    assert first["labels"].get("job") == ("pay-job" if "job" in group_by else None)
    assert first["annotations"]["work"] == "pay-job g"
    assert "/work/" in first["generatorURL"]

    AlertRule.objects.update(name="renamed")
    waits(source, 1, pay=3, shop=1)
    rows = Delivery.objects.count()
    half_a_minute_later()
    now = router.by_namespace()
    assert now.keys() == {"pay", "shop"}
    assert (now["pay"]["fingerprint"], now["pay"]["startsAt"]) == (first["fingerprint"], first["startsAt"])
    assert now["pay"]["endsAt"] > first["endsAt"]
    assert "shop" not in str(now["pay"])
    assert Delivery.objects.count() == rows

    eventually(lambda: receiver.at("/payments"))
    waits(source, 2, pay=0)
    assert router.by_namespace().keys() == {"shop"}
    eventually(lambda: receiver.at("/payments")[-1].json["status"] == "resolved")
    waits(source, 3, shop=0)
    half_a_minute_later()
    assert router.firing() == []
    assert set(Delivery.objects.values_list("state", flat=True)) == {"delivered"}


def test_without_keep_alives_the_lease_ends_and_with_them_a_restart_loses_nothing(routed, router, source, monkeypatch):
    rule("wait_age", 1, routed)
    with monkeypatch.context() as short:
        short.setattr(entries, "LEASE", 1)
        waits(source, 0, pay=1)
    eventually(lambda: router.firing() == [])
    half_a_minute_later()
    [before] = router.firing()
    router.stop()
    router.start()
    Source.objects.update(stale_after=5, last_heard_at=1)
    check()
    assert router.firing() == []
    half_a_minute_later()
    [after] = router.firing()
    assert (after["fingerprint"], after["annotations"]["stale"]) == (before["fingerprint"], "true")


def test_trouble_that_goes_and_comes_back_in_an_outage_is_firing_after_it(routed, router, source):
    rule("wait_age", 1, routed, group_by=["namespace"])
    waits(source, 0, pay=1, shop=1)
    before = router.by_namespace()["pay"]
    router.stop()
    half_a_minute_later()
    waits(source, 1, pay=0, shop=0)
    waits(source, 2, pay=1)
    for _ in range(6):
        half_a_minute_later()
    assert not outbox.pending().filter(due_at__gt=time.time() + 40).exists()
    assert Delivery.objects.latest("pk").attempts == 0
    router.start()
    half_a_minute_later()
    assert [alert["fingerprint"] for alert in router.firing()] == [before["fingerprint"]]
    assert not outbox.pending().exists()


@pytest.mark.parametrize("group_by", [[], ["namespace"]])
def test_a_silence_keeps_back_news_and_resolves_nothing(routed, router, source, group_by):
    rule("wait_age", 1, routed, group_by=group_by)
    waits(source, 0, pay=1)
    Delivery.objects.update(attempted_at=0)
    keep_alive.queue_due()  # The silence begins while a keep-alive is queued.
    everything, _ = silence(), silence(namespace="shop")
    waits(source, 1, shop=1, web=1)
    ends = router.by_namespace()["pay"]["endsAt"]
    half_a_minute_later()
    [kept] = router.firing()
    assert (kept["annotations"]["silenced"], kept["endsAt"] > ends) == ("true", True)
    everything.delete()
    check()
    assert router.by_namespace().keys() == {"pay", "web"}
    silence()
    waits(source, 2, pay=0, web=0)
    assert router.firing() == []


def test_a_silenced_card_says_if_alertmanager_still_has_it(routed, source, operator):
    rule("wait_age", 1, routed, group_by=["namespace"])
    waits(source, 0, pay=1)
    silence()
    waits(source, 1, shop=1)
    page = operator.get("/alerts/").text
    assert (page.count('class="silenced"'), page.count("silence it in Alertmanager too")) == (2, 1)


@pytest.mark.parametrize("removed", ["rule", "source"])
def test_deleting_the_rule_or_the_source_resolves_it(routed, router, source, removed):
    made = rule("wait_age", 1, routed)
    waits(source, 0, pay=1, shop=1)
    assert len(router.firing()) == 2
    made.delete() if removed == "rule" else delete_source(source.pk)
    half_a_minute_later()
    assert router.firing() == []


def test_a_teams_webhook_is_sent_only_what_it_is_granted_now(routed, router, source):
    routed.team = Team.objects.create(name="payments")
    routed.save()
    for name in ("pay", "old"):
        routed.team.grants.create(namespace=name)
    rule("wait_age", 1, routed)
    waits(source, 0, pay=1, old=1, shop=1)
    assert router.by_namespace().keys() == {"pay", "old"}
    routed.team.grants.filter(namespace="old").delete()
    router.stop()
    router.start()
    half_a_minute_later()
    assert router.by_namespace().keys() == {"pay"}
    waits(source, 1, pay=0)
    half_a_minute_later()
    assert router.firing() == []
    assert "shop" not in str(list(Delivery.objects.values()))


def test_odd_names_rules_of_one_name_a_stale_source_and_a_test_are_all_accepted(routed, router, source):
    odd = 'a "b" {{ .X }}\n\x1b[31mé'
    for _ in range(2):
        rule("queue_depth", 0, routed)
    waits(source, 0, **{odd: 1})
    assert [alert["labels"]["namespace"] for alert in router.firing()] == [odd, odd]
    assert all(text.isprintable() for text in router.firing()[0]["annotations"].values())
    rule("source_stale", 0, routed)
    Source.objects.update(stale_after=5, last_heard_at=1)
    outbox.post_test(routed)
    check()
    names = sorted(alert["labels"]["alertname"] for alert in router.firing())
    assert names == ["Test", "queue_depth rule", "queue_depth rule", "source_stale rule"]


def test_a_backlog_in_the_wrong_format_is_written_again(routed, router, source):
    routed.format, routed.url = "standard", router.url + "/api/v2/alerts"
    routed.save()
    rule("wait_age", 1, routed, group_by=["namespace"])
    waits(source, 0, pay=1, shop=1)
    waits(source, 1, shop=0)
    assert Delivery.objects.earliest("pk").status == 400
    routed.format = "alertmanager"
    operator_actions.save_webhook(routed, "ann")
    check()
    assert router.by_namespace().keys() == {"pay"}
    assert not outbox.pending().exists()


def test_resending_an_old_message_revives_no_namespace(routed, router, source):
    rule("wait_age", 1, routed)
    waits(source, 0, pay=1, shop=1)
    waits(source, 1, shop=0)
    half_a_minute_later()
    outbox.resend(Delivery.objects.earliest("pk"))
    check()
    assert router.by_namespace().keys() == {"pay"}


@pytest.mark.slow
@pytest.mark.one_database
def test_a_restarted_whywait_goes_on_keeping_it_alive(product, router):
    product.env["WHYWAIT_WEBHOOK_ALLOW"] = "127.0.0.1"
    product.start()
    made = product.api.post("webhooks/", json={"name": "router", "format": "alertmanager", "url": router.url}).json()
    product.api.post(
        "alert-rules/", json={"name": "Stuck", "kind": "wait_age", "threshold": 1, "webhooks": [made["id"]]}
    )
    events, work = product.client(product.token("ingest", source="ci")), {"namespace": "pay", "job": "a", "name": "b"}
    events.post("events/", json=[work | {"type": "work.waiting", "time": time.time() - 5}]).raise_for_status()
    [before] = eventually(router.firing)
    eventually(lambda: product.rows("deliveries", state="delivered"))
    product.server.kill()
    product.server.wait()
    product.python("from dashboard.alerts.models import Delivery; Delivery.objects.update(attempted_at=1)")
    product.start()
    [after] = eventually(lambda: [a for a in router.firing() if a["endsAt"] > before["endsAt"]])
    assert after["fingerprint"] == before["fingerprint"]
    events.post("events/", json=[work | {"type": "work.ended", "time": time.time()}]).raise_for_status()
    eventually(lambda: router.firing() == [])
