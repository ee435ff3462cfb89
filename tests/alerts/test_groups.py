import time

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from dashboard import facts
from dashboard.alerts import groups
from dashboard.alerts.models import Alert, AlertRule, Delivery
from dashboard.ingest import ingest
from tests.support.alerts import evaluate, rule, sent, silence, stuck
from tests.support.facts import T, allocation, key, node, queue

KINDS = {"wait_age": 1, "queue_depth": 1, "failures": 1, "node_starting": 1, "node_limited": 0}


def trouble(kind, namespace, job):
    """Facts that make a rule of that kind true for one job, at the threshold in `KINDS`."""
    work, names = key(job, namespace=namespace), [f"{namespace}-{job}-{number}" for number in range(2)]
    if kind == "failures":
        return [facts.Failure(work, name, time.time(), "Exited with code 2") for name in names]
    if kind == "node_starting":
        return [allocation(name, 0, work=work) for name in names]
    if kind == "node_limited":
        return [node(), facts.Hold(work, names[0], time.time() - 5, True, "n1")]
    return [queue(0, 2, work=work)]


def jobs_in(data):
    return sorted({example["job"] for example in data["examples"]})


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("group_by", "expected"),
    [
        (["namespace"], {("shop", None): ["a", "b"], ("pay", None): ["a"]}),
        (["job"], {(None, "a"): ["a"], (None, "b"): ["b"]}),
        (["namespace", "job"], {("shop", "a"): ["a"], ("shop", "b"): ["b"], ("pay", "a"): ["a"]}),
    ],
)
def test_each_group_has_its_own_alert(source, hook, kind, group_by, expected):
    rule(kind, KINDS[kind], hook, group_by=group_by)
    ingest(source.pk, [*trouble(kind, "shop", "a"), *trouble(kind, "shop", "b"), *trouble(kind, "pay", "a")])
    evaluate()
    evaluate(20)
    assert len(sent()) == len(expected)
    assert {(data["namespace"], data["job"]): jobs_in(data) for data in sent()} == expected


@pytest.mark.parametrize("kind", KINDS)
def test_patterns_filter_rules_and_silences(source, hook, kind):
    rule(kind, KINDS[kind], hook, namespace="pay*", job="*-ci", group_by=["namespace"])
    silence(namespace="*roll")
    names = [("payments", "a-ci"), ("payments", "b"), ("payroll", "c-ci"), ("Payday", "d-ci"), ("repay", "e-ci")]
    ingest(source.pk, [fact for pair in names for fact in trouble(kind, *pair)])
    evaluate()
    assert [jobs_in(data) for data in sent()] == [["a-ci"]]
    assert Alert.objects.get(silenced=True).namespace == "payroll"


def test_a_silence_narrower_than_the_rules_pattern_leaves_the_rest(source, hook):
    rule("wait_age", 1, hook, namespace="pay*", pool="gpu*")
    silence(namespace="payroll")
    waiting = [("payroll", "gpu-1"), ("payments", "gpu-2"), ("payday", "cpu")]
    ingest(source.pk, [queue(0, work=key(name, namespace=name), pool=pool) for name, pool in waiting])
    evaluate()
    assert [jobs_in(data) for data in sent()] == [["payments"]]


def test_a_second_team_is_named_and_each_resolves_alone(source, hook):
    rule("wait_age", 60, hook, group_by=["namespace"])
    for step in (stuck("shop"), stuck("pay"), stuck("shop", count=0, at=1)):
        ingest(source.pk, [step])
        evaluate()
    assert [(d["namespace"], d["resolution"]) for d in sent()] == [("shop", None), ("pay", None), ("shop", "cleared")]
    assert sent()[1]["title"] == "Too large: pay-job g waiting more than 1 min, in namespace pay"


def test_the_threshold_and_the_hold_are_each_groups_own(source, hook):
    rule("queue_depth", 3, hook, group_by=["namespace"])
    rule("wait_age", 1, hook, group_by=["namespace"], hold_for=50)
    ingest(source.pk, [stuck("shop", count=2), stuck("pay", count=2)])
    evaluate()
    ingest(source.pk, [stuck("shop", count=0, at=1), stuck("web")])
    evaluate(40)
    evaluate(60)
    assert [(data["kind"], data["namespace"]) for data in sent()] == [("wait_age", "pay")]


def test_dispatches_count_with_their_parent(source, hook):
    rule("queue_depth", 2, hook, group_by=["job"])
    works = [key(f"j/{number}") for number in range(3)]
    ingest(source.pk, [fact for work in works for fact in (facts.Work(work, T, parent="j"), queue(0, work=work))])
    evaluate()
    assert [(data["job"], data["value"]) for data in sent()] == [("j", 3)]


