"""How work stands when it is not waiting, in the API and on the Why page."""

import pytest

from dashboard import facts
from dashboard.client import why
from dashboard.facts import Outcome
from dashboard.ingest import ingest
from dashboard.ledger.models import Source
from tests.support.facts import T, allocation, key, queue
from tests.support.following import rows


def ran(name, began, ended, outcome, replacement="", **more):
    copy = allocation(name, ended, None, placed=began, started=began, ended=ended, outcome=outcome, **more)
    failure = facts.Failure(key(), name, T + ended, f"{name} broke", replacement=replacement)
    return [copy, failure] if outcome == "failed" else [copy]


def build(outcome=None):
    return facts.Work(key(), T + 50, reference="7", ended=bool(outcome), outcome=outcome)


CASES = {
    "waits": ([queue(0)], "waiting", None),
    "runs": ([allocation("a", 1, None, started=1)], "running", None),
    "ends well": (ran("a", 0, 5, "succeeded"), "succeeded", None),
    "fails": (ran("a", 0, 5, "failed"), "failed", "a broke"),
    "is retried": ([*ran("a", 0, 5, "failed", "b"), *ran("b", 9, 12, "succeeded")], "succeeded", None),
    "is run again": (
        [*ran("a", 0, 5, "failed"), *ran("b", 0, 6, "failed"), *ran("c", 9, 12, "succeeded")],
        "succeeded",
        None,
    ),
    "fails after a success": ([*ran("a", 0, 5, "succeeded"), *ran("b", 9, 12, "failed")], "failed", "b broke"),
    "loses one copy of two": (
        [*ran("a", 0, 5, "failed"), *ran("b", 9, 12, "succeeded", wanted=0)],
        "failed",
        "a broke",
    ),
    "retries one copy of two": (
        [*ran("a", 0, 5, "failed"), *ran("b", 0, 6, "failed", "c"), *ran("c", 9, 12, "succeeded")],
        "failed",
        "a broke",
    ),
    "retries beside a long copy": (
        [*ran("a", 0, 5, "failed"), *ran("b", 0, 20, "succeeded"), *ran("c", 9, 12, "succeeded")],
        "succeeded",
        None,
    ),
    "is given up": ([*ran("a", 0, 5, "failed"), queue(5, reason="gave_up")], "waiting", "a broke"),
    "is stopped": (ran("a", 0, 5, "cancelled"), "stopped", None),
    "is stopped half done": ([queue(0, 2), *ran("a", 1, 5, "succeeded"), queue(30, 0)], "stopped", None),
    "is stopped unplaced": ([queue(0), queue(9, 0)], "never_ran", None),
    "is stopped starting": (
        [allocation("a", 0), allocation("a", 4, None, placed=0, ended=4, outcome="cancelled")],
        "never_ran",
        None,
    ),
    "is stopped the second time": ([*ran("a", 0, 5, "succeeded"), queue(20), queue(30, 0)], "never_ran", None),
    "launches again": ([queue(0, reason="overlap"), queue(9, 0)], "idle", None),
    "is between steps": ([build(), *ran("a", 0, 5, "succeeded")], "running", None),
    "tries a step that fails": ([build(Outcome.SUCCEEDED), *ran("a", 0, 5, "failed")], "succeeded", None),
    "is aborted between steps": ([build(Outcome.CANCELLED), *ran("a", 0, 5, "succeeded")], "stopped", None),
}
HEADINGS = {
    "running": "It is running",
    "succeeded": "It succeeded",
    "failed": "It failed",
    "stopped": "It ran, and was stopped",
    "never_ran": "It was stopped before it ever ran",
}


@pytest.fixture
def followed(db):
    return Source.objects.create(name="saved", kind="nomad", frozen_at=T + 60)


@pytest.mark.parametrize("case", CASES)
def test_the_state_of_work_that(api, viewer, followed, case):
    history, state, cause = CASES[case]
    ingest(followed.pk, history)
    [work] = rows(api, "work")
    causes = {f"/failures/{row['id']}/": row["cause"] for row in rows(api, "failures")}
    path = work["failure_url"] and work["failure_url"][work["failure_url"].index("/failures/") :]
    assert (work["state"], causes.get(path)) == (state, cause)
    page = viewer.get(work["url"]).text
    assert [name for name, heading in HEADINGS.items() if f"<h2>{heading}</h2>" in page] == [state] * (
        state in HEADINGS
    )

    said = list(why.state_lines({"work": [work], "waits": rows(api, "waits", open="true")}))
    assert len(said) == (state in HEADINGS or bool(cause))
    assert all(why.STATES.get(state, "last failed") in line and (path or "") in line for line in said)


def test_unhealthy_copies_share_a_wait_and_count_as_running(api, followed):
    ingest(followed.pk, [allocation(name, 0) for name in "ab"])
    ingest(followed.pk, [allocation(name, 2, "unhealthy", placed=0, started=2) for name in "ab"])
    ingest(followed.pk, [allocation("a", 30, None, placed=0, started=2)])
    [wait], [node], [work] = rows(api, "waits", open="true"), rows(api, "nodes"), rows(api, "work")
    assert (wait["reason"], wait["count"], work["state"], work["running"]) == ("unhealthy", 1, "waiting", 2)
    assert (node["starting"], node["held"], node["running"]) == (0, 0, 2)
    assert [row.held for row in followed.allocationrecord_set.all()] == [0, 0]
