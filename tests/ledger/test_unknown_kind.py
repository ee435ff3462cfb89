"""A source outlives its connector when an installation drops one that it had added."""

import pytest

from dashboard import facts
from dashboard.follow import leases
from dashboard.ledger.models import NodeRecord, Source, WaitRecord, WorkRecord
from dashboard.limits.models import Limit
from dashboard.retention.models import FailureRecord
from dashboard.site.celery import app
from tests.support.delays import measured, ran
from tests.support.facts import T, key, node, queue

LISTS = "sources waits nodes work allocations failures limits retention alerts boosts delays gate/tickets"


@pytest.fixture
def orphan(source):
    measured(source, node(max_active=2), queue(0), ran("a", 0, 3), facts.Failure(key(), "b", T, "Exit code 1"))
    Limit.objects.create(source=source, kind="active", per="node", max=1)
    Source.objects.update(kind="jenkins", address="https://ci.example.com", sealed_options="sealed")
    return Source.objects.get()


def test_it_reads_as_stale_and_says_why(orphan, api, viewer):
    shown = api.get("/api/v1/sources/ci/").json()
    assert (shown["state"], shown["detail"]) == ("stale", "This installation has no connector for its kind, jenkins.")
    assert shown["detail"] in viewer.get("/").content.decode()
    assert api.get("/api/v1/demand/").status_code == 503


def test_every_page_and_list_opens(orphan, operator):
    work, wait, machine, failure = (m.objects.first().pk for m in (WorkRecord, WaitRecord, NodeRecord, FailureRecord))
    paths = [
        *("/", "/nodes/", "/limits/", "/failures/", "/delays/", "/alerts/", "/metrics"),
        *(f"/work/{work}/", f"/nodes/{machine}/", f"/nodes/{machine}/starts/", f"/failures/{failure}/"),
        *(f"/api/v1/{name}/" for name in (*LISTS.split(), f"waits/{wait}", f"failures/{failure}")),
        *(f"/admin/ledger/source/{page}" for page in ("", f"{orphan.pk}/change/", f"{orphan.pk}/delete/")),
        *("/admin/limits/limit/", "/admin/access/token/add/", "/admin/steering/steering/add/"),
    ]
    assert [path for path in paths if operator.get(path).status_code != 200] == []


def test_saving_it_in_the_admin_keeps_what_its_connector_needs(orphan, operator):
    assert operator.post(f"/admin/ledger/source/{orphan.pk}/change/", {"name": "renamed"}).status_code == 302
    stored = Source.objects.values_list("name", "kind", "address", "sealed_options").get()
    assert stored == ("renamed", "jenkins", "https://ci.example.com", "sealed")


def test_nothing_follows_it_and_every_scheduled_task_runs(orphan, transactional_db):
    assert leases.renew("follower", set()) == []
    tasks = [app.tasks[entry["task"]] for entry in app.conf.beat_schedule.values()]
    assert len(tasks) > 5
    for task in tasks:
        task.run()
    assert Source.objects.get().stale
