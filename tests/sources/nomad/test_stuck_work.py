"""Verdicts on work that is placed, failing or never queued. `test_recordings` checks the reasons and counts."""

import json
import time
from datetime import UTC, datetime

import pytest
from msgspec.structs import replace

from dashboard import facts
from dashboard.explain.others import name_others
from dashboard.sources.nomad import health, launches, repeats, tasks, wire
from dashboard.sources.nomad.lookups import LookupAnswer
from dashboard.sources.nomad.replay import Replay
from tests.support.following import add_source, following, rows
from tests.support.nomad import job, task
from tests.support.programs import eventually
from tests.support.recordings import Recorded, stream_of

SECOND = 10**9


class Played:
    """Holds the open waits that a recording leaves, and lets time go on from its end."""

    def __init__(self, lines, until=lambda region: False):
        self.replay, self.latest, self.facts = Replay(), {}, []
        self.region = self.replay.region
        for batch in self.replay.read(lines):
            self.take(batch)
            if until(self.region):
                break

    def take(self, batch):
        self.facts += batch
        for fact in batch:
            if isinstance(fact, facts.Queue):
                self.latest[fact.work] = fact.work.job, [wait.explanation for wait in fact.waits]
            elif isinstance(fact, facts.Allocation):
                self.latest[fact.key] = fact.work.job, [fact.waiting] if fact.waiting else []

    def after(self, seconds):
        self.region.now += seconds
        self.take(self.region.flush_facts())
        return self

    def of(self, name):
        return {found.reason.value: found for job, waits in self.latest.values() if job == name for found in waits}

    def verdicts(self, name):
        return {reason: found.verdict.value for reason, found in self.of(name).items()}


def edited(name, topic, change):
    lines = [json.loads(line) for line in stream_of(name)]
    for event in (event for line in lines for event in line.get("Events", ()) if event["Topic"] == topic):
        change(event["Payload"][topic])
    return [json.dumps(line).encode() for line in lines]


@pytest.mark.parametrize(
    ("recording", "verdicts"),
    [
        (
            "unhealthy_copies",
            {
                "rolling": {"unhealthy": "unknown", "rollout": "unknown"},
                "behind": {"template": "needs_action", "rollout": "needs_action"},
                "expired": {"unhealthy": "needs_action"},
                "manual": {"unhealthy": "needs_action"},
            },
        ),
        (
            "given_up",
            {
                **{name: {"gave_up": "needs_action"} for name in ("spent", "half", "twice", "agent")},
                **{name: {"retry_delay": "needs_action"} for name in ("looping", "moving")},
                "overlap": {"overlap": "unknown"},
                "unwritten": {"scheduler": "needs_action"},
            },
        ),
        ("frozen_node", {"migrate": {"predecessor": "unknown"}, "edge": {"node_unreachable": "unknown"}}),
        (
            "claimed_volumes",
            {"sticky": {"nodes_unavailable": "needs_action"}, "second": {"constraint": "needs_action"}},
        ),
        ("failing_checks", {"ailing": {"retry_delay": "clears"}}),
    ],
)
def test_verdicts(recording, verdicts):
    played = Played(stream_of(recording))
    assert {name: played.verdicts(name) for name in verdicts} == verdicts


@pytest.mark.parametrize(
    ("recording", "reason", "jobs"),
    [
        ("unhealthy_copies", "unhealthy", {"rolling", "deaf", "expired", "manual"}),
        ("given_up", "gave_up", {"spent", "half", "twice", "agent"}),
        ("given_up", "overlap", {"overlap"}),
        *((name, "gave_up", set()) for name in ("restart_reschedule", "node_lost", "undrain_storm", "frozen_node")),
    ],
)
def test_no_other_work_has_the_reason_even_for_a_moment(recording, reason, jobs):
    seen = set()
    for fact in Played(stream_of(recording)).facts:
        found = [wait.explanation for wait in getattr(fact, "waits", ())] + [getattr(fact, "waiting", None)]
        seen |= {fact.work.job for explanation in found if explanation and explanation.reason == reason}
    assert seen == jobs


def test_each_repeat_of_a_failure_makes_the_verdict_worse():
    copies = (fact for fact in Played(stream_of("given_up")).facts if isinstance(fact, facts.Allocation))
    waits = [copy.waiting for copy in copies if copy.work.job == "looping" and copy.waiting]
    verdicts = [wait.verdict for wait in waits if wait.reason == "retry_delay"]
    assert verdicts == ["clears", "unknown", "needs_action", "needs_action"]


@pytest.mark.parametrize(
    ("ran_for", "delay", "verdict"), [(1, 5, "needs_action"), (3600, 5, "clears"), (1, 0, "clears")]
)
def test_long_runs_and_requested_restarts_are_no_crash_loop(ran_for, delay, verdict):
    events = []
    for start in range(1, 30_000, 10_000):
        end = (start + ran_for) * SECOND
        events += [wire.NomadTaskEvent("Started", start * SECOND), wire.NomadTaskEvent("Terminated", end, "Exit 1")]
        events.append(wire.NomadTaskEvent("Restarting", end, StartDelay=delay * SECOND))
    assert repeats.restarts(wire.TaskState(Restarts=3, Events=events)).verdict == verdict


