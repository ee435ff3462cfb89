import html
import re
import time
from collections import Counter

import pytest

from dashboard.alerts import outbox, withholding
from dashboard.alerts.models import Alert, Delivery, Silence
from dashboard.ingest import ingest
from dashboard.ledger.models import Source
from tests.support.alerts import evaluate, rule, sent, silence, stuck
from tests.support.facts import T, key, queue


@pytest.fixture
def alert(source, hook):
    rule("wait_age", 1, hook)
    ingest(source.pk, [stuck("shop")])
    evaluate()
    return Alert.objects.get()


def card_form(client):
    jobs = re.findall(r'name="job" value="(.*?)"', client.get("/alerts/").text)
    return {"for": "1 h", "job": [html.unescape(job) for job in jobs]}


def press(client, alert, form):
    return client.post(f"/alerts/{alert.pk}/silence/", form, follow=True)


def test_a_card_silences_the_job_that_it_names_once_and_says_so(operator, source, alert):
    form = card_form(operator)
    pages = [press(operator, alert, form).text for _ in range(2)]
    assert all(f'id="alert-{alert.pk}" class="silenced"' in page for page in pages)
    assert Silence.objects.get().terms == {"namespace": "shop", "job": "shop-job", "reason": "too_large"}
    ingest(source.pk, [stuck("pay")])
    evaluate()
    assert [example["job"] for example in sent()[-1]["examples"]] == ["pay-job"]


def test_a_job_that_joined_after_the_card_was_shown_is_not_silenced(operator, source, alert):
    form = card_form(operator)
    ingest(source.pk, [stuck("pay")])
    evaluate(20)
    assert "Silence pay-job" in press(operator, alert, form).text
    assert Silence.objects.get().job == "shop-job"


def test_the_wider_choice_covers_later_jobs_until_it_is_ended(operator, source, alert):
    press(operator, alert, {"for": "1 d", "scope": "group"})
    ingest(source.pk, [stuck("pay")])
    evaluate()
    assert Alert.objects.get().silenced
    page = operator.post(f"/alerts/silences/{Silence.objects.get().pk}/end/", follow=True).text
    assert f'id="alert-{alert.pk}" class="firing"' in page


@pytest.mark.parametrize("job", ["a*", "a" * 600])
def test_a_job_with_an_odd_name_is_silenced_alone(operator, source, hook, job):
    rule("wait_age", 1, hook)
    ingest(source.pk, [queue(0, work=key(job))])
    evaluate()
    press(operator, Alert.objects.get(), card_form(operator))
    assert Alert.objects.get().silenced
    ingest(source.pk, [queue(0, work=key("ab"))])
    evaluate()
    assert not Alert.objects.get().silenced


@pytest.mark.parametrize("job", ["x", '["a"]', '["", "b"]', '["a", "\\u0000"]', '["a", "\\ud800"]'])
def test_a_garbled_job_is_refused(operator, alert, job):
    assert press(operator, alert, {"for": "1 h", "job": job}).status_code == 400


def test_a_stale_sources_card_can_be_silenced(operator, alert):
    Source.objects.update(stale_after=1, last_heard_at=T)
    press(operator, alert, card_form(operator))
    assert (Alert.objects.get().silenced, Delivery.objects.get().state) == (True, "withheld")


def test_a_queued_retry_is_not_sent_during_a_silence_and_the_alert_is_after_it(alert):
    Delivery.objects.update(attempts=1, status=500, due_at=time.time())
    quiet = silence(job="shop-*")
    assert outbox.claim(Counter()) == []
    evaluate()
    assert Delivery.objects.get().state == "withheld"
    quiet.delete()
    evaluate()
    assert len(outbox.claim(Counter())) == 1
    assert (sent()[1]["state"], sent()[1]["repeat"]) == ("firing", False)


@pytest.mark.parametrize(("status", "expected"), [(500, []), (None, ["alert.resolved"])])
@pytest.mark.parametrize("resolves_first", [False, True])
def test_only_a_webhook_that_may_have_heard_an_alert_hears_it_resolve_in_a_silence(
    source, alert, status, expected, resolves_first, monkeypatch
):
    monkeypatch.setattr(withholding, "APPLIED_WITHIN", 0)
    Delivery.objects.update(attempts=1, status=status)
    steps = [lambda: silence(job="shop-job"), lambda: ingest(source.pk, [stuck("shop", count=0, at=1)])]
    for step in reversed(steps) if resolves_first else steps:
        step()
        evaluate()
    assert [row.type for _ in range(2) for row in outbox.claim(Counter())] == expected


def test_a_queued_retry_about_a_silenced_job_gives_way_to_one_about_the_rest(source, alert):
    Delivery.objects.update(attempts=1, status=500)
    ingest(source.pk, [stuck("pay")])
    silence(job="shop-job")
    evaluate()
    [queued] = sent(state="pending")
    assert ([example["job"] for example in queued["examples"]], queued["repeat"]) == (["pay-job"], False)


def test_a_card_with_many_builds_of_one_job_silences_that_job(operator, source, hook):
    rule("wait_age", 1, hook)
    ingest(source.pk, [queue(0, work=key("build", str(number))) for number in range(8)])
    evaluate()
    press(operator, Alert.objects.get(), card_form(operator))
    assert (Silence.objects.get().job, Alert.objects.get().silenced) == ("build", True)


def test_a_queued_announcement_loses_only_the_silenced_job(source, hook):
    rule("wait_age", 1, hook, announce_every=1)
    ingest(source.pk, [stuck(f"older-{number}") for number in range(5)])
    evaluate()
    Delivery.objects.update(state="delivered")
    ingest(source.pk, [stuck("pay", at=1), stuck("shop", at=1)])
    evaluate(20)
    silence(job="shop-job")
    evaluate(21)
    [queued] = sent(state="pending")
    assert ([example["job"] for example in queued["examples"]], queued["joined"]) == (["pay-job"], 1)
