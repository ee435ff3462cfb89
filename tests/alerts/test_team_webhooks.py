import time
from collections import Counter

import pytest

from dashboard import facts
from dashboard.access.models import Grant, Team
from dashboard.alerts import groups, outbox, withholding
from dashboard.alerts.models import Delivery, Webhook
from dashboard.ingest import ingest
from dashboard.ledger.models import Source
from tests.support.alerts import evaluate, rule, sent, silence, stuck, webhook
from tests.support.facts import T, key, queue
from tests.support.teams import MARK, two_teams


def team_hook(*namespaces, name="shop", **more):
    team = Team.objects.create(name=name)
    Grant.objects.bulk_create(Grant(team=team, namespace=namespace) for namespace in namespaces)
    return webhook(name=name, team=team, **more)


def deliver():
    """Returns the bodies that would be sent now, and marks them delivered."""
    bodies = []
    while claimed := outbox.claim(Counter()):
        Delivery.objects.filter(pk__in=[row.pk for row in claimed]).update(state="delivered")
        bodies += [row.body for row in claimed]
    return bodies


def story(hook):
    return [(data["resolution"], [example["job"] for example in data["examples"]]) for data in sent(webhook=hook)]


@pytest.mark.parametrize("group_by", [[], ["namespace"], ["job"]])
def test_no_rule_tells_a_team_anything_of_another(db, group_by):
    two_teams()
    hooks = [team_hook("shop", name=format, format=format) for format in Webhook.Format.values]
    for kind in ("wait_age", "queue_depth", "failures", "node_starting", "node_limited"):
        rule(kind, 0, *hooks, group_by=group_by, window=86400, announce_every=1)
    evaluate(5)
    assert {data["kind"] for data in sent(webhook=hooks[0])} >= {"wait_age", "queue_depth", "failures"}
    assert MARK not in str(list(Delivery.objects.filter(webhook__in=hooks).values_list("body")))


def test_a_team_hears_its_part_of_a_shared_alert_begin_and_end(source, hook):
    shop = team_hook("shop*")
    rule("wait_age", 1, hook, shop)
    steps = [[stuck("pay", count=70)], [stuck("shop", count=2, at=600)], [stuck("shop", count=0, at=601)]]
    for turn, step in enumerate(steps):
        ingest(source.pk, step)
        evaluate(20 * turn)
    assert story(shop) == [(None, ["shop-job"]), ("cleared", ["shop-job"])]
    assert story(hook) == [(None, ["pay-job"])]
    own, whole = sent(webhook=shop)[0], sent(webhook=hook)[0]
    assert (own["title"], own["count"]) == ("Too large: 2 copies of your teams' work waiting", 1)
    assert own["since"] > whole["since"]
    assert own["value"] == pytest.approx(whole["value"] - 580, abs=15)


def test_a_team_in_the_alert_that_the_rest_share_still_hears(source, hook, monkeypatch):
    monkeypatch.setattr(groups, "MOST_SEPARATE_ALERTS", 1)
    shop = team_hook("shop")
    rule("wait_age", 1, shop, group_by=["namespace"])
    ingest(source.pk, [stuck("pay"), stuck("web", at=1), stuck("shop", at=2)])
    evaluate()
    assert story(shop) == [(None, ["shop-job"])]
    assert "web-job" not in Delivery.objects.get().body


def test_a_teams_own_silence_quiets_only_its_webhook(source, hook):
    shop = team_hook("shop")
    rule("wait_age", 1, hook, shop)
    quiet = silence(namespace="shop")
    ingest(source.pk, [stuck("pay"), stuck("shop")])
    evaluate()
    assert (story(shop), story(hook)) == ([], [(None, ["pay-job"])])
    quiet.delete()
    evaluate()
    assert story(shop) == [(None, ["shop-job"])]


def test_a_grant_that_goes_between_queueing_and_sending_takes_its_names_along(source, hook):
    shop = team_hook("shop", "pay")
    rule("wait_age", 1, shop)
    ingest(source.pk, [stuck("pay"), stuck("shop")])
    evaluate()
    Grant.objects.filter(namespace="pay").delete()
    assert deliver() == []
    evaluate()
    [body] = deliver()
    assert ("shop-job" in body, "pay-job" in body) == (True, False)
    outbox.resend(first := Delivery.objects.earliest("pk"))
    assert deliver() == []
    first.refresh_from_db()
    assert (first.state, "is not granted" in first.outcome) == ("withheld", True)


def test_a_team_that_loses_an_alert_hears_it_end_without_names(source, hook):
    shop = team_hook("pay")
    rule("wait_age", 1, shop, group_by=["namespace"])
    ingest(source.pk, [stuck("pay")])
    evaluate()
    deliver()
    Grant.objects.all().delete()
    evaluate()
    [body] = deliver()
    assert ("pay" in body, story(shop)[1]) == (False, ("rule_removed", []))


