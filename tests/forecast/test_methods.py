import random

import numpy as np
import pytest

from dashboard.forecast.methods import Estimator, rehearse
from dashboard.forecast.record import Method, Trial, judge
from dashboard.forecast.scene import JobKey, Scene, Spell, Stint, Waiter, as_it_was
from dashboard.forecast.survival import SurvivalCurve
from dashboard.simulate.model import Host, Requirement
from tests.support import queues

NOW = 100_000.0
ONE = Requirement((1,))
SIMULATION, IN_ORDER, SURVIVAL = Method


def job(name):
    return JobKey("default", name, "main")


def history(name, length, count=20):
    return [Stint(0, job(name), ONE, None, n * 2000, n * 2000 + length, 0) for n in range(count)]


def running(name, age, **more):
    return Stint(0, job(name), ONE, None, NOW - age, None, 0, **more)


def waiter(name="a", age=1, requirement=ONE, copies=1):
    return Waiter(0, job(name), requirement, NOW - age, NOW - age, copies)


def p50s(waiters, stints=(), spells=(), room=1, trials=()):
    best = Estimator(Scene(NOW, waiters, spells, stints, [Host((room,))]), 500).best(trials, [SIMULATION, SURVIVAL])
    return [bounds and round(bounds.p50) for bounds in best]


def test_the_curve_allows_for_age_and_for_waits_that_are_still_open():
    lengths = np.random.default_rng(0).exponential(100, 4000)
    seen_for = np.random.default_rng(1).uniform(0, 600, 4000)
    curve = SurvivalCurve(lengths[lengths <= seen_for], seen_for[lengths > seen_for])
    assert curve.quantiles(np.array([0, 100])) == pytest.approx(np.array([[69, 230], [169, 330]]), rel=0.08)


def test_each_job_has_its_own_run_times_and_a_holder_has_only_its_rest():
    stints = [*history("a", 100), *history("b", 1000), running("b", 400)]
    assert p50s([waiter(copies=2), waiter("b"), waiter()], stints) == pytest.approx([600, 800, 1800], abs=5)


def test_a_holder_that_has_outlasted_its_short_runs_is_given_a_long_one():
    assert p50s([waiter()], [*history("a", 10, 40), *history("a", 500, 10), running("a", 100)]) == [400]


def test_there_is_no_estimate_without_history_or_behind_work_that_never_ends():
    assert p50s([waiter()], [*history("a", 100, 2), running("a", 5)]) == [None]
    assert p50s([waiter()], [*history("a", 100), running("a", 5, endless=True)]) == [None]


def test_work_that_has_long_had_room_is_estimated_from_similar_waits():
    spells = [Spell(job("a"), ONE, 0, length) for length in range(290, 311)]
    assert p50s([waiter(age=100), waiter(age=5000)], history("a", 100), spells, room=2) == [200, None]


def test_a_burst_from_one_job_drains_at_its_pace_unless_every_wait_takes_as_long():
    def bounds(lengths, stints):
        spells = [Spell(job("a"), ONE, n * 1000, n * 1000 + length) for n, length in enumerate(lengths)]
        return Estimator(Scene(NOW, [waiter()] * 40 + [waiter("b")], spells, stints)).remaining(SURVIVAL)

    varied, steady = [1.15**n for n in range(50)], range(300, 350)
    first, *_, last, other = bounds(varied, history("a", 100))
    assert last[0] > 3 * first[0]
    assert last[1] > 40 * np.mean(varied) > other[1]
    for unqueued in bounds(steady, history("a", 100)), bounds(varied, []):
        assert unqueued[39] == pytest.approx(unqueued[0])


def test_expected_arrivals_of_a_higher_priority_delay_it():
    urgent = [Stint(0, job("b"), Requirement((1,), 9), t, t, t + 80, 0) for t in range(0, 99_900, 100)]
    assert p50s([waiter()], [*history("a", 1000), running("a", 0), *urgent])[0] > 3000


def test_the_record_corrects_bounds_and_prefers_the_method_that_did_better():
    draw = random.Random(0)
    waits = [draw.uniform(10, 1000) for _ in range(600)]
    trials = [Trial({SIMULATION: (500, 900), SURVIVAL: (wait / 3, wait / 2)}, wait, True, wait) for wait in waits]
    judgement = judge(trials, [SIMULATION, SURVIVAL])
    assert judgement.ranking == [SURVIVAL, SIMULATION]
    assert judgement.factors[SURVIVAL] == pytest.approx([3, 2], rel=0.12)
    assert judgement.factors[SIMULATION] == pytest.approx([1, 1], rel=0.08)
    assert judge(trials[:20], [SIMULATION, SURVIVAL]).ranking == [SIMULATION, SURVIVAL]


def test_a_scheduler_that_is_slow_to_use_free_room_does_not_stretch_a_wait_for_room():
    slow = [Trial({SIMULATION: (0.5, 0.5)}, 8, True, time) for time in range(200)]
    assert p50s([waiter()], [*history("a", 100), running("a", 0)], trials=slow) == [100]


def test_a_few_trials_can_show_that_a_simulation_does_not_describe_the_scheduler():
    stints, spells = [*history("a", 100), running("a", 0)], [Spell(job("a"), ONE, 0, 991 + n) for n in range(21)]
    wrong = [Trial({SIMULATION: (100, 120), SURVIVAL: (900, 1100)}, 1000, True, time) for time in range(3)]
    assert [p50s([waiter()], stints, spells, trials=wrong[:count]) for count in (2, 3)] == [[100], [1000]]


def test_a_rehearsal_finds_that_an_unknown_scheduler_keeps_strict_order():
    whole = queues.supercomputer(1, 4, queues.first_come_first_served)
    scene, _ = as_it_was(whole, 4 * queues.DAY)
    assert all(stint.began_at <= scene.now >= (stint.ended_at or 0) for stint in scene.stints)
    ranking = judge(rehearse(scene, list(Method), cpu_seconds=600), list(Method)).ranking
    assert ranking[0] == IN_ORDER
