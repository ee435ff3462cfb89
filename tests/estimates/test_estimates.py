"""Estimates, from events or facts through the periodic task to the API and the pages."""

import time
from datetime import datetime
from types import SimpleNamespace

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from dashboard import facts, ingest
from dashboard.client import estimates as wording
from dashboard.common.viewer import READER, NamespaceGrant, Viewer
from dashboard.estimates import making, queries, queues, renewal
from dashboard.estimates.models import EstimateSample, ForecastRecord
from dashboard.estimates.new_work import estimate_for_new_work
from dashboard.estimates.tasks import estimate_starts
from dashboard.explain.reasons import usual
from dashboard.facts import Claim, Explanation, Need, Reason, Room, Rule, Shape, Verdict, WorkKey
from dashboard.ledger.models import Source
from dashboard.site.expiry import sweep
from dashboard.transitions.models import PendingPush
from tests.limits.support import Caller
from tests.support.events import push


@pytest.fixture
def clock(monkeypatch):
    """Stops the clock. A test moves it by adding to `clock.now`, and `clock.zero` is where it began."""
    clock = SimpleNamespace(now=float(int(time.time())), zero=float(int(time.time())))
    monkeypatch.setattr(time, "time", lambda: clock.now)
    # How long things really take on this machine must not decide which forecasts are due.
    monkeypatch.setattr(renewal, "gate_pressure", SimpleNamespace(high=False))
    monkeypatch.setattr(renewal, "SOURCE_BURST", 600)
    monkeypatch.setattr(renewal, "CHEAP", 600)
    renewal.source_budget.cache_clear()
    monkeypatch.setattr(renewal, "routine_budget", renewal.CpuBudget(1, 600))
    monkeypatch.setattr(renewal, "LONGEST_RUN", 600)
    queries.load_forecast.cache_clear()
    return clock


@pytest.fixture
def tell(client_with, source, clock):
    pusher = client_with("ingest", source=source)
    return lambda *events: push(pusher, *(event | {"time": clock.zero + event["time"]} for event in events))


@pytest.fixture
def estimates(api, clock):
    """Runs the task, and returns each open wait's seconds to p50 and copies ahead, or why it has no estimate."""

    def read(run=True):
        if run:
            estimate_starts()
        read.waits = {wait["name"]: wait for wait in api.get("/api/v1/waits/?open=true").json()["results"]}
        return {
            name: (round(seconds(wait, "p50")), wait["estimate"]["ahead"]) if wait["estimate"] else wait["no_estimate"]
            for name, wait in read.waits.items()
        }

    def seconds(wait, bound):
        return datetime.fromisoformat(wait["estimate"][bound]).timestamp() - clock.now

    return read


def waits(name, at, job="build", **fields):
    return {"type": "work.waiting", "time": at, "job": job, "name": name, **fields}


def runs(name, began, ended=None, job="build", node="n1"):
    about = {"job": job, "name": name, "allocation": name, "node": node}
    end = [] if ended is None else [about | {"type": "allocation.ended", "time": ended, "outcome": "succeeded"}]
    return [about | {"type": "allocation.started", "time": began}, *end]


def history(length=100, count=12, **where):
    return [
        event
        for n in range(count)
        for event in runs(f"old-{n}", -50_000 + n * 2000, -50_000 + n * 2000 + length, **where)
    ]


def test_a_pushed_queue_without_sizes_is_taken_to_have_as_many_slots_as_are_in_use(tell, estimates, viewer):
    tell(*history(), *runs("r1", -70), *runs("r2", -40, node="n2"))
    tell(waits("a", -3), waits("b", -2, count=2), waits("c", -1), waits("urgent", 0, priority=5))
    assert estimates(run=False)["a"] == "An estimate has not been worked out yet."
    assert estimates() == {"urgent": (30, 0), "a": (60, 1), "b": (130, 2), "c": (230, 4)}
    assert estimates.waits["a"]["estimate"]["basis"] == "Based on simulating its pool with the times of 12 past runs."
    for page in ("/", estimates.waits["a"]["url"]):
        assert "<b>Likely to start in about 1 min</b>; 9 times in 10 by <time" in viewer.get(page).text


