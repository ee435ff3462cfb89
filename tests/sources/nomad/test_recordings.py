import json
from collections import Counter
from datetime import datetime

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
@pytest.mark.one_database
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


def test_a_system_job_is_no_reason_to_add_nodes(api):
    import_stream("saved", "nomad", Replay(), stream_of("system_updates"))
    assert rows(api, "demand") == []
    [wait] = rows(api, "waits", open="true", job="shipper")
    assert [node["name"] for node in api.get(f"/api/v1/waits/{wait['id']}/").json()["nodes"]] == [
        "client-1",
        "client-2",
    ]


def test_a_port_whose_holder_is_stopping_needs_nobody(api):
    lines = [line.replace(b'"batch"', b'"service"') for line in stream_of("stopping_holder")]
    stop = next(n for n, line in enumerate(lines) if b"JobDeregistered" in line)
    for name, capture, verdict in (("before", lines[:stop], "needs_action"), ("after", lines, "clears")):
        import_stream(name, "nomad", Replay(), capture)
        assert [wait["verdict"] for wait in rows(api, "waits", open="true", source=name)] == [verdict]


def test_an_exit_is_not_given_as_the_cause_when_it_was_not(api):
    import_stream("saved", "nomad", Replay(), stream_of("failing_checks"))
    assert {failure["job"]: failure["cause"] for failure in rows(api, "failures")} == {
        "sick": 'Killed by Nomad: healthcheck: check "alive" unhealthy.',
        "quitter": "Exited with code 0, but it is meant to keep running.",
    }


def test_a_new_version_never_takes_the_reason_of_the_old(api):
    import_stream("saved", "nomad", Replay(), stream_of("updated_unseen"))
    assert {wait["reason"] for wait in rows(api, "waits")} == {"too_large", "scheduler"}


def test_a_copy_is_unreachable_until_its_node_returns(api):
    # A node can report that the copy runs before it adds the event that says it is back.
    lines = [json.loads(line) for line in stream_of("reconnected")]
    for event in (event for line in lines for event in line.get("Events", ())):
        for state in (event["Payload"].get("Allocation", {}).get("TaskStates") or {}).values():
            state["Events"] = [told for told in state["Events"] if told["Type"] != "Reconnected"]
    import_stream("saved", "nomad", Replay(), [json.dumps(line).encode() for line in lines])
    [wait] = rows(api, "waits", reason="node_unreachable")
    assert (datetime.fromisoformat(wait["ended_at"]) - datetime.fromisoformat(wait["since"])).total_seconds() > 5


def test_connecting_afterwards_dates_a_failed_rollout_from_its_failure(transactional_db, api):
    import_stream("saved", "nomad", Replay(), stream_of("failing_copies"))
    with Recorded("failing_copies") as nomad:
        add_source("nomad", nomad.url)
        with following():
            eventually(lambda: rows(api, "waits", source="nomad", reason="rollout_failed"))
    one, other = (datetime.fromisoformat(wait["since"]) for wait in rows(api, "waits", reason="rollout_failed"))
    assert abs((one - other).total_seconds()) < 2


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