def test_a_webhook_that_is_given_a_team_sends_none_of_its_older_messages(source, hook, api):
    rule("wait_age", 1, hook)
    ingest(source.pk, [stuck("pay")])
    evaluate()
    team = team_hook("shop").team_id
    assert api.patch(f"/api/v1/webhooks/{hook.pk}/", {"team": team}, "application/json").json()["team"] == team
    api.post(f"/api/v1/webhooks/{hook.pk}/test/")
    evaluate()
    [body] = deliver()
    assert "A test from whywait" in body
    api.delete(f"/api/v1/teams/{team}/")
    assert not Webhook.objects.exists()


def test_a_team_hears_only_of_the_sources_that_it_is_granted(source, hook):
    other = Source.objects.create(name="other", kind="pushed")
    shop = team_hook("default")
    Grant.objects.update(source=source)
    rule("source_stale", 0, shop)
    rule("failures", 0, shop)
    ingest(other.pk, [queue(0), facts.Failure(key(), "a", time.time(), "Exited")])
    evaluate()
    Source.objects.update(stale_after=1, last_heard_at=T)
    evaluate()
    assert [(data["source"], data["kind"]) for data in sent()] == [("ci", "source_stale")]
    assert len(deliver()) == 1


def test_deleting_a_team_in_the_admin_says_that_its_webhook_goes_too(operator):
    hook = team_hook("shop")
    Webhook.objects.update(name="the shop chat")
    assert "the shop chat" in operator.get(f"/admin/access/team/{hook.team_id}/delete/").text
    operator.post(f"/admin/access/team/{hook.team_id}/delete/", {"post": "yes"})
    assert not Webhook.objects.exists()


def test_a_queued_message_gives_way_when_work_that_only_it_names_is_silenced(source, hook):
    shop, web = team_hook("shop"), team_hook("web", name="web")
    router = webhook(name="router", format="alertmanager")
    rule("wait_age", 1, shop, web, router)
    older = [stuck(f"older-{number}") for number in range(5)]
    other = queue(2, 1, "too_large", key("other", namespace="shop"))
    ingest(source.pk, [*older, stuck("shop", at=1), other, stuck("web", at=1), stuck("pay", at=1)])
    evaluate()
    silence(job="shop-job"), silence(namespace="pay")
    evaluate()
    queued = {row.webhook: row.body for row in outbox.pending()}
    assert ('"job":"other"' in queued[shop], "shop-job" in queued[shop]) == (True, False)
    assert ("web-job" in queued[router], "pay-job" in queued[router]) == (True, False)
    assert web.deliveries.count() == 1


def test_work_that_leaves_the_shared_alert_for_one_of_its_own_has_not_cleared(source, hook, monkeypatch):
    monkeypatch.setattr(groups, "MOST_SEPARATE_ALERTS", 1)
    shop = team_hook("shop")
    rule("wait_age", 1, shop, group_by=["job"])
    ingest(source.pk, [stuck("pay"), stuck("shop", at=1), stuck("web", at=2)])
    evaluate()
    ingest(source.pk, [stuck("pay", count=0, at=3)])
    evaluate(20)
    assert [resolution for resolution, _ in story(shop) if resolution] == ["regrouped"]


@pytest.mark.parametrize(
    ("ending", "terms", "hears"),
    [
        (["shop", "pay"], {"namespace": "shop"}, ["pay"]),
        (["shop", "pay"], {"job": "shop-job"}, ["pay"]),
        (["shop", "pay"], {"namespace": "shop", "job": "another"}, ["pay", "shop"]),
        (["shop"], {"namespace": "shop"}, ["pay"]),
    ],
)
def test_a_teams_silence_holds_back_its_queued_message_about_work_that_has_gone(
    source, hook, monkeypatch, ending, terms, hears
):
    monkeypatch.setattr(withholding, "APPLIED_WITHIN", 0)
    rule("wait_age", 1, team_hook("shop"), team_hook("pay", name="pay"))
    ingest(source.pk, [stuck("pay"), stuck("shop")])
    evaluate()
    ingest(source.pk, [stuck(namespace, count=0, at=1) for namespace in ending])
    evaluate(20)
    silence(**terms)
    deliver()
    assert sorted({row.webhook.name for row in Delivery.objects.filter(state="delivered")}) == hears


@pytest.mark.parametrize("granted", [["shop"], ["shop", "pay"]])
def test_a_silence_on_the_last_work_of_an_alert_hides_no_earlier_work_from_a_team(source, hook, monkeypatch, granted):
    monkeypatch.setattr(withholding, "APPLIED_WITHIN", 0)
    rule("wait_age", 1, team_hook(*granted))
    steps = [[stuck("pay"), stuck("shop")], [stuck("shop", count=0, at=1)], [stuck("pay", count=0, at=2)]]
    for turn, step in enumerate(steps):
        ingest(source.pk, step)
        evaluate(20 * turn)
    silence(namespace="pay")
    assert len(deliver()) == 2