def test_pushed_sizes_decide_which_end_makes_room(tell, estimates):
    tell({"type": "node.seen", "time": -60_000, "node": "n1", "memory": 1000, "pool": "linux"}, *history())
    for name, began in (("r1", -80), ("r2", -30)):
        tell(waits(name, began, memory=500, cpu=100), *runs(name, began))
    tell(waits("large", -1, memory=900, pool="linux"))
    assert estimates() == {"large": (70, 0)}


def test_there_is_none_where_it_would_mislead(tell, estimates, source, clock):
    tell(*runs("r1", -70), waits("a", -3), waits("paused", -2, reason="paused"), waits("odd", -1, reason="unknown"))
    assert estimates() == {
        "a": "There is too little history for an estimate.",
        "paused": "There is no estimate, because it needs a person.",
        "odd": "There is no estimate, because it is not known whether it clears.",
    }
    tell(*history())
    clock.now += 20
    assert estimates()["a"] == (10, 0)
    Source.objects.update(stale_after=5)
    assert estimates()["a"] == "There is no estimate, because its source is stale."


def test_a_time_that_has_passed_is_never_shown_even_with_no_worker(tell, estimates, clock):
    tell(*history(), *runs("r1", -70), waits("a", -3))
    assert estimates() == {"a": (30, 0)}
    clock.now += 60
    assert estimates(run=False) == {"a": (1, 0)}
    clock.now += 600
    assert estimates(run=False) == {"a": "An estimate has not been worked out yet."}
    assert estimates()["a"][0] > 100  # The holder has far outlasted its usual time.


def test_other_reasons_are_estimated_from_similar_waits(tell, estimates):
    for n in range(20):
        tell(waits(f"old-{n}", -9000, reason="quota"), waits(f"old-{n}", -8710 + n, count=0))
    tell(waits("a", -100, reason="quota"))
    assert estimates() == {"a": (pytest.approx(200, abs=2), None)}


def test_a_serial_job_waits_for_each_earlier_build(tell, estimates):
    tell(*history(), *runs("r1", -70), *runs("other", -99, job="lint"))
    tell(waits("a", -3, reason="max_in_flight"), waits("b", -2, reason="max_in_flight"))
    assert estimates() == {"a": (30, 0), "b": (130, 1)}


def test_the_gate_gives_each_waiter_its_estimate(tell, estimates, api, source, clock):
    tell(*history(), {"type": "node.seen", "time": 0, "node": "n1", "pool": "linux", "max_active": 1})
    gate = Caller(api, source)
    for name in "rab":
        gate.ask(name, name=name, pool="linux")
    clock.now += 30
    assert estimates() == {"a": (70, 0), "b": (170, 1)}
    gate.ask("b", name="b", pool="linux")
    assert gate.last["estimate"] == estimates.waits["b"]["estimate"]
    line = wording.describe(gate.last["estimate"], clock.now)
    assert line.startswith("Likely to start in about 3 min; 9 times in 10 by ")
    assert "1 copy is ahead. Based on simulating the line at the gate" in line
    clock.now += 20
    gate.release("r")
    assert estimates() == {"b": (100, 0)}
    assert list(EstimateSample.objects.exclude(waited=None).values_list("waited", flat=True)) == [20]


def test_estimates_are_scored_by_the_starts_that_follow(tell, estimates, api, viewer, clock, source):
    tell(*history(), *runs("r1", -70), *(waits(name, -5 + n) for n, name in enumerate(["a", "b", "late", "gone"])))
    estimates()
    assert list(api.get("/api/v1/estimates/").json().values()) == [0, None, None, None]
    clock.now += 500
    tell(*runs("a", 25), *runs("b", 400), *runs("late", -1), waits("gone", 9, count=0), waits("c", 499))
    estimates()
    record = api.get("/api/v1/estimates/?source=ci").json()
    assert record == {"count": 2, "within_p50": 0.5, "within_p90": 0.5, "median_error": pytest.approx(5, abs=0.5)}
    assert api.get(f"/api/v1/estimates/?since={clock.zero + 1}").json()["count"] == 0
    assert "The later time held for 50% of the last 2 estimates." in viewer.get("/").text
    assert 'id="estimates"' in viewer.get("/delays/").text
    stranger = Viewer(READER.scopes, grants=frozenset({NamespaceGrant("other")}))
    assert queries.record_of(stranger, [source], None, None).scored == 0
    clock.now += 31 * 86_400
    sweep()
    assert not EstimateSample.objects.exclude(waited=None).exists()