@pytest.mark.parametrize(
    ("kind", "group_by"),
    [
        ("wait_age", ["namespace"]),
        ("queue_depth", ["namespace", "job"]),
        ("failures", ["job"]),
        ("node_limited", ["job"]),
    ],
)
def test_the_groups_past_the_limit_share_one_alert(source, hook, kind, group_by, monkeypatch):
    monkeypatch.setattr(groups, "MOST_SEPARATE_ALERTS", 2)
    rule(kind, KINDS[kind], hook, group_by=group_by)
    ingest(source.pk, [fact for number in range(5) for fact in trouble(kind, f"ns{number}", f"j{number}")])
    evaluate()
    evaluate(20)
    assert len(sent()) == 3
    shares = [sorted(alert.parts.values_list("namespace", flat=True)) for alert in Alert.objects.order_by("pk")]
    assert ([len(share) for share in shares], len(set().union(*shares))) == ([1, 1, 3], 5)


def test_a_group_that_leaves_the_shared_alert_has_not_cleared(source, hook, monkeypatch):
    monkeypatch.setattr(groups, "MOST_SEPARATE_ALERTS", 1)
    rule("wait_age", 1, hook, group_by=["namespace"], hold_for=30)
    ingest(source.pk, [stuck("shop"), stuck("pay", at=1)])
    evaluate()
    evaluate(40)
    assert (sent()[1]["title"][:16], sent()[1]["summary"]) == ("1 more namespace", "Also affected: pay.")
    ingest(source.pk, [stuck("shop", count=0, at=2)])
    evaluate(50)
    news = {(data["namespace"], data["resolution"]) for data in sent()[2:]}
    assert news == {("shop", "cleared"), (None, "regrouped"), ("pay", None)}


def test_more_namespaces_take_no_more_queries(source, hook, monkeypatch):
    monkeypatch.setattr(groups, "MOST_SEPARATE_ALERTS", 2)
    rule("wait_age", 1, hook, group_by=["namespace"])
    rule("queue_depth", 0, hook, group_by=["namespace"])
    counts = []
    for namespaces in (3, 50):
        ingest(source.pk, [stuck(f"ns{number}") for number in range(namespaces)])
        evaluate(100 * namespaces)
        with CaptureQueriesContext(connection) as queries:
            evaluate(100 * namespaces)
        counts.append(len(queries))
    assert counts[0] == counts[1]


@pytest.mark.parametrize("kind", ["wait_age", "queue_depth", "failures"])
def test_work_that_joins_is_announced_at_a_bounded_rate(source, hook, kind):
    rule(kind, 1, hook, announce_every=100)
    for later, job in [(0, "a"), (20, "b"), (40, "c"), (110, None), (130, None), (400, None), (420, "d")]:
        ingest(source.pk, trouble(kind, "shop", job) if job else [])
        evaluate(later)
        Delivery.objects.update(state="delivered")
    news = [(jobs_in(data), data["joined"], data["repeat"]) for data in sent()]
    assert news == [(["a"], 0, False), (["b", "c"], 2, True), (["d"], 1, True)]


def test_work_that_comes_back_is_news_and_silenced_work_is_not(source, hook):
    rule("wait_age", 0, hook, announce_every=1)
    silence(job="quiet-job")
    steps = [[stuck("a"), stuck("b")], [stuck("b", count=0, at=1), stuck("quiet")], [stuck("b", at=2)]]
    for turn, step in enumerate(steps):
        ingest(source.pk, step)
        evaluate(20 * turn)
        Delivery.objects.update(state="delivered")
    assert [jobs_in(data) for data in sent()] == [["a-job", "b-job"], ["b-job"]]


def test_an_api_rule_groups_only_if_asked(api, hook):
    def post(**more):
        return api.post(
            "/api/v1/alert-rules/", {"name": "r", "kind": "wait_age", "threshold": 1} | more, "application/json"
        )

    assert post().json()["group_by"] == []
    grouped = post(group_by=["job", "namespace", "job"], announce_every=60).json()
    assert grouped["group_by"] == ["namespace", "job"]
    for mistake in (["pool"], "namespace", [None], [{}]):
        assert list(post(group_by=mistake).json()) == ["group_by"]
    assert "no work to group" in post(kind="source_stale", group_by=["job"]).text
    changed = api.patch(f"/api/v1/alert-rules/{grouped['id']}/", {"kind": "source_stale"}, "application/json")
    assert (changed.json()["group_by"], changed.json()["announce_every"]) == ([], None)


def test_a_new_rule_in_the_admin_groups_by_namespace(operator, hook):
    assert operator.get("/admin/alerts/rule/add/").context["adminform"].form["group_by"].value() == ["namespace"]
    form = {"threshold": 3, "window": 60, "hold_for": 0, "group_by": "namespace"}
    for kind in ("failures", "source_stale"):
        operator.post("/admin/alerts/rule/add/", form | {"name": kind, "kind": kind})
    assert list(AlertRule.objects.values_list("group_by", flat=True)) == [["namespace"], []]
    by_job = form | {"name": "x", "kind": "source_stale", "group_by": "job"}
    assert "no work to group" in operator.post("/admin/alerts/rule/add/", by_job).text
