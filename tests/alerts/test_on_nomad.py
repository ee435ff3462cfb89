import pytest

from tests.support.nomad import job, task
from tests.support.programs import eventually


@pytest.mark.slow
@pytest.mark.one_database
def test_a_stuck_job_stays_firing_through_an_outage_and_resolves_when_it_is_stopped(product, lab, receiver):
    def heard():
        return [(message.json["data"]["kind"], message.json["type"]) for message in receiver.heard]

    nomad = lab()
    product.start(NOMAD_ADDR=nomad.url, WHYWAIT_WEBHOOK_ALLOW="127.0.0.1")
    eventually(lambda: product.state("nomad") == "live")
    hook = product.api.post("webhooks/", json={"name": "ops", "url": receiver.url}).json()
    for rule in ({"kind": "wait_age", "reason": "too_large"}, {"kind": "source_stale"}):
        body = rule | {"name": "r", "threshold": 1, "webhooks": [hook["id"]]}
        product.api.post("alert-rules/", json=body).raise_for_status()
    nomad.run(job("huge", task(memory=4000)))
    eventually(heard)
    assert "4,000 MB" in receiver.heard[0].json["data"]["summary"]
    assert receiver.heard[0].json["data"]["url"] == product.rows("waits", open="true")[0]["url"]

    nomad.kill("server")
    eventually(lambda: len(heard()) == 2, 90)
    nomad.start_server()
    eventually(lambda: len(heard()) >= 3, 90)
    nomad.stop("huge")
    eventually(lambda: len(heard()) >= 4)
    assert heard() == [
        ("wait_age", "alert.firing"),
        ("source_stale", "alert.firing"),
        ("source_stale", "alert.resolved"),
        ("wait_age", "alert.resolved"),
    ]