def test_a_long_queue_is_one_row_and_its_back_is_estimated_from_its_pace(tell, estimates, monkeypatch, clock):
    monkeypatch.setattr(queues, "FRONT", 5)
    monkeypatch.setattr(making, "FRONT", 5)
    tell(*history(), *runs("r1", 0), *(waits(str(n), n - 30) for n in range(20)))
    found = estimates()
    assert [found[name][0] for name in ("4", "10", "19")] == pytest.approx([500, 1100, 2000], rel=0.1)
    assert (found["4"][1], found["10"][1], ForecastRecord.objects.count()) == (4, None, 1)


def test_the_task_writes_nothing_while_nothing_changes(tell, estimates, clock):
    with CaptureQueriesContext(connection) as idle:
        estimate_starts()
    assert len(idle) == 2
    tell(*history(), *runs("r1", -70), waits("a", -3))
    estimate_starts()
    with CaptureQueriesContext(connection) as unchanged:
        estimate_starts()
    assert [query["sql"] for query in unchanged if not query["sql"].startswith("SELECT")] == []


@pytest.fixture
def renewed(clock):
    """Runs the task five seconds later, and says whether it made the forecast again."""

    def run():
        clock.now += 5
        estimate_starts()
        return ForecastRecord.objects.get().stored_at == clock.now

    return run


def test_part_of_a_sources_own_budget_is_kept_for_new_waits(tell, renewed, source):
    tell(*history(), *runs("r1", -10), waits("a", -3))
    renewal.routine_budget.spend(10_000)
    renewal.source_budget(source.pk + 1).spend(10_000)
    renewal.source_budget(source.pk).spend(400)
    assert [renewed(), renewed()] == [True, False]
    tell(waits("a", 10, count=2))
    assert not renewed()
    tell(waits("b", 15))
    assert renewed()
    renewal.source_budget(source.pk).spend(10_000)
    tell(waits("c", 20))
    assert not renewed()


def test_only_cheap_estimates_for_new_waits_are_made_while_the_gate_is_slow(tell, renewed):
    tell(*history(), *runs("r1", -10), waits("a", -3))
    assert renewed()
    renewal.gate_pressure.high = True
    tell(waits("a", 5, count=2))
    assert not renewed()
    tell(waits("b", 10))
    assert renewed()
    ForecastRecord.objects.update(cost=renewal.CHEAP + 1)
    tell(waits("c", 15))
    assert not renewed()


def test_history_that_follows_its_waits_is_used_as_soon_as_it_is_all_applied(tell, renewed, source):
    tell(*runs("r1", -10), waits("a", -3))
    renewal.routine_budget.spend(10_000)
    assert renewed()
    tell(*history())
    part = PendingPush.objects.create(source=source)
    assert not renewed()
    part.delete()
    assert renewed()


