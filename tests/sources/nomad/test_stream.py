"""The stream's traps and the picture's timing, from recorded bytes."""

import json

import pytest

from dashboard import facts
from dashboard.follow.importing import import_stream
from dashboard.sources.nomad import parsing, snapshot, wire
from dashboard.sources.nomad.region import RegionState
from dashboard.sources.nomad.replay import Replay
from dashboard.sources.scrub import scrubbed
from tests.support.following import add_source, following, rows, state_of
from tests.support.programs import eventually
from tests.support.recordings import Recorded, stream_of


def played(lines):
    region, reported = RegionState(complete_view=True), []
    for line in lines:
        region.apply(parsing.parse_line(line)[0])
        reported += region.flush_facts()
    return region, reported


def later(region, seconds):
    region.now += seconds
    return region.flush_facts()


def waits_of(region, job):
    return [wait for group in region.jobs["default", job].groups.values() for wait in group.reported]


def last_event(name, topic):
    return [e for line in stream_of(name) for e in json.loads(line).get("Events", ()) if e["Topic"] == topic][-1]


def test_malformed_events_are_counted_and_a_cut_line_is_dropped(transactional_db, api):
    good = last_event("no_nodes", "Node") | {"Index": 900, "Type": "NodeDrain"}
    good["Payload"]["Node"] |= {"SchedulingEligibility": "ineligible", "ModifyIndex": 900}
    bad = {"Topic": "Allocation", "Index": 900, "Payload": {"Allocation": {"ID": 7}}}
    line = json.dumps({"Index": 900, "Events": [bad, good]}).encode() + b"\n"
    with Recorded("no_nodes") as nomad:
        add_source("nomad", nomad.url)
        with following():
            eventually(lambda: state_of(api, "nomad")["state"] == "live")
            nomad.send(b"not json\n" + line[:100])
            nomad.send(line[100:])
            eventually(lambda: rows(api, "nodes", state="ineligible"))
            eventually(lambda: state_of(api, "nomad")["detail"] == "2 malformed events skipped.")
            nomad.send(line[:-200])
            nomad.cut()
            eventually(lambda: nomad.requests.count("event/stream") == 2 and not rows(api, "nodes", state="ineligible"))
            eventually(lambda: state_of(api, "nomad")["state"] == "live")


def test_a_failure_that_only_the_buffer_remembers_is_kept(transactional_db, api):
    with Recorded("gc_failed", buffer=stream_of("gc_failed")) as nomad:
        add_source("nomad", nomad.url)
        with following():
            eventually(lambda: sorted(failure["exit_code"] for failure in rows(api, "failures")) == [9, 42, 42])
            assert [node["running"] for node in rows(api, "nodes")] == [1]


def test_an_ordinary_run_shows_no_transient_reason_and_leaves_nothing_in_memory():
    region, reported = played(stream_of("churn"))
    reasons = {wait.explanation.reason for fact in reported if isinstance(fact, facts.Queue) for wait in fact.waits}
    assert reasons <= {"capacity", "scheduler"}
    later(region, 3600)
    assert [
        region.jobs,
        region.placed,
        region.placed_waits.predecessors,
        region.cluster.needs,
        region.timers.due_at,
    ] == [{}] * 5


def test_lists_read_just_before_a_purge_do_not_bring_its_allocations_back():
    lines = stream_of("purged_while_running")
    purge = next(n for n, line in enumerate(lines) if b"JobDeregistered" in line)
    before, _ = played(lines[:purge])
    rows = [placed.latest for placed in before.placed.values()]
    region, _ = played(lines[: purge + 1])
    newer = set(map(snapshot.subject_of, parsing.parse_line(lines[purge])[0]))
    snapshot.merge(region, snapshot.Snapshot({}, set(region.node_indexes), [], [], {}, rows, [], []), newer, 0)
    assert sorted(placed.latest.JobID for placed in region.placed.values()) == ["gone", "stays"]


def test_a_wait_does_not_date_from_a_purged_job_of_the_same_name():
    old = wire.Evaluation("old", "j", Status="canceled", TriggeredBy="queued-allocs", CreateIndex=5, ModifyIndex=12)
    new = wire.Evaluation("new", "j", Status="blocked", CreateIndex=11, CreateTime=60 * 10**9)
    for born, origin in ((4, 0), (10, 60)):
        assert dict(snapshot.origins_of([old, new], [wire.Job("j", CreateIndex=born)]))["new"] == pytest.approx(origin)


def test_a_dead_sysbatch_job_can_wait_only_if_it_never_ran():
    job, key = wire.Job("j", Type="sysbatch", Status="dead", JobModifyIndex=10), ("default", "j")
    assert [snapshot.may_wait(job, {key}, placed) for placed in ({}, {key: 9}, {key: 11})] == [True, True, False]


