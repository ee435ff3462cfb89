import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import OperationalError, connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from dashboard import facts
from dashboard.alerts import conditions, evaluation, expiry, groups, outbox
from dashboard.alerts.models import Alert, AlertRule, Delivery, Silence
from dashboard.ingest import ingest
from dashboard.ledger import deletion
from dashboard.ledger.models import Source
from dashboard.limits.models import Limit
from tests.support.alerts import evaluate, rule, sent, silence, webhook
from tests.support.facts import T, allocation, key, node, queue


def now():
    """In the helpers' seconds."""
    return time.time() - T


def states():
    return [data["state"] for data in sent()]


def go_stale(source, stale=True):
    Source.objects.filter(pk=source.pk).update(stale_after=1 if stale else None, last_heard_at=T)


def starting(count, node="n1", **more):
    return [allocation(f"{node}-{number}", 0, node=node, **more) for number in range(count)]


def failure(name, ago, job="build"):
    return facts.Failure(key(job), name, time.time() - ago, "Exited with code 2")


def test_an_alert_fires_once_after_its_hold_and_resolves_once(source, hook, settings):
    settings.PUBLIC_URL = "https://whywait.example"
    rule("wait_age", 60, hook, hold_for=30)
    ingest(source.pk, [queue(0)])
    evaluate()
    evaluate(20)
    assert states() == []
    for later in (35, 40, 4000):
        evaluate(later)
    [data] = sent()
    assert data["summary"].startswith("Waiting for worker capacity")
    assert data["advice"] == "Clears when running work ends."
    assert data["url"] == f"https://whywait.example/work/{source.workrecord_set.get().pk}/"
    ingest(source.pk, [queue(10, count=0)])
    evaluate(4001)
    evaluate(4002)
    assert [(row["state"], row["id"]) for row in sent()] == [("firing", data["id"]), ("resolved", data["id"])]


def test_a_break_starts_the_hold_again(source, hook):
    rule("queue_depth", 2, hook, hold_for=30)
    for later, count in [(0, 3), (20, 2), (25, 3), (50, 3)]:
        ingest(source.pk, [queue(later, count)])
        evaluate(later)
    assert states() == []
    evaluate(60)
    assert [data["value"] for data in sent()] == [3]


def test_young_work_and_work_that_has_just_been_placed_raise_nothing(source, hook):
    rule("wait_age", 1800, hook)
    placed = [queue(0), allocation("a", now()), queue(now(), count=0)]
    ingest(source.pk, [*placed, queue(now(), work=key("young"))])
    evaluate()
    assert states() == []


def test_a_change_of_reason_does_not_reset_the_age(source, hook):
    rule("wait_age", 1800, hook)
    ingest(source.pk, [queue(0), queue(now(), reason="port")])
    evaluate()
    assert [data["reason"] for data in sent()] == ["port"]


def test_work_whose_reason_changes_faster_than_the_hold_still_fires(source, hook):
    rule("wait_age", 60, hook, hold_for=50)
    for turn, reason in enumerate(["capacity", "port", "capacity", "driver"]):
        assert sent() == []
        ingest(source.pk, [queue(turn, reason=reason)])
        evaluate(20 * turn)
    assert [(data["reason"], data["state"]) for data in sent()] == [("driver", "firing")]


def test_work_that_has_only_just_waited_too_long_takes_over_no_hold(source, hook):
    rule("wait_age", 60, hook, hold_for=50)
    ingest(source.pk, [queue(0), queue(now() - 20, reason="port", work=key("young"))])
    evaluate()
    ingest(source.pk, [queue(now(), 0)])
    evaluate(60)
    assert sent() == []
    evaluate(120)
    assert [data["reason"] for data in sent()] == ["port"]


def test_a_thousand_jobs_stuck_for_one_reason_are_one_message_for_no_more_queries(source, hook):
    rule("wait_age", 60, hook)
    rule("queue_depth", 10**6, hook)
    ingest(source.pk, [queue(0, work=key(f"job-{number}")) for number in range(1000)])
    evaluate()
    [data] = sent()
    assert (data["count"], len(data["examples"])) == (1000, 5)
    with CaptureQueriesContext(connection) as before:
        evaluate()
    ingest(source.pk, [queue(1, work=key(f"more-{number}")) for number in range(500)])
    with CaptureQueriesContext(connection) as after:
        evaluate()
    assert len(after) == len(before)
    assert all(query["sql"].startswith("SELECT") and "COUNT(" not in query["sql"] for query in after)
    ingest(source.pk, [queue(1, reason="port", work=key("other"))])
    evaluate()
    assert [data["reason"] for data in sent()] == ["capacity", "port"]