@pytest.mark.parametrize(
    ("recording", "name", "reason", "seconds", "before", "after"),
    [
        ("purged_while_running", "stays", "starting", 600, "clears", "unknown"),
        ("misleading_causes", "sysport", "predecessor", 400, "clears", "unknown"),
        ("frozen_node", "migrate", "predecessor", 60, "unknown", "needs_action"),
    ],
)
def test_a_step_that_outlasts_its_time_loses_its_verdict(recording, name, reason, seconds, before, after):
    played = Played(stream_of(recording))
    assert played.after(seconds / 10).verdicts(name) == {reason: before}
    assert played.after(seconds).verdicts(name) == {reason: after}


@pytest.mark.parametrize(("usual", "verdict"), [(5, "unknown"), (300, "clears")])
def test_a_start_is_judged_by_the_earlier_starts_of_its_job(usual, verdict):
    played = Played(stream_of("purged_while_running"))
    [placed] = [placed for placed in played.region.placed.values() if placed.latest.JobID == "stays"]
    played.region.placed_waits.start_times.add(placed, usual)
    played.region.set_allocation(placed.latest)
    assert played.after(700).verdicts("stays") == {"starting": verdict}


@pytest.mark.parametrize(("failures", "verdict"), [(1, "clears"), (2, "unknown"), (3, "needs_action")])
def test_a_download_that_keeps_failing_does_not_clear_while_it_is_tried_again(failures, verdict):
    trying = wire.NomadTaskEvent("Downloading Artifacts", SECOND)
    failed = wire.NomadTaskEvent("Failed Artifact Download", SECOND, "Timed out")
    events = [trying, failed, wire.NomadTaskEvent("Restarting", SECOND, StartDelay=SECOND)] * failures + [trying]
    mains = {"main": wire.TaskState(State="pending", Restarts=failures, Events=events)}
    placed = next(iter(Played(stream_of("purged_while_running")).region.placed.values()))
    found, _, _ = tasks.why_not_running(replace(placed.latest, TaskStates=mains), mains, 2, None)
    assert (found.reason, found.verdict) == ("starting", verdict)


def test_a_failing_check_that_seldom_runs_is_reported_before_its_second_run():
    def hourly(spec):
        for group in spec["TaskGroups"]:
            for check in (check for service in group["Services"] or () for check in service["Checks"] or ()):
                check["Interval"] = 3600 * SECOND

    played = Played(edited("unhealthy_copies", "Job", hourly))
    assert played.after(35).verdicts("deaf") == {}
    for lookup in list(played.region.lookups.askers):
        results = {"1": wire.CheckResult(Check="ready", Status="failure", Mode="healthiness")}
        played.region.apply_answer(LookupAnswer(lookup, results))
    assert played.after(0).verdicts("deaf") == {"unhealthy": "unknown"}


def waits_behind_running_work(region):
    return region.cluster.needs and region.placed and region.batch_runs.running.keys() == region.placed.keys()


@pytest.mark.parametrize(("usual", "allowed"), [(None, 3 * 3600), (5, 600), (1000, 3000)])
def test_room_is_not_promised_behind_batch_work_that_has_far_outlasted_its_usual_time(usual, allowed):
    played = Played(stream_of("memory_exhausted"), until=waits_behind_running_work)
    holder = next(iter(played.region.placed.values()))
    name = holder.latest.JobID
    if usual:
        success = replace(next(f for f in played.facts if isinstance(f, facts.Allocation)), started_at=1, key="earlier")
        success = replace(success, claim=holder.claim, ended_at=1 + usual, outcome=facts.Outcome.SUCCEEDED)
        played.region.batch_runs.update(holder, success, played.region.now)
    assert played.after(allowed - 100).verdicts(name) == {"capacity": "clears"}
    found = played.after(200).of(name)["capacity"]
    summary = name_others(found.summary, found.others, holder.group.work, lambda _: True)
    assert (found.verdict, "running for unusually long" in summary) == ("unknown", True)
    assert [f for f in played.facts if isinstance(f, facts.Allocation) and f.key == holder.latest.ID][-1].claim.overdue


def test_a_predecessor_of_another_namespace_is_not_named():
    def move_the_old_copy(allocation):
        if allocation["JobID"] == "sysport" and allocation["ID"] == old.setdefault("id", allocation["ID"]):
            allocation.update(Namespace="other", JobID="secret", Name="secret.g[0]")

    old = {}
    found = Played(edited("misleading_causes", "Allocation", move_the_old_copy)).of("sysport")["predecessor"]
    assert "secret" not in repr(found)