def test_an_import_dates_a_change_of_reason_before_the_lull_that_follows():
    lines, node = stream_of("memory_exhausted"), last_event("memory_exhausted", "Node")
    region, _ = played(lines)
    now, names = int(region.now), region.cluster.table.rows

    def closed(key, time):
        change = {"ID": key, "SchedulingEligibility": "ineligible", "ModifyIndex": 900, "StatusUpdatedAt": time}
        event = node | {"Type": "NodeDrain", "Payload": {"Node": node["Payload"]["Node"] | change}}
        return json.dumps({"Events": [event]}).encode()

    lines += [closed("spare", now + 10), *(closed(key, now + 10) for key in names), closed("spare", now + 3600)]
    queues = [fact for reported in Replay().read(lines) for fact in reported if isinstance(fact, facts.Queue)]
    assert [wait.explanation.reason for wait in queues[-1].waits] == ["nodes_unavailable"]
    assert queues[-1].time == now + 11


def test_an_import_sees_a_pending_evaluation_during_a_lull():
    lines, node = stream_of("updated_unseen"), last_event("updated_unseen", "Node") | {"Type": "NodeDrain"}
    now = played(lines)[0].now
    node["Payload"]["Node"]["StatusUpdatedAt"] = int(now) + 3600
    reported = [fact for some in Replay().read([*lines, json.dumps({"Events": [node]}).encode()]) for fact in some]
    last = [fact for fact in reported if isinstance(fact, facts.Queue)][-1]
    assert (last.waits[0].explanation.reason, round(last.time - now)) == ("scheduler", 2)


def test_the_oldest_copies_are_taken_to_be_placed_first():
    _, reported = played(stream_of("memory_exhausted"))
    placed = {fact.key: fact for fact in reported if isinstance(fact, facts.Allocation)}.values()
    assert len({fact.wanted_at for fact in placed}) == 1
    assert max(fact.placed_at - fact.wanted_at for fact in placed) > 1


def test_a_pending_evaluation_is_reported_only_after_a_moment():
    region, _ = played(stream_of("broker_paused"))
    assert waits_of(region, "new") == []
    later(region, 3)
    assert [(wait.explanation.reason, wait.count) for wait in waits_of(region, "new")] == [("scheduler", 3)]


def test_the_scheduler_is_blamed_only_when_freed_room_stays_unused():
    region, _ = played(stream_of("reblocked"))
    for key in list(region.placed):
        region.drop_allocation(key)
    for seconds, reason in ((2, "capacity"), (2, "capacity"), (4, "scheduler")):
        later(region, seconds)
        assert [wait.explanation.reason for wait in waits_of(region, "big")] == [reason]


def test_an_allocation_that_is_placed_and_then_silent_is_no_longer_said_to_clear():
    lines = stream_of("template_blocked")
    region, _ = played(lines[: next(n for n, line in enumerate(lines) if b'"Topic":"Allocation"' in line) + 1])
    changed = [fact.waiting for fact in later(region, 301) if isinstance(fact, facts.Allocation)]
    assert [(words.reason, words.verdict) for words in changed] == [("starting", "unknown")] * 2


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"QuotaLimitReached": "team-a"}, "quota"),
        ({"TriggeredBy": "max-plan-attempts", "FailedTGAllocs": None}, "scheduler"),
    ],
)
def test_causes_that_a_lab_cannot_produce_are_read_from_the_blocked_evaluation(change, reason):
    lines = [json.loads(line) for line in stream_of("memory_exhausted")]
    for event in (event for line in lines for event in line.get("Events", ())):
        if event["Payload"].get("Evaluation", {}).get("Status") == "blocked":
            event["Payload"]["Evaluation"] |= change
    region, _ = played(json.dumps(line).encode() for line in lines)
    assert [(wait.explanation.reason, wait.count) for wait in waits_of(region, "crunch")] == [(reason, 4)]


def test_a_capture_without_the_nodes_repeats_nomad_rather_than_guess(api):
    import_stream(
        "late", "nomad", Replay(), [line for line in stream_of("missing_driver") if b'"Topic":"Node"' not in line]
    )
    [wait] = rows(api, "waits", open="true")
    assert (wait["reason"], "Nomad reported" in wait["summary"]) == ("driver", True)


@pytest.mark.parametrize(
    "url", ["https://me:SECRET@host/a", "git::ssh://git@host/r?sshkey=SECRET&x=1", "bucket.example.com/a?SECRET"]
)
def test_credentials_and_queries_are_stripped(url):
    assert "SECRET" not in scrubbed(f'failed to download "{url}": why? 404')
    assert scrubbed(f'failed to download "{url}": why? 404').endswith('": why? 404')