@pytest.mark.parametrize("kind", ["wait_age", "queue_depth"])
@pytest.mark.parametrize(
    "filters",
    [{"namespace": "n"}, {"job": "j/1"}, {"job": "j"}, {"pool": "p"}, {"reason": "port"}, {"verdict": "needs_action"}],
)
def test_filters_leave_other_work_out(source, hook, kind, filters):
    rule(kind, 1, hook, **filters)
    ingest(source.pk, [queue(0, 9)])
    evaluate()
    assert states() == []
    work = key("j/1", namespace="n")
    ingest(source.pk, [facts.Work(work, T, parent="j"), queue(0, 2, "port", work, pool="p")])
    evaluate()
    assert [[example["job"] for example in data["examples"]] for data in sent()] == [["j/1"]]


def test_another_source_and_an_imported_one_raise_nothing(source, hook):
    imported = Source.objects.create(name="saved", kind="nomad", frozen_at=time.time())
    rule("wait_age", 1, hook, source=Source.objects.create(name="other", kind="pushed"))
    rule("wait_age", 1, hook, source=imported)
    rule("source_stale", 0, hook)
    ingest(source.pk, [queue(0)])
    ingest(imported.pk, [queue(0)])
    evaluate()
    assert not Alert.objects.exists()


def test_reminders_repeat_but_do_not_pile_up_behind_a_dead_receiver(source, hook):
    rule("wait_age", 1, hook, repeat_every=100)
    ingest(source.pk, [queue(0)])
    for later in (0, 150, 300):
        evaluate(later)
    assert len(sent()) == 1
    for later in (301, 350, 402):
        Delivery.objects.update(state="delivered")
        evaluate(later)
    assert [data["repeat"] for data in sent()] == [False, True, True]


def test_a_webhook_attached_late_is_told_and_one_detached_still_hears_the_end(source, hook):
    made = rule("wait_age", 1, hook)
    ingest(source.pk, [queue(0)])
    evaluate()
    made.webhooks.set([late := webhook(name="late")])
    evaluate()
    ingest(source.pk, [queue(1, count=0)])
    evaluate()
    for told in (hook, late):
        assert [data["state"] for data in sent(webhook=told)] == ["firing", "resolved"]


def test_a_stale_source_neither_fires_nor_repeats_nor_resolves_its_other_alerts(source, hook):
    rule("wait_age", 1, hook, repeat_every=1)
    rule("source_stale", 60, hook)
    ingest(source.pk, [queue(0)])
    evaluate()
    Delivery.objects.update(state="delivered")
    go_stale(source)
    ingest(source.pk, [queue(1, reason="port")])
    evaluate(10)
    assert len(sent()) == 1
    evaluate(75)
    assert [(data["kind"], data["state"]) for data in sent()[1:]] == [("source_stale", "firing")]
    go_stale(source, False)
    evaluate(80)
    news = {(data["reason"], data["state"]) for data in sent()[2:]}
    assert news == {(None, "resolved"), ("capacity", "resolved"), ("port", "firing")}


@pytest.mark.parametrize("kind", ["wait_age", "queue_depth"])
def test_silencing_one_job_does_not_hide_another(source, hook, kind):
    rule(kind, 1, hook)
    silence(job="noisy")
    ingest(source.pk, [queue(0, 5, work=key("noisy"))])
    evaluate()
    assert (states(), Alert.objects.get().silenced) == ([], True)
    ingest(source.pk, [queue(1, 2)])
    evaluate()
    assert [[example["job"] for example in data["examples"]] for data in sent()] == [["build"]]


@pytest.mark.parametrize("kind", ["wait_age", "queue_depth"])
def test_silencing_a_job_that_has_fired_does_not_hide_the_next(source, hook, kind):
    rule(kind, 1, hook)
    ingest(source.pk, [queue(0, 5, work=key("noisy"))])
    evaluate()
    Delivery.objects.update(state="delivered")
    silence(job="noisy")
    evaluate()
    ingest(source.pk, [queue(1, 2)])
    evaluate()
    Delivery.objects.update(state="delivered")
    evaluate(100)
    news = [(data["examples"][0]["job"], data["repeat"]) for data in sent()]
    assert news == [("noisy", False), ("build", True)]


@pytest.mark.parametrize(("threshold", "watched"), [(2, None), (50, 2), (2, 4)])
def test_a_node_is_silenced_while_the_rest_would_not_crowd_it(source, hook, threshold, watched):
    rule("node_starting", threshold, hook)
    if watched:
        Limit.objects.create(source=source, kind="starting", per="node", max=watched, mode="watch")
    silence(job="noisy")
    ingest(source.pk, [*(allocation(f"noisy-{i}", 0, work=key("noisy"), node="n1") for i in range(5)), *starting(2)])
    evaluate()
    assert (states(), Alert.objects.get().silenced) == ([], True)
    ingest(source.pk, starting(3))
    evaluate()
    assert states() == ["firing"]


