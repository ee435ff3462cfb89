"""Orders of events that Concourse's source allows and no recording holds."""

import msgspec
import pytest

from dashboard.facts import LOG_TAIL_BYTES, Outcome
from dashboard.sources.concourse import wire
from dashboard.sources.concourse.api import event_of
from dashboard.sources.concourse.build_facts import BuildFactEmitter
from dashboard.sources.concourse.steps import Steps
from dashboard.sources.concourse.workers import Fleet

PLAN = {"do": [{"id": "t", "task": {"name": "unit"}}, {"id": "g", "get": {"name": "source", "type": "git"}}]}


def after(*events):
    steps = Steps(1, keep_logs=True)
    steps.read_plan(PLAN)
    for number, (kind, origin, *fields) in enumerate(events):
        data = {"time": 100 + number, "origin": {"id": origin}, **(fields[0] if fields else {})}
        steps.apply(msgspec.convert({"event": kind, "event_id": str(number), "data": data}, wire.BuildEvent))
    return steps


def on(origin, worker="w1"):
    return "selected-worker", origin, {"selected_worker": worker}


def error(origin, message):
    return "error", origin, {"message": message}


def test_an_image_and_its_task_are_one_allocation():
    steps = after(on("t/image-check"), on("t/image-get", "w2"), on("t", "w3"), ("start-task", "t"))
    [placed] = steps.moved.values()
    assert (placed.worker, placed.placed_at, placed.started_at) == ("w3", 100, 103)


def test_a_task_that_waits_after_its_image_is_on_no_worker():
    events = [on("t/image-get"), ("finish-get", "t/image-get"), ("waiting-for-worker", "t")]
    assert (list(after(*events).waiting), after(*events).placed) == (["t"], {})
    [placed] = after(*events, on("t")).placed.values()
    assert (placed.key, placed.wanted_at) == ("1/t~2", 102)


def test_a_failed_image_is_one_failure_with_its_log():
    log = ("log", "t/image-get", {"payload": "no such tag"})
    failing = [on("t/image-get"), log, ("finish-get", "t/image-get", {"exit_status": 1})]
    for ending in (error("t", "image fetching failed"), ("status", "", {"status": "errored"})):
        [failure] = after(*failing, ending).failures
        assert (failure.log, failure.worker, "image" in failure.message) == ("no such tag", "w1", True)


def test_an_across_step_does_not_repeat_its_childs_failure():
    children = ("across-substeps", "a", {"substeps": [{"step": {"id": "a/0/0", "task": {"name": "each"}}}]})
    steps = after(children, error("a/0/0", "no workers"), error("a", "1 error occurred: no workers"))
    assert [failure.step.title for failure in steps.failures] == ["task each"]
    assert after(children, ("finish", "a", {"succeeded": False})).failures == []
    assert len(after(children, error("a", "bad template")).failures) == 1


def test_under_across_a_custom_types_image_steps_belong_to_their_step():
    check = {"id": "a/0/2", "check": {"name": "slack", "type": "registry-image"}}
    get = {"id": "a/0/1", "get": {"name": "slack", "type": "registry-image"}}
    put = {"id": "a/0/0", "put": {"name": "chat", "type": "slack", "image_get_plan": get, "image_check_plan": check}}
    children = ("across-substeps", "a", {"substeps": [{"step": put}]})
    [waiting] = after(children, ("waiting-for-worker", "a/0/2")).waiting.values()
    assert (waiting.title, waiting.waiting_part) == ("put chat", "a/0/2")
    failing = [on("a/0/1"), ("finish-get", "a/0/1", {"exit_status": 1}), error("a/0/0", "image fetching failed")]
    assert [failure.step.title for failure in after(children, *failing).failures] == ["put chat"]


def test_a_get_that_waits_for_a_lock_after_its_image_is_on_no_worker():
    locked = ("log", "g", {"payload": "INFO: waiting to acquire resource lock"})
    steps = after(on("g/image-get"), ("finish-get", "g/image-get"), locked)
    assert (list(steps.locked), steps.placed) == (["g"], {})
    assert not after(on("g/image-get"), ("log", "g/image-get", locked[2])).locked


def test_a_step_that_errored_can_run_again_and_fails_once():
    steps = after(on("t"), error("t", "worker w1 disappeared"), on("t", "w2"), ("start-task", "t"))
    assert [placed.worker for placed in steps.placed.values()] == ["w2"]
    assert len(after(error("t", "no workers"), error("t", "no workers")).failures) == 1


@pytest.mark.parametrize(
    ("before", "message", "cause"),
    [
        ([], "no workers", "found no worker"),
        ([], "run check: no workers satisfying: tag 'a'", "found no worker"),
        ([on("t")], "the pool has no workers left", "errored: the pool"),
        ([("waiting-for-worker", "t")], "timeout exceeded", "was stopped while it waited for a worker"),
        ([("waiting-for-worker", "t"), on("t")], "timeout exceeded", "was stopped: timeout"),
    ],
)
def test_an_error_is_put_under_its_own_cause(before, message, cause):
    steps = after(*before, error("t", message))
    emitter = BuildFactEmitter(wire.Build(1, "main", "1", "started"), steps)
    fleet = Fleet([], {}, frozenset(), "2.5", admin=False)
    assert emitter.cause(steps.failures[0], fleet).startswith(f"Task unit {cause}")


def test_a_repeated_image_does_not_stop_a_running_task():
    steps = after(on("t"), ("start-task", "t"), on("t/image-check", "w2"), on("t"), ("start-task", "t"))
    assert [(placed.worker, placed.started_at) for placed in steps.moved.values()] == [("w1", 101)]


def test_a_get_waits_for_anothers_lock_only_while_it_has_no_worker():
    locked = ("log", "g", {"payload": "\x1b[1;36mINFO: waiting to acquire resource lock\x1b[0m\n"})
    assert list(after(("start-get", "g"), locked).locked) == ["g"]
    assert not after(locked, ("finish-get", "g")).locked
    assert not after(on("g"), locked).locked


def test_the_final_status_closes_every_step():
    steps = after(on("t"), ("waiting-for-worker", "g"), ("status", "", {"status": "aborted"}))
    assert (steps.waiting, steps.placed, steps.moved["1/t"].outcome) == ({}, {}, Outcome.CANCELLED)


def test_only_the_end_of_a_log_is_held_and_urls_lose_their_secrets():
    chunks = [("log", "t", {"payload": "é" * 30_001})] * 5 + [("log", "t", {"payload": "end"})]
    [failure] = after(*chunks, error("t", "GET https://me:FAKE-1@host/x?sig=FAKE-2 failed")).failures
    assert LOG_TAIL_BYTES - 2 <= len(failure.log.encode()) <= LOG_TAIL_BYTES
    assert failure.log.endswith("éend")
    assert failure.message == "GET https://host/x failed"


@pytest.mark.parametrize("data", ['{"status": 5}', "[]", '{"time": 1e400}'])
def test_an_event_of_another_shape_keeps_its_place(data):
    event = event_of(bytearray(f'data: {{"event": "new", "event_id": "7", "data": {data}}}'.encode()))
    assert (event.event, event.event_id) == ("", "7")
