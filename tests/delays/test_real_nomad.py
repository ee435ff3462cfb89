from datetime import datetime

import httpx
import pytest

from tests.support.nomad import job, task
from tests.support.programs import eventually


def test_blocked_work_is_demand_until_it_is_placed_and_then_a_delay(product, lab):
    nomad = lab()
    memory = nomad.get(f"node/{nomad.node_id()}")["NodeResources"]["Memory"]["MemoryMB"] * 2 // 3
    product.start(NOMAD_ADDR=nomad.url)
    eventually(lambda: product.state("nomad") == "live")
    nomad.run(job("holder", task(memory=memory)))
    eventually(lambda: nomad.allocations("holder", "running"))
    nomad.run(job("blocked", task(memory=memory), count=2))

    wanted = {"source": "nomad", "pool": "default", "waiting": 2, "cpu": 40, "memory": 2 * memory, "nodes_wanted": 2}
    wanted["millicores"] = 0
    eventually(lambda: product.rows("demand") == [wanted])
    scrape = httpx.get(f"{product.url}/metrics", headers=product.api.headers).text
    assert 'whywait_demand_nodes{pool="default",source="nomad"} 2.0' in scrape

    nomad.stop("holder")
    eventually(lambda: product.api.get("delays/?job=blocked").json()["total"]["count"] == 1)
    eventually(lambda: product.rows("demand")[0]["waiting"] == 1)
    delays, [placed] = product.api.get("delays/?job=blocked").json(), nomad.allocations("blocked", "running")
    submitted, placed_at = nomad.get("job/blocked")["SubmitTime"] / 1e9, placed["CreateTime"] / 1e9
    started_at = datetime.fromisoformat(placed["TaskStates"]["main"]["StartedAt"]).timestamp()
    assert delays["queued"]["max"] == pytest.approx(placed_at - submitted, abs=0.05)
    assert delays["starting"]["max"] == pytest.approx(started_at - placed_at, abs=0.05)

    nomad.kill("server")
    eventually(lambda: product.api.get("demand/").status_code == 503, 120)