def test_an_alert_is_sent_when_its_silence_expires_and_never_if_it_ends_first(source, hook):
    rule("wait_age", 1, hook)
    silence(source=source)
    ingest(source.pk, [queue(0), queue(0, reason="port", work=key("brief"))])
    evaluate()
    ingest(source.pk, [queue(1, count=0, work=key("brief"))])
    evaluate()
    assert states() == []
    Silence.objects.update(expires_at=timezone.now())
    evaluate()
    assert [(data["state"], data["reason"]) for data in sent()] == [("firing", "capacity")]


def test_a_silence_for_something_else_silences_nothing(source, hook):
    rule("wait_age", 1, hook)
    silence(rule=rule("queue_depth", 99))
    silence(source=Source.objects.create(name="other", kind="pushed"))
    for filters in ({"reason": "port"}, {"node": "n1"}, {"pool": "p"}, {"job": "build", "namespace": "n"}):
        silence(**filters)
    ingest(source.pk, [queue(0)])
    evaluate()
    assert states() == ["firing"]


@pytest.mark.parametrize(
    ("remove", "resolution"),
    [
        (lambda source: AlertRule.objects.update(enabled=False), "rule_removed"),
        (lambda source: AlertRule.objects.all().delete(), "rule_removed"),
        (lambda source: deletion.delete_source(source.pk), "source_removed"),
    ],
)
def test_an_alert_whose_rule_or_source_goes_resolves_and_says_so(source, hook, remove, resolution):
    rule("wait_age", 1, hook, source=source)
    ingest(source.pk, [queue(0)])
    evaluate()
    remove(source)
    evaluate()
    evaluate()
    assert [data["resolution"] for data in sent()] == [None, resolution]


@pytest.mark.parametrize("field", ["kind", "source"])
def test_a_rule_that_now_looks_elsewhere_does_not_say_that_the_trouble_cleared(source, hook, field):
    made = rule("wait_age", 1, hook)
    ingest(source.pk, [queue(0)])
    evaluate()
    setattr(made, field, "failures" if field == "kind" else Source.objects.create(name="other", kind="pushed"))
    made.save()
    evaluate()
    assert [data["resolution"] for data in sent()] == [None, "rule_removed"]


def test_a_worker_that_was_overtaken_writes_nothing(source, hook, monkeypatch):
    def overtaken(scope):
        found = list(conditions.wait_age(scope))
        monkeypatch.undo()
        evaluate()
        ingest(source.pk, [queue(1, count=0)])
        evaluate()
        return found

    rule("wait_age", 1, hook)
    ingest(source.pk, [queue(0)])
    monkeypatch.setitem(conditions.CONDITIONS, "wait_age", overtaken)
    evaluate()
    assert states() == ["firing", "resolved"]


def test_an_alert_does_not_change_unless_its_message_is_stored(source, hook, monkeypatch):
    rule("wait_age", 1, hook)
    ingest(source.pk, [queue(0)])
    monkeypatch.setattr(outbox, "post", lambda *_, **__: 1 / 0)
    evaluate()
    assert not Alert.objects.exists()


def test_a_rule_that_breaks_does_not_stop_the_others(source, hook, monkeypatch, caplog):
    rule("failures", 1, hook)
    rule("wait_age", 1, hook)
    ingest(source.pk, [queue(0)])
    monkeypatch.setitem(conditions.CONDITIONS, "failures", lambda scope: 1 / 0)
    evaluate()
    assert states() == ["firing"]
    assert "'failures rule' could not be checked" in caplog.text


def test_each_crowded_node_has_its_own_alert(source, hook):
    rule("node_starting", 2, hook)
    silence(node="n3")
    ingest(source.pk, [*starting(3), *starting(2, "n2"), *starting(4, "n3")])
    evaluate()
    assert [data["title"] for data in sent()] == ["3 starting on node n1, more than 2"]
    ingest(source.pk, [allocation("n1-0", 1, None, placed=0, started=1)])
    evaluate()
    assert states() == ["firing", "resolved"]


def test_many_crowded_nodes_make_no_storm(source, hook):
    rule("node_starting", 0, hook)
    ingest(source.pk, [fact for number in range(30) for fact in starting(1, f"n{number}")])
    evaluate()
    ingest(source.pk, starting(9, "worst"))
    evaluate(20)
    assert states() == ["firing"] * (groups.MOST_SEPARATE_ALERTS + 1)
    assert Alert.objects.latest("pk").details.title.startswith("11 more nodes")


