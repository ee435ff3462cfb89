"""Pending builds in states that Concourse's source allows and no recording holds."""

import pytest

from dashboard.sources.concourse import wire
from dashboard.sources.concourse.dependencies import blocked, find_blockers
from dashboard.sources.concourse.history import JobHistory
from dashboard.sources.concourse.pending import PendingExplainer
from dashboard.sources.concourse.pipeline_builds import CHECKING, PipelineBuilds
from dashboard.sources.concourse.pipelines import CachedPipeline, CheckProgress, digest
from dashboard.sources.concourse.workers import Fleet

NOW = 1_800_000_000
CLEAR, FULL = wire.Preparation(), wire.Preparation(max_running_builds="blocking")
PAUSED = wire.Preparation(paused_job="blocking")
NOT_PASSED = "no satisfiable builds from passed jobs found for set of inputs"
GETS = [{"get": "code", "trigger": True}, {"get": "built", "passed": ["un*"]}, {"get": "tools", "version": {"a": "1"}}]
CONFIG = {
    "resources": [{"name": "tools", "check_every": "1h30m"}],
    "jobs": [
        {"name": "deploy", "serial_groups": ["live"], "plan": [{"in_parallel": {"steps": GETS}}]},
        {"name": "migrate", "serial_groups": ["live"]},
        {"name": "unit"},
        {"name": "live", "serial": True},
    ],
}


def build(pk, job="deploy", status="pending", **fields):
    return wire.Build(pk, "main", str(pk), status, job, 1, "shop", **fields)


def lacking(**reasons):
    return wire.Preparation(inputs_satisfied="blocking", missing_input_reasons=reasons)


def fleet(state="running"):
    return Fleet([wire.Worker("w1", state)], {}, frozenset(), "2.5", admin=False)


def words(subject, preparation, *others, checked=NOW, check=None, finished=(), config=CONFIG, cached=None, **changes):
    """Explains every pending build as the connector does, and returns the explanation of the first."""
    resources = {"tools": wire.Resource("tools", checked, build=check)}
    pipeline, history = CachedPipeline(digest=digest(config), resources=resources, **cached or {}), JobHistory()
    for ended in finished:
        history.add(ended)
    usual = {"age": 60, "now": NOW, "steady_since": 0, "waits_for_checks": True, "scheduler_paused": False}
    usual |= {"fleet": fleet(), "sees_workers": True}
    pairs = [(subject, preparation), *others]
    builds = PipelineBuilds(pipeline, pairs, {}, history)
    waits = [PendingExplainer(*pair, builds, **usual | changes).explain() for pair in pairs if pair[0].pending]
    return blocked(waits[0].explanation, find_blockers(builds.ends.values()).get(builds.ends[subject.id]), "main")


def test_a_young_build_alarms_nobody_and_an_old_one_says_what_was_ruled_out():
    assert words(build(1), CLEAR, age=1).verdict == "clears"
    old = words(build(1), CLEAR)
    assert (old.reason, old.verdict) == ("unknown", "unknown")
    assert sum(item.text.startswith("Ruled out") for item in old.evidence) == 4


def test_a_flag_with_nobody_behind_it_needs_action_unless_it_may_only_lag():
    found = words(build(2), FULL, (build(1, "unit", "started"), None))
    assert (found.reason, found.verdict) == ("max_in_flight", "needs_action")
    assert "`fly abort-build --build=2`" in found.advice
    assert words(build(2), FULL, steady_since=NOW - 5).verdict == "clears"
    assert words(build(2), FULL, finished=[build(1, "migrate", "succeeded", end_time=NOW - 5)]).verdict == "clears"
    assert words(build(2), FULL, config={}).reason == "unknown"


def test_an_older_pending_build_of_the_group_comes_first():
    found = words(build(2), FULL, (build(1, "migrate"), CLEAR), age=1)
    assert ("shop/migrate #1, also pending" in found.summary, found.verdict) == (True, "clears")
    assert words(build(2), FULL, (build(1, "migrate"), CLEAR)).verdict == "unknown"


def test_a_paused_build_is_blamed_only_when_the_flag_lasts():
    assert words(build(2), FULL, (build(1, "migrate"), PAUSED), steady_since=NOW).reason == "unknown"
    found = words(build(2), FULL, (build(1, "migrate"), PAUSED))
    assert "shop/migrate #1, also pending, may hold the slot" in found.summary
    assert (found.verdict, found.advice) == (
        "needs_action",
        "Unpause it: `fly unpause-job --job=shop/migrate --team=main`.",
    )


