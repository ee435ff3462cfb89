"""A new connection takes the usual run times from the ledger, since Nomad may have collected the runs themselves."""

import math

from dashboard import facts
from dashboard.ingest import ingest
from dashboard.ledger import run_times
from dashboard.sources import durations
from tests.support.facts import T, allocation, key
from tests.support.following import add_source, following, rows
from tests.support.programs import eventually
from tests.support.recordings import Recorded


def ran(name, work, ended, outcome="succeeded"):
    return allocation(name, ended, None, work=work, placed=0, outcome=outcome, started=0, ended=ended)


def test_a_holder_that_has_outlasted_its_stored_successes_is_overdue_on_connecting(transactional_db, api, monkeypatch):
    monkeypatch.setattr(durations, "OVERDUE_WITHOUT_HISTORY", math.inf)
    monkeypatch.setattr(durations, "SHORTEST_OVERDUE", 0)
    with Recorded("dispatch_periodic") as nomad:
        [holder] = nomad.lists["allocations"]
        work = facts.WorkKey(holder["Namespace"], "encode/dispatch-0", holder["TaskGroup"])
        ingest(add_source("nomad", nomad.url).pk, [facts.Work(work, T, "encode"), ran("collected", work, 0.001)])
        with following():
            waits = eventually(lambda: rows(api, "waits", open="true", reason="capacity"))
    assert {wait["verdict"] for wait in waits} == {"unknown"}


def test_only_the_latest_successes_count_and_dispatches_share_them(source, monkeypatch):
    monkeypatch.setattr(run_times, "LATEST", 3)
    works = [key(f"report/dispatch-{number}") for number in range(4)]
    ingest(source.pk, [facts.Work(work, T, "report") for work in works])
    ends = [(5, "succeeded"), (30, "succeeded"), (20, "succeeded"), (90, "failed")]
    ingest(source.pk, [ran(work.job, work, *end) for work, end in zip(works, ends, strict=True)])
    family = works[0]._replace(job="report")
    assert run_times.recent_successes(source.pk) == [(family, 20), (family, 30)]