@pytest.mark.parametrize(
    ("limit", "titles"),
    [
        (
            {"kind": "starting", "per": "node", "max": 1},
            ["2 starting on node n1, over the limit of 1 starting per node"],
        ),
        ({"kind": "active", "per": "node", "max": 2}, ["3 active on node n1, over the limit of 2 active per node"]),
        ({"kind": "active", "per": "pool", "max": 3}, ["4 active in pool p, over the limit of 3 active per pool"]),
        ({"kind": "starting", "per": "source", "max": 2}, ["3 starting in ci, over the limit of 2 starting in all"]),
        ({"kind": "starting", "per": "node", "max": 2}, []),
        ({"kind": "starting", "per": "node", "max": 1, "node": "n2"}, []),
        ({"kind": "starting", "per": "node", "max": 1, "mode": "enforce"}, []),
        ({"kind": "starting", "per": "node", "max": 1, "namespace": "other"}, []),
        (
            {"kind": "starting", "per": "node", "max": 1, "namespace": "def*"},
            ["2 starting on node n1, over the limit of 1 starting per node for matching namespaces"],
        ),
        (
            {"kind": "starting", "per": "namespace", "max": 2},
            ["3 starting in namespace default, over the limit of 2 starting per namespace"],
        ),
    ],
)
def test_passing_a_watch_limit_fires_below_the_threshold(source, hook, limit, titles):
    rule("node_starting", 100, hook)
    Limit.objects.create(source=source, **{"mode": "watch"} | limit)
    running = allocation("r", 0, None, started=0)
    ingest(source.pk, [node(pool="p"), node("n2", pool="p"), *starting(2), running, *starting(1, "n2")])
    evaluate()
    assert [data["title"] for data in sent()] == titles


def test_a_node_stays_limited_while_its_waiters_come_and_go(source, hook):
    def hold(name, holding):
        return facts.Hold(key(name), name, time.time(), holding, "n1")

    rule("node_limited", 60, hook)
    ingest(source.pk, [node(), hold("a", True)])
    evaluate()
    Alert.objects.update(since=time.time() - 50, seen_at=time.time() - 50)
    ingest(source.pk, [hold("b", True), hold("a", False)])
    evaluate()
    assert states() == []
    evaluate(15)
    [data] = sent()
    assert (data["node"], data["examples"][0]["job"]) == ("n1", "b")
    ingest(source.pk, [hold("b", False)])
    evaluate(16)
    assert states() == ["firing", "resolved"]


def test_failures_count_only_within_the_window(source, hook):
    rule("failures", 2, hook, window=600, job="build")
    silence(reason="capacity")
    ingest(source.pk, [failure("old", 900), failure("a", 300), failure("b", 9), failure("x", 9, "other")])
    evaluate()
    assert states() == []
    ingest(source.pk, [failure("c", 0)])
    evaluate()
    assert [(data["title"], data["summary"]) for data in sent()] == [
        ("3 failures in 10 min", "The latest: Exited with code 2.")
    ]
    evaluate(400)
    assert states() == ["firing", "resolved"]


def test_only_what_is_over_expires(source, hook):
    rule("wait_age", 1, hook)
    silence(job="other")
    ingest(source.pk, [queue(0), queue(0, reason="port", work=key("brief"))])
    evaluate()
    ingest(source.pk, [queue(1, count=0, work=key("brief"))])
    evaluate()

    def expired(days):
        return {label: rows.count() for label, rows in expiry.expired(time.time() + days * 86400)}

    assert expired(days=29) == {"webhook deliveries": 0, "resolved alerts": 0, "silences": 0}
    assert expired(days=31) == {"webhook deliveries": 3, "resolved alerts": 1, "silences": 1}


@pytest.mark.skipif(connection.vendor != "postgresql", reason="SQLite is on one machine")
def test_a_worker_that_freezes_in_mid_write_does_not_stop_the_others(transactional_db, source, hook):
    def freeze_while_another_evaluates(change):
        patch.undo()
        other.submit(evaluate).result(60)
        evaluation.write(change)

    rule("wait_age", 60, hook)
    ingest(source.pk, [queue(0)])
    with ThreadPoolExecutor(1) as other, pytest.MonkeyPatch.context() as patch:
        patch.setattr("dashboard.ledger.transactions.IDLE_TIMEOUT", 3)
        patch.setattr(evaluation, "write", freeze_while_another_evaluates)
        with pytest.raises(OperationalError):
            evaluate()
        other.submit(lambda: connection.close()).result()
    assert states() == ["firing"]
