"""An alert says `cleared` only when its trouble has gone, and says what the trouble last was."""

import time

import pytest

from dashboard import facts
from dashboard.alerts import conditions
from dashboard.alerts.models import AlertRule
from dashboard.ingest import ingest
from dashboard.ledger.models import Source
from dashboard.limits.models import Limit
from tests.support.alerts import evaluate, rule, sent, stuck
from tests.support.facts import T, allocation, key


def resolutions():
    return [data["resolution"] for data in sent() if data["state"] == "resolved"]


@pytest.mark.parametrize(
    ("kind", "edit"),
    [
        ("wait_age", {"threshold": 10**9}),
        ("wait_age", {"namespace": "pay"}),
        ("wait_age", {"verdict": "clears"}),
        ("wait_age", {"group_by": ["job"]}),
        ("queue_depth", {"threshold": 5}),
        ("failures", {"window": 10}),
    ],
)
def test_editing_a_rule_does_not_clear_its_alert(source, hook, kind, edit):
    rule(kind, 0, hook)
    ingest(source.pk, [stuck("shop"), facts.Failure(key(), "a", time.time() - 60, "Exited")])
    evaluate()
    AlertRule.objects.update(**edit)
    evaluate()
    assert resolutions() == ["rule_removed"]


def test_an_alert_that_outlives_an_edit_can_still_clear(source, hook):
    rule("wait_age", 0, hook)
    ingest(source.pk, [stuck("shop")])
    evaluate()
    AlertRule.objects.update(threshold=5, namespace="shop")
    evaluate()
    AlertRule.objects.update(name="Renamed", hold_for=600)
    ingest(source.pk, [stuck("shop", count=0, at=1)])
    evaluate()
    assert resolutions() == ["cleared"]


@pytest.mark.parametrize("edit", [{"max": 9}, {"mode": "enforce"}])
def test_editing_a_watch_limit_does_not_clear_its_alert(source, hook, edit):
    rule("node_starting", 100, hook)
    Limit.objects.create(source=source, kind="starting", per="node", max=1, mode="watch")
    ingest(source.pk, [allocation("a", 0), allocation("b", 0)])
    evaluate()
    Limit.objects.update(**edit)
    evaluate()
    assert resolutions() == ["rule_removed"]


@pytest.mark.parametrize(
    ("edit", "resolution"),
    [
        ({"enabled": False}, "source_removed"),
        ({"stale_after": None}, "source_removed"),
        ({"last_heard_at": 4e9}, "cleared"),
    ],
)
def test_a_stale_source_clears_only_when_it_is_heard(source, hook, edit, resolution):
    rule("source_stale", 0, hook)
    Source.objects.update(stale_after=1, last_heard_at=T)
    evaluate()
    Source.objects.update(**edit)
    evaluate()
    assert resolutions() == [resolution]


@pytest.mark.parametrize("kind", ["wait_age", "queue_depth"])
@pytest.mark.parametrize("has_fired", [False, True])
def test_work_that_stops_as_it_is_described_leaves_no_empty_alert(source, hook, kind, has_fired, monkeypatch):
    def stopped_meanwhile(scope):
        found = list(getattr(conditions, kind)(scope))
        ingest(source.pk, [stuck("shop", count=0, at=1)])
        return found

    rule(kind, 0, hook)
    ingest(source.pk, [stuck("shop")])
    if has_fired:
        evaluate()
    monkeypatch.setitem(conditions.CONDITIONS, kind, stopped_meanwhile)
    evaluate(20)
    evaluate(21)
    assert [(data["count"], len(data["examples"])) for data in sent()] == [(1, 1)] * 2 * has_fired
