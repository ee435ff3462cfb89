"""Signing in, and everything that can go wrong between whywait and Concourse."""

import asyncio
import json

import pytest

from dashboard import facts
from dashboard.ledger.models import WorkRecord
from dashboard.sources.base import Refused, Settings, SourceError, Unreachable
from dashboard.sources.concourse import api, connector, discovery, watch
from dashboard.sources.concourse.kind import from_environment, probe
from tests.sources.concourse.following import LOGIN, expected
from tests.support import concourse
from tests.support.concourse import RECORDINGS, crowd
from tests.support.programs import eventually, free_port
from tests.support.receiver import Receiver, answer

REFUSALS = json.loads((RECORDINGS / "refusals.json").read_text())
SIGN_IN = "/sky/issuer/token"


def try_out(url, **options):
    return asyncio.run(probe(Settings(url, LOGIN | options)))


def timeline(following):
    return [(w["id"], w["reason"], w["since"], w["ended_at"]) for w in following.rows("waits")]


def test_the_probe_says_which_teams_are_seen(replay):
    assert try_out(replay("team_workers").url).startswith("Concourse 8.2.5, seeing teams main and payments.")
    assert "as an admin" in try_out(replay("leaked_slot").url)


def test_the_probe_names_what_is_wrong(replay):
    server = replay("access_lost", 1)
    with pytest.raises(Refused, match="--main-team-config"):
        try_out(server.url)
    with pytest.raises(Refused, match="user name or the password"):
        try_out(server.url, password="wrong")
    with pytest.raises(Unreachable, match="cannot be reached"):
        try_out(f"http://127.0.0.1:{free_port()}")
    server.answer("/api/v1/user", "<html>Sign in</html>")
    with pytest.raises(Unreachable, match="not what Concourse sends"):
        try_out(server.url)


def test_the_probe_names_the_scheme_that_the_server_speaks():
    with Receiver() as server:
        server.behaviours["/sky/issuer/token"] = answer(400, b"Client sent an HTTP request to an HTTPS server.\n")
        with pytest.raises(Unreachable, match="must have https://"):
            try_out(server.url)


def test_without_a_user_nothing_is_read(replay, follow):
    server = replay("capacity", 1)
    assert "user name and a password" in follow(server, options={}).becomes("refused")
    assert server.requests == []


def test_the_environment_makes_a_source():
    typed = {"CONCOURSE_URL": " HTTPS://ci.example.com/\r", "CONCOURSE_USERNAME": "me\r", "CONCOURSE_PASSWORD": " p\r"}
    assert from_environment(typed) == Settings("https://ci.example.com", {"username": "me", "password": " p"})
    inside = from_environment({"CONCOURSE_URL": "http://me:p%40ss@ci:8080"})
    assert inside == Settings("http://ci:8080", {"username": "me", "password": "p@ss"})
    assert from_environment({}) is None
    with pytest.raises(SourceError, match="CONCOURSE_URL"):
        from_environment({"CONCOURSE_URL": "ci.example.com"})


def test_an_expired_token_is_replaced_once_and_cut_streams_resume(replay, follow):
    server, moments = replay("step_shapes"), expected("step_shapes")
    following = follow(server)
    following.shows(moments[0])
    server.expire_tokens()
    server.cut_streams()
    server.moment = 1
    following.shows(moments[1])
    assert server.requests.count(SIGN_IN) == 2
    assert server.requests.count("/api/v1/info") == 1, "the connector did not have to start again"
    eventually(lambda: server.streams and all(stream.headers["Last-Event-ID"] for stream in list(server.streams)))


def test_a_token_is_renewed_before_it_expires(replay, follow):
    server = replay("capacity")
    following = follow(server)
    following.becomes("live")
    api.session_of(server.url, *LOGIN.values()).renew_at = 0
    following.polls(3)
    assert len(server.tokens) == 2


@pytest.mark.parametrize("name", ["step_shapes", "web_restart"])
def test_events_that_a_live_stream_misses_are_read_again(name, replay, follow):
    server = replay(name)
    server.lossy = True
    following = follow(server)
    for number, moment in enumerate(expected(name)):
        server.moment = number
        following.shows(moment)


