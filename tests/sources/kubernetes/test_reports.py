"""Reports on a source that counts CPU in millicores and memory in bytes."""

import pytest
from msgspec.structs import replace

from dashboard.facts import Claim, Shape
from dashboard.ingest import ingest
from dashboard.sources.kubernetes.resources import room_of
from tests.support.delays import measure
from tests.support.facts import T, allocation, key, node, queue
from tests.support.following import add_source
from tests.support.kubernetes import timestamp

pytestmark = pytest.mark.one_database
WINDOW = {"source": "k", "since": timestamp(T), "until": timestamp(T + 100)}


def room(millicores, mebibytes):
    return room_of({"cpu": millicores, "memory": mebibytes * 2**20})


@pytest.fixture(autouse=True)
def eight_pods_take_turns_on_one_core(db):
    stated = [node(pool="main", shape=Shape(room=room(1000, 4096)))]
    for number in range(8):
        work, placed = key(f"build-{number}", "job"), 10 + number // 2 * 10
        times = {"wanted": 10, "started": placed, "ended": placed + 10}
        ran = allocation(f"p{number}", placed + 10, None, work=work, placed=placed, outcome="succeeded", **times)
        ran = replace(ran, claim=Claim(room(500, 512), kind="batch"))
        stated += [queue(10, work=work, pool="main"), queue(placed, 0, work=work), ran]
    ingest(
        add_source("k", "https://cluster.test", "kubernetes").pk,
        [*stated, node(at=60, pool="main", shape=Shape(room=room(2000, 4096)))],
    )
    measure()


def test_history_gives_millicores_and_never_megahertz(api, operator):
    history = api.get("/api/v1/history/", WINDOW).json()
    assert history["reserved"]["namespace"] == [{"name": "default", "cpu": 0, "memory": 409.6, "millicores": 400}]
    assert "n1 changed size to 2,000 millicores and 4,096 MiB" in str(history["changes"])
    page = operator.get("/delays/", WINDOW | {"at": timestamp(T + 15), "measure": "cpu"}).text
    assert "1,000 of 1,000 millicores" in page
    assert "MHz" not in page


def test_a_replay_adds_nodes_of_a_size_in_millicores_and_mebibytes(api):
    def replay(**size):
        return api.post("/api/v1/what-if/", WINDOW | {"add_nodes": {"count": 1, **size}}, "application/json").json()

    roomy, cramped = replay(millicores=4000, memory=4096), replay(millicores=4000, memory=1024)
    assert (roomy["actual"]["max"], roomy["replayed"]["max"]) == (30, 30)
    assert (roomy["changed"]["max"], cramped["changed"]["max"]) == (0, 10)
    assert "Each new node has 4,000 millicores and 4,096 MiB." in roomy["notes"]
    assert replay(cpu=4000) == {"add_nodes": ["Kubernetes counts CPU in millicores. Give it as `millicores`."]}