def test_failed_evaluations_are_counted_until_one_completes():
    played = Played(stream_of("given_up"))
    state, now = played.region.job("default", "unwritten"), int(played.region.now * SECOND)
    assert "Remove sticky" in played.of("unwritten")["scheduler"].advice
    for _ in range(2):
        state.set_evaluation(wire.Evaluation("again", "unwritten", Status="failed", CreateIndex=900, ModifyIndex=901))
    assert "failed 2 times" in played.after(5).of("unwritten")["scheduler"].summary
    played.region.job(*state.key).set_evaluation(
        wire.Evaluation("done", "unwritten", Status="complete", CreateTime=now, ModifyIndex=902)
    )
    assert "still pending" in played.after(5).of("unwritten")["scheduler"].summary


def test_launches_resume_when_the_one_in_their_way_is_stopped():
    played = Played(stream_of("given_up"))
    [placed] = [placed for placed in played.region.placed.values() if placed.job.parent == "overlap"]
    played.region.cancel(placed.latest)
    assert played.after(1).of("overlap") == {}
    assert played.after(45 * 365 * 86400).verdicts("seldom") == {"overlap": "unknown"}


@pytest.mark.parametrize(
    ("schedule", "zone", "due"),
    [
        ("*/20 * * * * * *", "", "2026-03-02 10:00:20"),
        ("30 * * * *", "UTC", "2026-03-02 10:30:00"),
        ("15 4 * * * 2027", "UTC", "2027-01-01 04:15:00"),
        ("@daily", "Asia/Tokyo", "2026-03-02 15:00:00"),
        ("0 0 L * *", "UTC", "2026-03-31 00:00:00"),
        ("0 0 30 2 *", "UTC", None),
        ("soon", "UTC", None),
        ("* * * * *", "Nowhere/Else", None),
    ],
)
def test_schedules_are_read_as_nomad_reads_them(schedule, zone, due):
    found = launches.next_launch(schedule, zone, datetime(2026, 3, 2, 10, tzinfo=UTC).timestamp())
    assert (found and datetime.fromtimestamp(found, UTC).strftime("%Y-%m-%d %H:%M:%S")) == due


def test_a_csi_volume_names_its_writer():
    def as_csi(spec):
        for volume in (spec["TaskGroups"][0]["Volumes"] or {}).values():
            volume["Type"] = "csi" if volume["Source"] == "solo" else volume["Type"]

    taken = b"CSI volume solo has exhausted its available writer claims"
    lines = edited("claimed_volumes", "Job", as_csi)
    lines = [line.replace(b"missing compatible host volumes", taken) if b'"second"' in line else line for line in lines]
    found = Played(lines).of("second")["constraint"]
    assert "CSI volume solo allows one writer, and the job writer has it" in found.summary
    assert found.verdict == "needs_action"


def test_a_check_with_no_name_is_called_after_its_service():
    assert [health.label_of(name) for name in ('service: "web" check', "alive")] == ['on service "web"', '"alive"']


def shown(api, name):
    return " ".join(f"{wait['summary']} {wait['advice']}" for wait in rows(api, "waits", open="true", job=name))


@pytest.mark.one_database
def test_following_names_only_the_check_that_fails(transactional_db, api):
    with Recorded("unhealthy_copies") as nomad:
        add_source("nomad", nomad.url)
        with following():
            eventually(lambda: 'fails its check "ready".' in shown(api, "deaf"))
        asked = {route for route in nomad.requests if route.endswith("/checks")}
    assert len(asked) == 3  # The copies that are healthy, or that have no checks, are not asked about.


@pytest.mark.one_database
def test_following_says_what_a_dynamic_volume_lacks(transactional_db, api):
    with Recorded("claimed_volumes") as nomad:
        add_source("nomad", nomad.url)
        with following():
            eventually(lambda: "which offers single-node-writer" in shown(api, "incapable"))
            eventually(lambda: "belongs to another namespace" in shown(api, "foreign"))
            assert "nomad volume claim delete" in shown(api, "sticky")
            assert rows(api, "demand") == []


@pytest.mark.slow
@pytest.mark.one_database
def test_the_advice_revives_a_service_that_nomad_gave_up(lab, transactional_db, api, tmp_path):
    mended = tmp_path / "mended"
    script = task(script=f"[ -e {mended} ] && exec sleep 900; exit 1")
    spec = job("spent", script, type="service", group={"Update": {"MaxParallel": 0}})
    nomad = lab()
    add_source("nomad", nomad.url)
    with following():
        nomad.run(spec)
        eventually(lambda: "nomad job stop -purge spent" in shown(api, "spent"))
        mended.touch()
        nomad.run(spec)
        time.sleep(3)
        [work] = rows(api, "work")
        assert (work["state"], bool(work["failure_url"])) == ("waiting", True)
        assert len(rows(api, "waits", reason="gave_up")) == 1
        nomad.stop("spent", purge="true")
        nomad.run(spec)
        eventually(lambda: rows(api, "work")[0]["state"] == "running")
