"""Pending builds in states that Concourse's source allows and no recording holds."""

from dashboard.sources.concourse import wire
from dashboard.sources.concourse.pending import CHECKING, PendingExplainer, PipelineBuilds
from dashboard.sources.concourse.pipelines import CachedPipeline, digest

NOW = 1_800_000_000
CLEAR, FULL = wire.Preparation(), wire.Preparation(max_running_builds="blocking")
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


def words(subject, preparation, *others, checked=NOW, **changes):
    pipeline = CachedPipeline(digest=digest(CONFIG), resources={"tools": wire.Resource("tools", checked)})
    usual = {"age": 60, "now": NOW, "waits_for_checks": True, "scheduler_paused": False}
    line = PipelineBuilds([(subject, preparation), *others])
    return PendingExplainer(subject, preparation, pipeline, line, **usual | changes).explain().explanation


def test_a_young_build_alarms_nobody_and_an_old_one_says_what_was_ruled_out():
    assert words(build(1), CLEAR, age=1).verdict == "clears"
    old = words(build(1), CLEAR)
    assert (old.reason, old.verdict) == ("unknown", "unknown")
    assert sum(item.text.startswith("Ruled out") for item in old.evidence) == 4


def test_a_flag_with_nobody_behind_it_is_not_believed():
    assert words(build(2), FULL, (build(1, "unit", "started"), None)).reason == "unknown"


def test_an_older_pending_build_of_the_group_comes_first_unless_it_cannot_start():
    assert "shop/migrate #1, also pending" in words(build(2), FULL, (build(1, "migrate"), CLEAR)).summary
    paused = wire.Preparation(paused_job="blocking")
    assert words(build(2), FULL, (build(1, "migrate"), paused)).reason == "unknown"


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
    assert words(build(2, "migrate"), FULL, (build(1), lost)).reason == "unknown"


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
