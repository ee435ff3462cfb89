import threading
import time
from contextlib import contextmanager
from datetime import timedelta

import pytest
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import User
from django.contrib.sessions.models import Session
from django.db import connection
from django.utils import timezone

from dashboard import facts
from dashboard.explain.reasons import usual
from dashboard.ingest import ingest
from dashboard.ledger import sources
from dashboard.ledger.models import AllocationRecord, DiagnosisRecord, NodeRecord, Source, WaitRecord, WorkRecord
from dashboard.retention import failure_context, ingestion, log_tails, sweeping
from dashboard.retention.models import FailureRecord, LogAllowance, RetentionRule, Sweep, Tail
from dashboard.site.expiry import EXPIRIES, sweep
from tests.retention.support import DAY, ended, failure, tail
from tests.support.facts import T, allocation, key, node, queue
from tests.support.programs import eventually


@pytest.fixture
def skip_days(monkeypatch):
    real = time.time
    return lambda days: monkeypatch.setattr(time, "time", lambda: real() + days * DAY)


def kept():
    return set(FailureRecord.objects.values_list("allocation", flat=True))


def before_each_lock(monkeypatch, action):
    """Does something between the sweep's choice of rows and its deleting them."""
    locked = sources.locked

    @contextmanager
    def late(source_id):
        monkeypatch.setattr(sources, "locked", locked)
        action()
        monkeypatch.setattr(sources, "locked", late)
        with locked(source_id) as source:
            yield source

    monkeypatch.setattr(sources, "locked", late)


def test_retention_counts_from_the_failure_and_spares_the_pinned(source):
    long_run = [allocation("long run", -99 * DAY, None, started=-99 * DAY), ended("long run", 0), failure("long run")]
    ingest(source.pk, [*long_run, failure("old", -2 * DAY), tail("old", "x"), failure("pinned", -2 * DAY)])
    ingestion.pin(FailureRecord.objects.get(allocation="pinned"), pinned=True)
    RetentionRule.objects.create(keep_failed_for=DAY)
    assert sweep(dry_run=True) == {"failures": 1}
    assert (len(kept()), Sweep.objects.count()) == (3, 0)
    assert sweep() == {"failures": 1}
    assert (kept(), Tail.objects.count(), sweep()) == ({"long run", "pinned"}, 0, {})
    ingest(source.pk, [failure("old", -2 * DAY)])
    assert "old" not in kept()


def test_finished_history_goes_and_what_is_open_stays(source, skip_days):
    done = [queue(0), queue(1, 0), allocation("a", 1), facts.Hold(key(), "a", T + 1, True, "n1")]
    done += [facts.Hold(key(), "a", T + 2, False), ended("a", 3, "succeeded"), node("n1", 4, state="gone")]
    still = [queue(0, work=key("waits")), allocation("b", 0, None, work=key("runs"), node="n2", started=0)]
    still += [facts.Hold(key("held"), "c", T, True), node("n2", state="gone"), node("idle")]
    ingest(source.pk, done + still)
    skip_days(29)
    assert sweep() == {}
    skip_days(31)
    foreseen = sweep(dry_run=True)
    assert sweep() == foreseen == {"waits": 4, "allocations": 1, "holds": 1, "node changes": 2, "works": 1, "nodes": 1}
    assert set(WorkRecord.objects.values_list("job", flat=True)) == {"waits", "runs", "held"}
    assert dict(NodeRecord.objects.values_list("key", "running")) == {"n2": 1, "idle": 0}
    assert list(WaitRecord.objects.values_list("ended_at", flat=True)) == [None, None]


def test_an_old_work_with_recent_history_stays(source, skip_days):
    ingest(source.pk, [queue(0), queue(1, 0)])
    skip_days(31)
    ingest(source.pk, [ended("a", 30 * DAY)])
    assert sweep() == {"waits": 1}


def test_a_diagnosis_stays_while_it_is_used_and_as_long_as_ended_waits(source):
    words = usual(facts.Reason.CAPACITY)
    times = {"used": T - 31 * DAY, "unused": T - 31 * DAY, "fresh": T - 29 * DAY}
    stated = [facts.Diagnosis(name, at, facts.Need(), words) for name, at in times.items()]
    ingest(source.pk, [*stated, queue(0, diagnosis="used")])
    assert sweep() == {"diagnoses": 1}
    assert set(DiagnosisRecord.objects.values_list("key", flat=True)) == {"used", "fresh"}


def test_a_failure_outlives_its_allocation_work_and_node(source, skip_days, api, operator):
    stated = [queue(0), queue(2, 0), allocation("a", 2, wanted=0), allocation("b", 3), ended("a", 5, placed=2)]
    ingest(source.pk, [*stated, failure(at=5), tail(text="boom"), ended("b", 6, placed=3), node(at=7, state="gone")])
    row = FailureRecord.objects.get()
    url = f"/api/v1/failures/{row.pk}/"
    before = api.patch(url, {"pinned": True}, "application/json").json()
    assert (len(before["waits"]), before["others_starting"]) == (2, 1)
    Session.objects.update(expire_date=timezone.now() + timedelta(days=999))
    skip_days(45)
    sweep()
    assert [model.objects.count() for model in (WorkRecord, AllocationRecord, WaitRecord, NodeRecord)] == [0] * 4
    ingest(source.pk, [failure(at=5)])
    sweep()
    assert api.get(url).json() == before
    assert "boom" in operator.get(row.get_absolute_url()).text