def test_a_gap_that_stays_is_passed(replay, follow):
    server = replay("capacity", 1)
    for url, reply in server.moments[1]["replies"].items():
        if url[0].endswith("/events"):
            reply["body"] = reply["body"].replace('"event_id":"2"', '"event_id":"9"', "waiting-for" in reply["body"])
    follow(server).shows(expected("capacity")[1])


def test_a_stream_that_stalls_is_opened_again(replay, follow, monkeypatch):
    monkeypatch.setattr(watch, "SILENCE", 0.5)
    server, moments = replay("starting", 1), expected("starting")
    server.tick = 600_000
    following = follow(server)
    following.shows(moments[1])
    server.moment = 2
    following.shows(moments[2])


def test_streams_that_fail_are_owned_up_to(replay, follow):
    server = replay("team_workers")
    recorded = server.recorded("/api/v1/builds/2/events")
    server.answer("/api/v1/builds/2/events", status=500)
    following = follow(server)
    assert "events of 1 build cannot be read" in following.becomes("live")
    server.answer("/api/v1/builds/2/events", **recorded)
    following.shows(expected("team_workers")[0])
    eventually(lambda: "cannot be read" not in following.state_and_detail[1])


def test_a_stream_that_goes_round_in_circles_is_owned_up_to(replay, follow):
    server, path = replay("team_workers"), "/api/v1/builds/2/events"
    recorded = server.recorded(path)
    following = follow(server)
    following.shows(expected("team_workers")[0])
    server.answer(path, **recorded | {"body": recorded["body"] * 10})
    eventually(lambda: "events of 1 build cannot be read" in following.state_and_detail[1])
    following.shows(expected("team_workers")[0])


def test_a_list_of_builds_that_is_always_full_makes_the_source_stale(replay, follow, monkeypatch):
    server = replay("capacity", 1)
    following = follow(server)
    following.becomes("live")
    monkeypatch.setattr(discovery, "PAGE", 2)
    monkeypatch.setattr(discovery, "LARGEST_PAGE", 32)
    monkeypatch.setattr(concourse, "page", lambda builds, low, high, limit: (builds[:1] * limit, []))
    assert following.becomes("stale") == "More than 32 builds came at once."


def test_a_passing_error_changes_no_reason_and_a_lasting_one_makes_it_unknown(replay, follow, monkeypatch):
    server = replay("inputs")
    following = follow(server)
    following.shows(expected("inputs")[0])
    following.polls(2)
    told = following.stated(facts.Queue)
    [build] = [build["id"] for build in server.body("/api/v1/builds") if build.get("job_name") == "vendor"]
    routes = f"/api/v1/builds/{build}/preparation", "/api/v1/teams/main/pipelines/shop/resources"
    monkeypatch.setattr(connector, "MISSES", 10**6)
    for route in routes:
        server.answer(route, status=502)
    server.requests.clear()
    eventually(lambda: all(server.requests.count(route) > 2 for route in routes))
    following.polls(2)
    assert following.stated(facts.Queue) == told

    monkeypatch.setattr(connector, "MISSES", 2)
    assert "did not say why" in following.why("shop/vendor", reason="unknown")["summary"]


def test_an_overloaded_server_is_left_alone_and_shown_as_stale(replay, follow, monkeypatch):
    monkeypatch.setattr(api, "LONGEST_BACK_OFF", 0.1)
    server, moment = replay("capacity", 1), expected("capacity")[1]
    following = follow(server)
    following.shows(moment)
    before, recorded = timeline(following), server.recorded("/api/v1/workers")
    server.answer("/api/v1/workers", status=503)
    assert "503" in following.becomes("stale")
    server.answer("/api/v1/workers", **recorded)
    following.shows(moment)
    assert timeline(following) == before
    assert server.requests.count(SIGN_IN) == 1


@pytest.mark.parametrize("status", [429, 501, 503])
def test_no_request_is_made_during_a_back_off(status, replay):
    server = replay("capacity")
    server.answer("/api/v1/jobs", status=status, headers=[("Retry-After", "120")])

    async def ask():
        async with api.ConcourseApi(Settings(server.url, LOGIN)) as client:
            with pytest.raises(api.StatusError):
                await client.get_once("jobs", list)
            await asyncio.wait_for(client.get("workers", list), 0.3)

    with pytest.raises(TimeoutError):
        asyncio.run(ask())
    assert server.requests == [SIGN_IN, "/api/v1/jobs"]