def test_a_holder_is_named_before_the_flag_catches_up():
    assert "shop/migrate #1 is running" in words(build(2), CLEAR, (build(1, "migrate", "started"), None)).summary


def test_a_serial_job_is_in_the_serial_group_of_its_own_name():
    for job, holder in (("deploy", "live"), ("live", "deploy")):
        summary = words(build(2, job), FULL, (build(1, holder, "started"), None)).summary
        assert f"serial group live runs one build at a time, and shop/{holder} #1 is running" in summary


def test_a_pending_build_keeps_the_slot_that_it_got_before_it_lost_an_input():
    lost = lacking(code="latest version of resource not found")
    found = words(build(2, "migrate"), FULL, (build(1), lost))
    assert ("shop/deploy #1, also pending" in found.summary, found.verdict) == (True, "unknown")
    lost.max_running_builds = "blocking"
    assert words(build(2, "migrate"), FULL, (build(1), lost)).summary.startswith("Stuck at its limit")


def test_a_missing_version_ranks_above_the_flag_that_it_sets():
    preparation = lacking(code="a new reason", tools="input is not included in resolved candidates")
    preparation.max_running_builds = "blocking"
    found = words(build(2), preparation, (build(1, "migrate", "started"), None))
    assert found.summary == "Waiting for an input: code: a new reason."


def test_a_running_upstream_job_may_clear_it():
    preparation = lacking(built="no satisfiable builds from passed jobs found for set of inputs")
    assert words(build(2), preparation).verdict == "needs_action"
    assert words(build(2), preparation, (build(1, "unit", "started"), None)).verdict == "clears"


def test_a_rerun_is_not_blamed_on_the_jobs_next_inputs():
    found = words(build(5, rerun_of=wire.Reference(1, "1")), lacking(code="latest version of resource not found"))
    assert (found.reason, "#1 never got its inputs" in found.advice) == ("unknown", True)


def test_a_manual_build_does_not_wait_for_the_check_of_a_passed_input():
    found = words(build(1, created_by="me"), lacking(built=CHECKING, code=CHECKING))
    assert found.summary == "Waiting for an input: code is due for a check."


def test_an_overdue_check_holds_only_automatic_builds_from_8_2():
    overdue = NOW - 60 - 5401  # It must have been due before the build came.
    assert "tools is due" in words(build(1), CLEAR, checked=overdue).summary
    assert "tools is due" in words(build(1), CLEAR, checked=0).summary
    assert words(build(1), CLEAR, checked=overdue + 2).reason == "unknown"
    assert words(build(1), CLEAR, checked=overdue, waits_for_checks=False).reason == "unknown"
    assert words(build(1, created_by="me"), CLEAR, checked=overdue).reason == "unknown"


def test_a_paused_scheduler_needs_action():
    found = words(build(1), CLEAR, scheduler_paused=True)
    assert (found.reason, found.verdict) == ("scheduler", "needs_action")
    found = words(build(2), FULL, (build(1, status="started"), None), scheduler_paused=True)
    assert (found.reason, found.verdict) == ("max_in_flight", "needs_action")


@pytest.mark.parametrize(
    ("upstream", "age", "verdict"),
    [(CLEAR, 1, "clears"), (CLEAR, 60, "unknown"), (None, 1, "unknown"), (PAUSED, 1, "needs_action")],
)
def test_a_build_is_no_better_off_than_its_upstream_build(upstream, age, verdict):
    assert words(build(2), lacking(built=NOT_PASSED), (build(1, "unit"), upstream), age=age).verdict == verdict


def test_an_upstream_job_that_keeps_failing_is_not_counted_on():
    failures = [build(pk, "unit", "failed", end_time=pk) for pk in (1, 2, 3)]
    arguments = build(5), lacking(built=NOT_PASSED), (build(4, "unit", "started"), None)
    assert words(*arguments, finished=failures[1:]).verdict == "clears"
    found = words(*arguments, finished=failures)
    assert (found.verdict, found.advice) == ("unknown", "Find out why shop/unit #3 failed.")