def test_the_ledger_is_not_swept_until_the_failures_have_their_copies(source, skip_days, monkeypatch):
    RetentionRule.objects.create(keep_failed_for=99 * DAY)
    ingest(source.pk, [ended("a", 0), failure()])
    skip_days(45)
    monkeypatch.setattr(failure_context, "copy", lambda failure: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        sweep()
    assert AllocationRecord.objects.exists()


def test_an_import_does_not_age(source, skip_days):
    Source.objects.update(frozen_at=T + 5)
    ingest(source.pk, [allocation("a", 0), ended("a", 1), failure(at=1)])
    skip_days(500)
    assert sweep() == {}


def test_the_oldest_unpinned_tails_go_when_all_are_too_large(source):
    names = [f"{n:02}" for n in range(20)]
    ingest(source.pk, [fact for n in names[::-1] for fact in (failure(n, int(n)), tail(n, "x" * 65536))])
    ingestion.pin(FailureRecord.objects.get(allocation="00"), pinned=True)
    LogAllowance.objects.create(pk=1, megabytes=1)
    assert sweep(dry_run=True) == sweep() == {"log tails": 4}
    ingest(source.pk, [tail("01", "fetched again")])
    gone = Tail.objects.filter(text="", missing=log_tails.OVER_ALLOWANCE)
    assert set(gone.values_list("failure__allocation", flat=True)) == {"01", "02", "03", "04"}
    assert (kept(), ingestion.kept_logs(source, names), sweep()) == (set(names), set(names), {})


def test_what_is_pinned_or_used_again_during_a_sweep_stays(source, skip_days, monkeypatch):
    ingest(source.pk, [failure(), facts.Work(key(), T)])
    skip_days(31)
    actions = [lambda: ingestion.pin(FailureRecord.objects.get(), pinned=True), lambda: None]
    actions.append(lambda: ingest(source.pk, [queue(31 * DAY)]))
    before_each_lock(monkeypatch, lambda: actions.pop(0)())
    assert (sweep(), actions) == ({}, [])
    assert (kept(), WaitRecord.objects.count()) == ({"a"}, 1)


def test_an_interrupted_sweep_is_finished_by_the_next(source, monkeypatch):
    ingest(source.pk, [failure(str(n)) for n in range(1200)])
    RetentionRule.objects.create(keep_failed_for=1)
    turns = iter([1])
    with monkeypatch.context() as patch:
        before_each_lock(patch, lambda: 1 / next(turns, 0))
        with pytest.raises(ZeroDivisionError):
            sweep()
    assert (FailureRecord.objects.count(), Sweep.objects.get().deleted) == (1000, {"failures": 200})
    monkeypatch.setattr(sweeping, "CHOSEN_AT_ONCE", 300)
    assert sweep() == {"failures": 1000}


def test_two_sweeps_at_once_delete_each_row_once(transactional_db):
    source = Source.objects.create(name="ci", kind="pushed")
    ingest(source.pk, [failure(str(n)) for n in range(1100)])
    RetentionRule.objects.create(keep_failed_for=1)
    counts = []

    def run():
        counts.append(sweep().get("failures", 0))
        connection.close()

    threads = [threading.Thread(target=run) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (len(counts), sum(counts), kept()) == (2, 1100, set())


def test_one_app_s_trouble_is_recorded_and_stops_no_other(source, monkeypatch, operator):
    ingest(source.pk, [failure()])
    RetentionRule.objects.create(keep_failed_for=1)
    monkeypatch.setattr(
        "dashboard.site.expiry.EXPIRIES", EXPIRIES._replace(of_apps=[lambda now: 1 / 0, *EXPIRIES.of_apps])
    )
    with pytest.raises(ZeroDivisionError):
        sweep()
    assert kept() == set()
    assert "It did not finish: ZeroDivisionError" in operator.get("/admin/retention/rule/").text


def test_sessions_and_admin_changes_are_bounded(operator, skip_days):
    LogEntry.objects.create(user=User.objects.get(), object_repr="x", action_flag=1)
    assert sweep() == {}
    skip_days(401)
    assert sweep() == {"sessions": 1, "admin changes": 1}


def test_the_record_of_sweeps_is_bounded(db):
    Sweep.objects.bulk_create(Sweep(started_at=0, finished_at=0, idle=False) for _ in range(150))
    sweep()
    sweep()
    assert (Sweep.objects.count(), Sweep.objects.filter(idle=True).count()) == (sweeping.SWEEPS_KEPT, 1)


def test_beat_and_the_command_both_sweep(product):
    product.token("ingest", source="ci")
    add = """
from dashboard.ingest import ingest
from dashboard.retention.models import RetentionRule, Source
from tests.retention.support import failure
RetentionRule.objects.all().delete()
ingest(Source.objects.get().pk, [failure()])
RetentionRule.objects.create(keep_failed_for=60)
"""
    product.python(add)
    assert product.run("sweep", "--dry-run").stdout == "Would delete failures: 1\n"
    assert product.run("sweep").stdout == "Deleted failures: 1\n"
    product.python(add)
    product.start()
    eventually(lambda: product.rows("failures") == [], 120)
    assert "Traceback" not in product.log.read_text()