def test_lost_access_keeps_the_waits_until_it_is_back(replay, follow):
    server, moments = replay("access_lost"), expected("access_lost")
    following = follow(server)
    following.shows(moments[0])
    before = timeline(following)
    server.moment = 1
    following.becomes("refused")
    assert timeline(following) == before
    server.moment = 0
    following.shows(moments[0])
    assert timeline(following) == before


def test_losing_one_team_of_two_is_said(replay, follow):
    server = replay("team_workers")
    following = follow(server)
    following.becomes("live")
    server.answer("/api/v1/user", server.body("/api/v1/user") | {"teams": {"main": ["viewer"]}})
    server.answer("/api/v1/builds", [])
    eventually(lambda: "no longer see team payments" in following.state_and_detail[1])


@pytest.mark.parametrize("jobs_route", ["on", "off"])
def test_unfinished_builds_from_before_the_first_page_are_found(jobs_route, replay, follow, monkeypatch):
    monkeypatch.setattr(discovery, "PAGE", 10)
    monkeypatch.setattr(discovery, "OVERLAP", 2)
    server = replay("long_history")
    if jobs_route == "off":
        server.answer("/api/v1/jobs", status=REFUSALS["no token: jobs"]["status"])
    following = follow(server)
    for number, moment in enumerate(expected("long_history")):
        server.moment = number
        following.shows(moment)


def test_an_old_one_off_build_is_found_by_its_container(replay, follow, monkeypatch):
    monkeypatch.setattr(discovery, "PAGE", 10)
    server = replay("long_history")
    builds = server.body("/api/v1/builds")
    [running] = [build for build in builds if build["status"] == "started"]
    running.update(job_name="", pipeline_name="", pipeline_id=0)
    server.answer("/api/v1/builds", builds)
    server.answer("/api/v1/jobs", [])
    server.answer("/api/v1/teams/main/containers", [{"build_id": running["id"], "type": "task", "build_name": "1"}])
    following = follow(server)
    following.becomes("live")
    assert [node["running"] for node in following.rows("nodes")] == [1]


@pytest.mark.parametrize(("name", "number"), [("step_shapes", 1), ("inputs", 1), ("worker_lost", 1)])
def test_a_restart_of_whywait_changes_nothing(name, number, replay, follow):
    server, moments = replay(name), expected(name)
    following = follow(server)
    following.shows(moments[0])
    server.moment = number
    following.shows(moments[number])
    following.stop()
    before = timeline(following)
    following = follow(server)
    following.polls(2)
    following.shows(moments[number])
    assert timeline(following) == before


@pytest.mark.parametrize("keep_logs", [True, False])
def test_a_copied_failure_outlives_its_reaping_across_a_restart(keep_logs, replay, follow):
    server, moments = replay("failures"), expected("failures")
    following = follow(server, keep_logs=keep_logs)
    following.shows(moments[0])
    following.stop()
    assert bool(following.stated(facts.LogTail)) == keep_logs
    server.moment = 1
    following = follow(server, keep_logs=keep_logs)
    following.polls(3)
    following.shows(moments[1])


@pytest.mark.parametrize("watching", [True, False])
def test_a_deleted_build_has_ended(watching, replay, follow):
    server = replay("failures", 2)
    following = follow(server)
    following.becomes("live")
    assert WorkRecord.objects.filter(ended_at=None).count() == 1
    if not watching:
        following.stop()
    server.moment = 3
    following = following if watching else follow(server)
    eventually(lambda: not WorkRecord.objects.filter(ended_at=None).exists())
    eventually(lambda: not server.streams)
    assert [node["running"] for node in following.rows("nodes")] == [0]


@pytest.mark.slow
def test_500_running_builds_take_a_stream_each_and_few_requests(replay, follow):
    server = replay("capacity", 1)
    crowd(server, 500)
    following = follow(server)
    following.becomes("live", 240)  # This takes several seconds of CPU time, and other workers share the cores.
    eventually(lambda: len(following.rows("waits", open="true")) == 250, 240)
    assert sum(node["running"] for node in following.rows("nodes")) == 250
    assert len(server.streams) == 500
    assert sum("/config" in request for request in server.requests) < 10
    asked, polled = len(server.requests), following.reports
    following.polls(5, 240)
    polls = [request for request in server.requests[asked:] if not request.endswith("/events")]
    assert len(polls) <= 4 * (following.reports - polled + 1)