def test_every_upstream_job_must_pass():
    config = {"jobs": [*CONFIG["jobs"], {"name": "unpack"}]}
    arguments = build(5), lacking(built=NOT_PASSED), (build(4, "unit", "started"), None)
    found = words(*arguments, config=config, finished=[build(1, "unpack", "failed")])
    assert (found.verdict, "trigger-job --job=shop/unpack" in found.advice) == ("unknown", True)
    assert words(*arguments, config=config, finished=[build(1, "unpack", "succeeded")]).verdict == "clears"


def test_a_build_that_holds_the_slot_that_its_upstream_needs_is_a_deadlock():
    config = {"jobs": [CONFIG["jobs"][0], {"name": "unit", "serial_groups": ["live"]}]}
    pairs = (build(1), lacking(built=NOT_PASSED)), (build(2, "unit"), FULL)
    for subject, other in pairs, pairs[::-1]:
        found = words(*subject, other, config=config)
        assert found.summary.endswith("shop/deploy #1 and shop/unit #2 wait for each other.")
        assert (found.verdict, found.advice) == ("needs_action", "Abort shop/deploy #1: `fly abort-build --build=1`.")


def test_a_long_chain_names_only_its_end():
    jobs = [{"name": f"j{n}", "plan": [{"get": "built", "passed": [f"j{n + 1}"]}]} for n in range(2001)]
    first, *rest = [(build(n + 1, f"j{n}"), lacking(built=NOT_PASSED) if n < 2000 else PAUSED) for n in range(2001)]
    found = words(*first, *rest, config={"jobs": jobs})
    assert found.verdict == "needs_action"
    assert found.summary.endswith("passed job j1. shop/j2000 #2001 is held up: job shop/j2000 is paused.")


def test_a_rerun_at_the_limit_is_held_by_the_jobs_missing_input():
    preparation = lacking(built=NOT_PASSED)
    preparation.max_running_builds = "blocking"
    found = words(build(5, rerun_of=wire.Reference(1, "1")), preparation)
    assert (found.reason, found.verdict) == ("inputs", "needs_action")


@pytest.mark.parametrize(
    ("changes", "verdict", "said"),
    [
        ({}, "clears", "`fly check-resource --resource=shop/tools --team=main` runs it now"),
        ({"age": 301}, "unknown", "has not begun"),
        ({"fleet": fleet("landed")}, "needs_action", "no worker is running"),
        ({"check": wire.Check(9, "failed")}, "unknown", "its last one failed"),
    ],
)
def test_a_due_check_clears_only_if_it_will_run(changes, verdict, said):
    found = words(build(1, created_by="me"), lacking(tools=CHECKING), **changes)
    assert (found.verdict, said in found.summary + found.advice) == (verdict, True)


def test_a_check_is_not_late_while_the_build_waits_for_its_slot():
    preparation = wire.Preparation(max_running_builds="blocking", missing_input_reasons={"tools": CHECKING})
    assert (
        words(build(2, created_by="me"), preparation, (build(1, status="started"), None), age=900).verdict == "clears"
    )
    ended = build(1, status="succeeded", end_time=NOW - 5)
    assert words(build(2, created_by="me"), lacking(tools=CHECKING), age=900, finished=[ended]).verdict == "clears"


@pytest.mark.parametrize(
    ("status", "progress", "verdict", "said"),
    [
        ("started", CheckProgress("w1"), "clears", "on w1."),
        ("started", CheckProgress("w0"), "unknown", "on w0, which Concourse no longer lists"),
        ("started", CheckProgress(waits_for_worker=True), "unknown", "waiting for a worker"),
        ("errored", CheckProgress(error="no workers satisfying: tag 'dmz'"), "needs_action", "may use has tag dmz"),
    ],
)
def test_a_checks_events_say_what_holds_it(status, progress, verdict, said):
    preparation, check = lacking(tools="latest version of resource not found"), wire.Check(9, status, NOW - 5)
    found = words(build(1), preparation, check=check, cached={"checks": {9: progress}})
    assert (found.verdict, said in found.summary + found.advice) == (verdict, True)


def test_names_in_commands_are_quoted():
    found = words(wire.Build(1, "-t; x", "1", "pending", "$(id)'", 1, "shop"), PAUSED)
    assert """--job='shop/$(id)'"'"'' --team='-t; x'`""" in found.advice
