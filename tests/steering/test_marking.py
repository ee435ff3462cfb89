import time
from dataclasses import replace

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from dashboard import facts
from dashboard.ledger.models import NodeRecord, Source
from dashboard.ledger.writer import write
from dashboard.sources.base import Refused, Unreachable
from dashboard.sources.kinds import KINDS
from dashboard.steering.marking import MARK, steer_all
from dashboard.steering.models import Line, Steering
from tests.support.facts import T, key, node

MARKED = facts.Shape(attributes={MARK: "true"})
SECRET = "5ec2e7-token"


class Cluster:
    """A live source whose scheduler records the marks that it is sent."""

    def __init__(self):
        self.sent, self.tokens, self.failing = [], set(), {}
        live = {"reported_state": "live", "last_heard_at": time.time() + 3600, "lease_until": time.time() + 3600}
        self.source = Source.objects.create(name="prod", kind="steered", address="http://nomad:4646", **live)
        write(self.source, [node("n1"), node("n2")])

    def mark_busy(self, settings, token, node_key, busy):
        self.tokens.add(token)
        if node_key in self.failing:
            raise self.failing[node_key]
        self.sent.append((node_key, busy))

    def hold(self, allocation, at, holding=True, node="n1"):
        write(self.source, [facts.Hold(key(), allocation, T + at, holding, node)])

    def steer(self, at):
        """Returns what that pass sent."""
        self.sent = []
        steer_all(T + at)
        return self.sent


@pytest.fixture
def cluster(db, monkeypatch, operator):
    kind = replace(KINDS["nomad"], name="steered", follow=print, mark_busy=lambda *given: cluster.mark_busy(*given))
    monkeypatch.setitem(KINDS, "steered", kind)
    cluster = Cluster()
    form = {"source": cluster.source.pk, "enabled": "on", "token": f" {SECRET}\n", "mark_after": 30, "clear_after": 60}
    assert operator.post("/admin/steering/steering/add/", form).status_code == 302
    cluster.admin = f"/admin/steering/steering/{Steering.objects.get().pk}"
    return cluster


def test_a_lasting_line_marks_its_node_once_and_a_lasting_calm_clears_it(cluster, viewer):
    page = NodeRecord.objects.get(key="n1").get_absolute_url()
    cluster.hold("a", 0)
    assert cluster.steer(29) == []
    assert "Marked busy" not in viewer.get(page).text
    assert cluster.steer(30) == [("n1", True)]
    assert "Marked busy" in viewer.get(page).text
    cluster.hold("a", 31, False)
    assert cluster.steer(32) == []
    write(cluster.source, [node("n1", 40, shape=MARKED)])
    cluster.hold("b", 80)
    assert cluster.steer(81) == []
    cluster.hold("b", 82, False)
    assert cluster.steer(83) == cluster.steer(142) == []
    assert cluster.steer(143) == [("n1", False)]
    assert cluster.tokens == {SECRET}
    cluster.steer(146)
    assert not Line.objects.exists()


def test_a_line_that_keeps_moving_still_counts_and_a_broken_one_does_not(cluster):
    for name in ("n1", "n2"):
        cluster.hold(f"{name}-a", 0, node=name)
    cluster.steer(1)
    cluster.hold("n1-b", 15)
    for name in ("n1", "n2"):
        cluster.hold(f"{name}-a", 16, False, name)
    cluster.steer(17)
    cluster.hold("n2-b", 18, node="n2")
    assert cluster.steer(31) == [("n1", True)]


def test_a_mark_without_a_record_is_cleared_unless_its_node_has_a_line(cluster):
    write(cluster.source, [node("n1", 1, shape=MARKED), node("n2", 1, shape=MARKED)])
    cluster.hold("a", 1)
    assert cluster.steer(2) == [("n2", False)]


def test_a_mark_that_somebody_removed_is_set_again(cluster):
    cluster.hold("a", 0)
    assert cluster.steer(30) == [("n1", True)]
    assert cluster.steer(60) == []
    assert cluster.steer(91) == [("n1", True)]


