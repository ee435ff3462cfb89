import json

from click.testing import CliRunner

from dashboard.client.inject import inject
from dashboard.retention.models import Tail
from tests.support.following import add_source, following, rows, state_of
from tests.support.nomad import job, task
from tests.support.programs import eventually

FAILING = "seq 1 30000; echo 'the disk is on fire' >&2; sleep 1; exit 3"


def failure_of(api, name):
    """Once both of its log tails have been asked for."""
    eventually(lambda: Tail.objects.filter(failure__job=name).count() == 2, 90)
    [listed] = rows(api, "failures", job=name)
    shown = api.get(f"/api/v1/failures/{listed['id']}/").json()
    return shown, {tail["stream"]: tail for tail in shown["logs"]}


def test_a_failure_and_its_log_are_read_after_nomad_has_collected_them(transactional_db, lab, api, operator):
    nomad = lab()
    add_source("nomad", nomad.url)
    with following():
        eventually(lambda: state_of(api, "nomad")["state"] == "live", 60)
        nomad.run(job("stopped"))
        eventually(lambda: nomad.allocations("stopped", "running"), 60)
        nomad.stop("stopped")
        nomad.run(job("broken", task(script=FAILING)))
        allocation = failure_of(api, "broken")[0]["allocation"]

        def collected():
            nomad.put("system/gc")
            return nomad.http.get(f"allocation/{allocation}").status_code == 404

        eventually(collected, 60)
    # A new connection's snapshot no longer lists it.
    with following():
        nomad.run(job("later"))
        eventually(lambda: rows(api, "allocations", job="later"), 60)

    shown, logs = failure_of(api, "broken")
    assert (shown["cause"], shown["exit_code"], shown["node"]) == ("Exited with code 3.", 3, "client-1")
    assert {"Received", "Started", "Terminated"} <= {event["type"] for event in shown["events"]}
    assert logs["stderr"]["text"] == "the disk is on fire\n"
    assert logs["stdout"]["truncated"]
    assert logs["stdout"]["text"].endswith("29999\n30000\n")
    assert "the disk is on fire" in operator.get(f"/failures/{shown['id']}/").text
    assert [row["job"] for row in rows(api, "failures")] == ["broken"]


def test_keep_logs_saves_the_log_on_a_client_that_collects_at_once(transactional_db, lab, api):
    nomad = lab(clients=["client { gc_max_allocs = 1 }"])
    add_source("nomad", nomad.url)
    injected = CliRunner().invoke(inject, ["--keep-logs"], json.dumps({"Job": job("kept", task(script=FAILING))}))
    nomad.run(job("crowd", count=2))
    eventually(lambda: len(nomad.allocations("crowd", "running")) == 2, 60)
    # Before whywait follows, because now and then it wins the race for a plain job's log too.
    nomad.run(job("plain", task(script=FAILING)))
    [collected] = eventually(lambda: nomad.allocations("plain", "failed"), 60)
    eventually(lambda: not (nomad.folder / "client-1/alloc" / collected["ID"]).exists(), 60)
    with following():
        eventually(lambda: state_of(api, "nomad")["state"] == "live", 60)
        nomad.run(json.loads(injected.stdout)["Job"])
        plain, kept = failure_of(api, "plain")[1]["stderr"], failure_of(api, "kept")[1]["stderr"]
    assert (plain["text"], kept["text"]) == ("", "the disk is on fire\n")
    assert "inject --keep-logs" in plain["missing"]
