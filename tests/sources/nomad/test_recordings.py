from collections import Counter

import pytest
from django.apps import apps

from dashboard.follow.importing import import_stream
from dashboard.sources.nomad.replay import Replay
from tests.support.following import add_source, following, rows, state_of
from tests.support.programs import eventually
from tests.support.recordings import NAMES, Recorded, assert_shows, expected_of, stream_of


def assert_as_expected(api, name):
    assert_shows(expected_of(name), rows(api, "waits", open="true"), rows(api, "nodes"))
    stored = [row for model in apps.get_models() for row in model.objects.values_list()]
    assert "FAKE-" not in repr(stored)


@pytest.mark.parametrize("name", NAMES)
def test_the_stream_gives_what_is_expected(api, name):
    import_stream("saved", "nomad", Replay(), stream_of(name))
    assert_as_expected(api, name)
    failures = rows(api, "failures")
    assert Counter((f["job"], f["exit_code"]) for f in failures) == Counter(
        (f["job"], f["exit_code"]) for f in expected_of(name)["failures"]
    )
    assert not any("Not Restarting" in failure["cause"] for failure in failures)


@pytest.mark.parametrize("name", NAMES)
def test_connecting_afterwards_gives_the_same(transactional_db, api, name):
    with Recorded(name, buffer=stream_of(name)[-15:]) as nomad:
        add_source("nomad", nomad.url)
        with following():
            eventually(lambda: state_of(api, "nomad")["state"] == "live")
            eventually(lambda: assert_as_expected(api, name) is None, 10)


def test_the_copy_that_an_update_replaces_is_not_in_its_way(api):
    import_stream("saved", "nomad", Replay(), stream_of("blocked_updates"))
    [wait] = rows(api, "waits", open="true", job="alone")
    detail = api.get(f"/api/v1/waits/{wait['id']}/").json()
    assert detail["nodes"][0]["obstacles"] == ["Needs 1,000 MB of memory; it has 448 MB free of 2,048, 552 MB short."]
    assert sorted(holder["job"] for holder in detail["holders"]) == ["grown", "tried"]


def test_a_purge_cancels_the_allocations_that_it_deletes(api):
    import_stream("saved", "nomad", Replay(), stream_of("purged_while_running"))
    assert [row["outcome"] for job in ("hog", "gone") for row in rows(api, "allocations", job=job)] == ["cancelled"] * 2


@pytest.mark.parametrize("name", ["memory_exhausted", "restart_reschedule", "undrain_storm"])
def test_importing_again_adds_only_what_is_new(api, name):
    lines = stream_of(name)
    import_stream("once", "nomad", Replay(), lines)
    for capture in (lines[: len(lines) // 2], lines, lines):
        import_stream("again", "nomad", Replay(), capture)
    assert_shows(expected_of(name), rows(api, "waits", open="true", source="again"), rows(api, "nodes", source="again"))
    for route in ("allocations", "failures"):
        assert len(rows(api, route, source="again")) == len(rows(api, route, source="once"))
    before = rows(api, "waits", source="once")
    import_stream("once", "nomad", Replay(), lines)
    assert [wait["id"] for wait in rows(api, "waits", source="once")] == [wait["id"] for wait in before]
