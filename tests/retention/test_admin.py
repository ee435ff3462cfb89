import pytest

from dashboard.ingest import ingest
from dashboard.retention import ingestion, log_tails
from dashboard.retention.models import FailureRecord, RetentionRule, Tail
from dashboard.site.expiry import sweep
from tests.retention.support import DAY, failure, tail
from tests.support.facts import key

RULES = "/admin/retention/rule/"


def test_a_rule_that_deletes_is_saved_only_once_its_cost_has_been_shown(operator, source):
    stated = [failure(name, -2 * DAY) for name in ("a", "b", "pinned")]
    ingest(source.pk, [*stated, failure("new"), failure("other", -2 * DAY, work=key("x")), tail("a", "x" * 2048)])
    ingestion.pin(FailureRecord.objects.get(allocation="pinned"), pinned=True)
    form = {"job": "build", "amount": "36", "unit": "hours"}
    assert "2 failures, with 2.0\xa0KB of logs" in operator.post(f"{RULES}add/", form).text
    assert not RetentionRule.objects.exists()
    assert operator.post(f"{RULES}add/", form | {"_confirmed": "1"}).status_code == 302
    assert RetentionRule.objects.values_list("keep_failed_for", "changed_by").get() == (36 * 3600, "operator")
    assert sweep() == {"failures": 2}
    assert "Deleted failures: 2." in operator.get(RULES).text
    assert "Deleted failures: 2." in operator.get("/admin/retention/sweep/").text


def test_a_harmless_rule_is_saved_at_once_unless_a_preview_is_asked_for(operator):
    form = {"amount": "1.5", "unit": "days"}
    assert "deletes nothing" in operator.post(f"{RULES}add/", form | {"_preview": "1"}).text
    assert not RetentionRule.objects.exists()
    operator.post(f"{RULES}add/", form)
    initial = operator.get(f"{RULES}{RetentionRule.objects.get().pk}/change/").context["adminform"].form.initial
    assert (initial["amount"], initial["unit"]) == (36, "hours")


def test_shortening_or_deleting_a_long_rule_shows_its_cost_too(operator, source):
    rule = RetentionRule.objects.create(keep_failed_for=60 * DAY)
    ingest(source.pk, [failure(at=-20 * DAY)])
    assert "1 failure<" in operator.post(f"{RULES}{rule.pk}/change/", {"amount": 19, "unit": "days"}).text
    assert "At the next sweep: 1 failure," in operator.get(f"{RULES}{rule.pk}/delete/").text
    chosen = {"action": "delete_selected", "_selected_action": rule.pk}
    assert "At the next sweep: 1 failure," in operator.post(RULES, chosen).text
    assert RetentionRule.objects.get().keep_failed_for == 60 * DAY


@pytest.mark.parametrize("amount", ["", "-1", "nan", "1e308", "a week", "1,5"])
def test_a_bad_length_is_named_and_not_saved(operator, amount):
    reply = operator.post(f"{RULES}add/", {"amount": amount, "unit": "days"})
    assert list(reply.context["adminform"].form.errors) == ["amount"]
    assert not RetentionRule.objects.exists()


def test_the_size_for_logs_can_be_seen_and_set(operator, source):
    ingest(source.pk, [failure(), tail(text="x" * 1024)])
    page = operator.get("/admin/retention/logallowance/", follow=True)
    assert "1.0\xa0KB" in page.text
    assert operator.post(page.request["PATH_INFO"], {"megabytes": 5}).status_code == 302
    assert log_tails.allowance().megabytes == 5


def test_a_viewer_gets_no_preview(viewer):
    assert viewer.post(f"{RULES}add/", {"amount": 1, "unit": "days", "_preview": "1"}).status_code == 403


def test_a_preview_lists_the_failures_that_would_go(operator, source):
    ingest(source.pk, [failure("old", -2 * DAY, "It ran out of disk."), failure("new", 0, "It is recent.")])
    page = operator.post(f"{RULES}add/", {"amount": 1, "unit": "days"}).text
    assert ("It ran out of disk." in page, "It is recent." in page) == (True, False)


def test_a_rule_that_another_overrides_is_not_saved_unasked_and_is_marked(operator, source):
    ingest(source.pk, [failure()])
    longer = RetentionRule.objects.create(job="build", keep_failed_for=60 * DAY)
    form = {"job": "build", "amount": 30, "unit": "days"}
    page = operator.post(f"{RULES}add/", form).text
    assert ("has no effect" in page, f"{RULES}{longer.pk}/change/" in page) == (True, True)
    assert RetentionRule.objects.count() == 1
    assert operator.post(f"{RULES}add/", form | {"_confirmed": "1"}, follow=True).text.count("No effect:") == 1
    assert "The shorter rule" in operator.post(f"{RULES}add/", form | {"amount": 90}, follow=True).text


@pytest.mark.parametrize(
    ("scope", "warned"),
    [({"job": "build"}, False), ({}, False), ({"job": "biuld"}, True), ({"job": "build", "namespace": "x"}, True)],
)
def test_a_rule_that_matches_no_job_says_so(operator, source, scope, warned):
    ingest(source.pk, [failure()])
    page = operator.post(f"{RULES}add/", scope | {"amount": 30, "unit": "days"}, follow=True).text
    assert ("This rule matches no job" in page, "Matches no known job" in page) == (warned, warned)


def test_a_smaller_size_for_logs_is_saved_only_once_its_cost_has_been_shown(operator, source):
    ingest(source.pk, [fact for n in range(20) for fact in (failure(str(n), n), tail(str(n), "x" * 2**16))])
    url = "/admin/retention/logallowance/1/change/"
    page = operator.post(url, {"megabytes": 1}).text
    assert ("4 logs, 256.0\xa0KB in all" in page, page.count('<td><a href="/failures/')) == (True, 4)
    assert log_tails.allowance().megabytes == 1024
    assert operator.post(url, {"megabytes": 1, "_confirmed": "1"}).status_code == 302
    assert (sweep(), Tail.objects.filter(size=0).count()) == ({"log tails": 4}, 4)
