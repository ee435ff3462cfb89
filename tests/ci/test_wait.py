"""`whywait wait` on a pushed source, with a clock that only its pauses move."""

import time

import httpx
import pytest
from click.testing import CliRunner

from dashboard.ci.submissions import find_submissions
from dashboard.client import server
from dashboard.client import wait as wait_module
from dashboard.common.viewer import READER, NamespaceGrant, Viewer
from dashboard.ledger.models import Source
from tests.support.events import START, ended, placed, push, started, waiting, work_ended

RAN = [waiting(0), placed(1), started(2)]
FAILED = [*RAN, ended(3, outcome="failed", exit_code=7, message="It broke.", log="one\n\x1b[31mtwo\x1b[2J\x07\n")]


class Clock:
    time = staticmethod(time.time)

    def __init__(self, send, later):
        self.now, self.send, self.later = 0, send, later

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds
        assert self.now < 100
        if events := self.later.get(self.now):
            self.send(events)


@pytest.fixture
def wait(client_with, source, connect_as, monkeypatch):
    pusher = client_with("ingest", source=source)
    connect_as(client_with("read", "logs"))

    def run(events, later=None, arguments=("build",)):
        """`later` maps a second of the wait to the events that arrive then."""
        push(pusher, *events) if events else None
        monkeypatch.setattr(wait_module, "time", clock := Clock(lambda more: push(pusher, *more), later or {}))
        result = CliRunner().invoke(wait_module.wait, arguments, catch_exceptions=False)
        result.seconds = clock.now
        return result

    return run


@pytest.mark.parametrize(
    ("events", "status"),
    [
        (RAN, 0),
        ([*RAN, ended(3)], 0),
        (FAILED, 4),
        ([waiting(0), work_ended(1)], 4),
        ([waiting(0, reason="too_large")], 3),
        ([waiting(0)], 5),
        ([waiting(0, count=2), placed(1), started(2)], 5),
        ([*RAN, waiting(0, name="other", reason="constraint")], 3),
        ([*FAILED, waiting(10), placed(11, "b"), ended(12, "b")], 0),
        ([*FAILED, waiting(10, name="2"), placed(11, "b", name="2"), ended(12, "b", name="2")], 0),
        ([*RAN, ended(3), waiting(10, name="2")], 5),
        ([waiting(0, job="build-docs", reason="too_large")], 5),
    ],
)
def test_the_exit_status_says_how_the_newest_run_stands(wait, events, status):
    assert wait(events, arguments=["build", "--timeout=2"]).exit_code == status


def test_a_failure_is_printed_with_its_log_as_plain_text(wait):
    result = wait(FAILED)
    assert (result.exit_code, result.stdout.count("build 1 failed on n1")) == (4, 1)
    assert "  | one\n  | two" in result.stdout
    assert not {"\x1b", "\x07"} & set(result.stdout)


def test_it_allows_for_a_job_not_yet_heard_of_and_for_a_verdict_that_passes(wait):
    result = wait([], {5: [waiting(0, reason="no_nodes")], 10: [waiting(1)], 12: [placed(2), started(3)]})
    assert (result.exit_code, result.seconds) == (0, 15)
    assert (result.stdout.count("[needs a person]"), result.stdout.count("Waiting for worker capacity")) == (1, 1)


def test_a_start_is_mentioned_only_if_it_takes_more_than_a_moment(wait):
    timeout = ["build", "--timeout=0"]
    assert "Starting" not in wait([placed(time.time() - START + 60)], arguments=timeout).stdout
    assert "Starting" in wait([placed(0, "b")], arguments=timeout).stdout


def test_an_earlier_success_does_not_hide_a_run_that_is_reported_late(wait):
    again = [waiting(10), placed(11, "b"), ended(12, "b", outcome="failed")]
    assert wait([*RAN, ended(3)], {4: again}).exit_code == 4


def test_it_cannot_say_for_an_unknown_job_a_stale_source_or_a_name_in_two_namespaces(wait, source):
    assert wait([]).exit_code == 1
    both = wait([*RAN, waiting(0, namespace="other")])
    assert (both.exit_code, "--namespace" in both.stderr) == (1, True)
    assert wait([], arguments=["build", "--namespace=default", "--timeout=0"]).exit_code == 0
    Source.objects.update(stale_after=1, last_heard_at=1)
    stale = wait([], arguments=["build", "--namespace=default", "--timeout=2"])
    assert (stale.exit_code, "ci is stale" in stale.stderr) == (1, True)


def test_it_cannot_say_without_a_server(wait, monkeypatch):
    down = httpx.MockTransport(lambda request: httpx.Response(502))
    monkeypatch.setattr(server, "connect", lambda: httpx.Client(base_url="http://x/", transport=down))
    assert wait([], arguments=["build", "--timeout=600"]).exit_code == 1


def test_a_team_finds_only_its_own_submissions(wait):
    wait([*RAN, waiting(0, namespace="other")])
    team = Viewer(READER.scopes, grants=frozenset({NamespaceGrant("other")}))
    assert [report.submission.namespace for report in find_submissions(team, {"q": "build"})[0]] == ["other"]