def test_a_crash_while_telling_leaves_the_mark_on_record(cluster):
    cluster.hold("a", 0)
    cluster.failing["n1"] = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        cluster.steer(30)
    cluster.failing.clear()
    Steering.objects.update(enabled=False)
    assert cluster.steer(31) == [("n1", False)]


@pytest.mark.parametrize("change", [{"enabled": False}, {"reported_state": "stale"}, {"frozen_at": T}])
def test_nothing_is_contacted_while_the_source_is_not_live(cluster, change):
    cluster.hold("a", 0)
    Source.objects.update(**change)
    cluster.steer(100)
    assert cluster.tokens == set()


def test_a_pass_that_is_under_way_is_not_joined(cluster):
    cluster.hold("a", 0)
    inner, record = [], cluster.mark_busy
    cluster.mark_busy = lambda *given: (inner.append(given), steer_all(T + 31), record(*given))
    assert cluster.steer(30) == [("n1", True)]
    assert len(inner) == 1


def test_one_unreachable_node_holds_up_no_other_and_is_tried_later(cluster, viewer, operator):
    cluster.hold("a", 0)
    cluster.hold("b", 0, node="n2")
    cluster.failing["n1"] = Unreachable("<b>No path to node")
    assert cluster.steer(30) == [("n2", True)]
    assert "&lt;b&gt;No path to node" in viewer.get(NodeRecord.objects.get(key="n1").get_absolute_url()).text
    assert "n1: &lt;b&gt;No path" in operator.get("/admin/steering/steering/").text
    cluster.failing.clear()
    assert cluster.steer(33) == []
    assert cluster.steer(45) == [("n1", True)]


def test_a_refused_token_is_shown_and_tried_later(cluster, operator):
    cluster.hold("a", 0)
    cluster.failing["n1"] = Refused("It needs node:write.")
    cluster.steer(30)
    assert "It needs node:write." in operator.get("/admin/steering/steering/").text
    cluster.failing.clear()
    assert cluster.steer(33) == []
    assert cluster.steer(45) == [("n1", True)]
    assert Steering.objects.get().problem == ""


def test_the_token_is_sealed_kept_and_sent_only_to_its_own_address(cluster, operator):
    assert SECRET not in Steering.objects.get().sealed_token + operator.get(f"{cluster.admin}/change/").text
    operator.post(f"{cluster.admin}/change/", {"enabled": "on", "token": "", "mark_after": 5, "clear_after": 5})
    assert (Steering.objects.get().token, Steering.objects.get().mark_after) == (SECRET, 5)
    Source.objects.update(address="http://elsewhere:4646")
    cluster.hold("a", 0)
    cluster.steer(30)
    assert cluster.tokens == set()
    assert "Enter the steering token again" in Steering.objects.get().problem


def test_it_is_deleted_only_once_its_marks_are_cleared(cluster, operator):
    cluster.hold("a", 0)
    cluster.steer(30)
    assert "Turn steering off" in operator.post(f"{cluster.admin}/delete/", {"post": "yes"}).text
    operator.post(f"{cluster.admin}/change/", {"mark_after": 30, "clear_after": 60})
    assert cluster.steer(31) == [("n1", False)]
    operator.post(f"{cluster.admin}/delete/", {"post": "yes"})
    assert not Steering.objects.exists()
    assert not Line.objects.exists()


def test_a_source_that_cannot_be_steered_is_not_offered(operator, source):
    form = {"source": source.pk, "enabled": "on", "mark_after": 30, "clear_after": 60}
    assert "Select a valid choice" in operator.post("/admin/steering/steering/add/", form).text


def test_a_pass_costs_the_same_for_many_lines_and_next_to_nothing_for_none(cluster):
    def queries(lines, at):
        write(cluster.source, [facts.Hold(key(), f"a{number}", T, True, f"n{number}") for number in range(lines)])
        with CaptureQueriesContext(connection) as made:
            cluster.steer(at)
        return len(made)

    cluster.steer(0)
    assert queries(0, 1) == 3
    assert queries(2, 2) >= queries(200, 3)
    assert Line.objects.count() == 200