def test_an_import_is_simulated_on_the_nodes_that_match_and_by_its_own_clock(estimates, clock, viewer):
    clock.now -= 5000
    source = Source.objects.create(name="saved", kind="nomad", frozen_at=(now := clock.now))
    need = Need(pool="default", rules=(Rule("${meta.os}", "=", "mac"),), room=Room(memory=600), priority=50)

    def copy(name, node, began, ended=None, kind=facts.BATCH, memory=500):
        work, claim = WorkKey("default", "build", "g"), Claim(Room(memory=memory), kind=kind)
        ended, outcome = (now + ended, facts.Outcome.SUCCEEDED) if ended else (None, None)
        return facts.Allocation(
            work, name, node, now + began, now + began, None, None, now + began, ended, outcome, "", claim
        )

    systems = {"m1": "mac", "m2": "mac", "l1": "linux"}
    shapes = {name: Shape(attributes={"meta.os": os}, room=Room(memory=1000)) for name, os in systems.items()}
    overtaken = Explanation(Reason.CAPACITY, Verdict.UNKNOWN, "Waiting.", "Later work keeps overtaking it.")
    retry = Explanation(Reason.RETRY_DELAY, Verdict.CLEARS, "Waiting.", "Wait.", due_at=now + 45)
    ingest.ingest(
        source.pk,
        [
            *(facts.Node(name, name, now - 9000, "default", shape=shape) for name, shape in shapes.items()),
            *(copy(f"old-{n}", "m1", -3000 + n * 200, -2900 + n * 200) for n in range(10)),
            *(copy("a", "m1", -20), copy("b", "m2", -90, kind=facts.SERVICE), copy("c", "l1", -95)),
            facts.Diagnosis("d", now, need, usual(Reason.CAPACITY)),
            facts.Queue(WorkKey("default", "build", "w"), now, (facts.Wait(overtaken, 1, "default", "", "d"),)),
            facts.Queue(WorkKey("default", "crash", "r"), now, (facts.Wait(retry),)),
        ],
    )
    assert estimates() == {"w": (80, 0), "r": (45, None)}
    assert "about 1 min 20 s</b>; 9 times in 10 within " in viewer.get("/").text
    newcomer = estimate_for_new_work(READER, source, WorkKey("default", "build", "g"), need)
    assert (round(newcomer.p50 - now), newcomer.ahead) == (180, 1)


def test_a_serial_group_waits_for_the_whole_build_that_is_named_as_its_holder(estimates, clock, source):
    def build(job, name, began, ended=None):
        work, began, ended = WorkKey("main", job, name), clock.now + began, ended and clock.now + ended
        step = facts.Allocation(work, job + name, "w1", began, began, started_at=began, ended_at=began + 5)
        return [step, facts.Work(work, ended or began, ended=bool(ended))]

    past = [fact for n in range(12) for fact in build("deploy", str(n), -9000 + 400 * n, -8700 + 400 * n)]
    past += [fact for n in range(12) for fact in build("smoke", str(n), -9000 + 400 * n, -8950 + 400 * n)]
    wait = facts.Wait(usual(Reason.MAX_IN_FLIGHT), holders=(WorkKey("main", "deploy", "12"),))
    queued = [facts.Queue(WorkKey("main", "smoke", name), clock.now, (wait,)) for name in "ab"]
    ingest.ingest(source.pk, [*past, *build("deploy", "12", -100), *queued])
    assert estimates() == {"a": (200, 0), "b": (250, 1)}


def test_a_limit_on_starting_moves_with_start_times_on_each_node(tell, estimates, api, source, clock):
    for n in range(12):
        [start] = runs(f"old-{n}", -8980 + 100 * n)
        tell(start | {"type": "allocation.placed", "time": -9000 + 100 * n}, start)
    gate = Caller(api, source)
    gate.limit("starting", max=1)
    for name, node in ("r", "n1"), ("a", "n1"), ("b", "n1"), ("s", "n2"), ("c", "n2"):
        gate.ask(name, node, name=name)
    clock.now += 5
    assert estimates() == {"a": (15, 0), "b": (35, 1), "c": (15, 0)}


def test_a_pushed_history_corrects_the_first_estimate_and_is_not_counted_as_its_record(tell, estimates, api):
    # This scheduler makes everything wait ten minutes although the node is idle, which no simulation can know.
    events = [{"type": "node.seen", "time": -90_000, "node": "n1", "cpu": 8000}]
    for n in range(100):
        began = -20_000 + 150 * n
        events += [waits(f"old-{n}", began - 590 - n % 20, cpu=100), *runs(f"old-{n}", began, began + 30)]
    tell(*events, waits("a", 0, cpu=100))
    assert estimates() == {"a": (pytest.approx(600, abs=15), 0)}
    assert "100 similar waits" in estimates.waits["a"]["estimate"]["basis"]
    assert api.get("/api/v1/estimates/").json()["count"] == 0


def test_nodes_and_allocations_give_their_sizes(tell, api):
    tell({"type": "node.seen", "time": 0, "node": "n1", "memory": 900}, waits("a", 0, cpu=50), *runs("a", 0))
    [node], [allocation] = (api.get(f"/api/v1/{route}/").json()["results"] for route in ("nodes", "allocations"))
    assert (node["cpu"], node["memory"], allocation["cpu"], allocation["memory"]) == (None, 900, 50, None)
