import time

import pytest

from dashboard.follow.importing import import_stream
from dashboard.ledger import tasks
from dashboard.ledger.models import AutoscaledPool, GroupTally, Source, Tally
from dashboard.sources.nomad.replay import Replay
from tests.support.following import rows
from tests.support.recordings import stream_of

ADD = "/admin/ledger/autoscaledpool/add/"


def shown(api):
    [wait] = rows(api, "waits", open="true")
    assert [row.verdict for row in (*Tally.objects.all(), *GroupTally.objects.all())] == [wait["verdict"]] * 2
    assert rows(api, "waits", open="true", verdict=wait["verdict"]) == [wait]
    return wait["verdict"], wait["advice"]


@pytest.fixture
def push_wait(client_with, source):
    def push(reason="no_nodes", pool="gpu", count=1):
        event = {"type": "work.waiting", "time": time.time(), "job": "train", "name": "1"}
        event |= {"pool": pool, "reason": reason, "count": count}
        assert (
            client_with("ingest", source=source).post("/api/v1/events/", [event], "application/json").status_code == 200
        )

    return push


def test_a_wait_for_a_node_clears_for_the_stated_while_and_then_needs_a_person(api, source, push_wait, monkeypatch):
    AutoscaledPool.objects.create(source=source, pool="gpu", node_within=300)
    for count in (1, 2):
        push_wait(count=count)
        verdict, advice = shown(api)
        assert (verdict, "Pool gpu is autoscaled" in advice, "within 5 min" in advice) == ("clears", True, True)
    monkeypatch.setattr(Source, "now", time.time() + 301)
    tasks.review_autoscaled_waits()
    verdict, advice = shown(api)
    assert (verdict, "no new node took it within 5 min" in advice) == ("needs_action", True)
    assert [row["waiting"] for row in rows(api, "demand")] == [2]


@pytest.mark.parametrize("wait", [{"pool": "other"}, {"reason": "too_large"}])
def test_an_autoscaler_changes_nothing_where_its_nodes_would_not_help(api, source, push_wait, wait):
    AutoscaledPool.objects.create(source=source, pool="gpu")
    push_wait(**wait)
    verdict, advice = shown(api)
    assert (verdict, "autoscaled" in advice) == ("needs_action", False)


def test_the_admin_setting_applies_to_waits_that_are_open_already(api, operator, django_capture_on_commit_callbacks):
    import_stream("saved", "nomad", Replay(), stream_of("no_nodes"))
    wait = rows(api, "waits", open="true")[0]

    def verdict_after(path, form):
        with django_capture_on_commit_callbacks(execute=True):
            assert operator.post(path, form).status_code == 302
        return api.get(f"/api/v1/waits/{wait['id']}/").json()["verdict"]

    form = {"source": Source.objects.get(name="saved").pk, "pool": wait["pool"], "node_within": 600}
    assert (wait["verdict"], verdict_after(ADD, form)) == ("needs_action", "clears")
    delete = f"/admin/ledger/autoscaledpool/{AutoscaledPool.objects.get().pk}/delete/"
    assert verdict_after(delete, {"post": "yes"}) == "needs_action"
