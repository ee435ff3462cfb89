"""A Kubernetes source on the pages, in the API and in the terminal: its units, and finding a pod."""

import time

import pytest

from dashboard.client.why import describe_holders
from dashboard.ledger.models import NodeRecord, Source
from tests.support.kubernetes import deployment, node
from tests.support.pods import FedCluster, bound, crash_looping, owned, running, unschedulable


@pytest.fixture
def cluster(db):
    source = Source.objects.create(name="k8s", kind="kubernetes", address="https://127.0.0.1:1")
    fed = FedCluster(source, now=int(time.time()) - 60)
    web = bound("web-x2k4q", fed.now, running(fed.now), phase="Running", cpu="1500m", memory="1Gi")
    build = unschedulable("build-7h2fp", fed.now, cpu=1, restartPolicy="Never")
    stateful_set = deployment("web") | {"kind": "StatefulSet"}
    return fed.put(node("n1"), stateful_set, owned(web, "StatefulSet", "web"), owned(build, "Runner", "ci"))


def results(api, route, **query):
    return api.get(f"/api/v1/{route}/", query).json()["results"]


def test_cpu_is_never_given_as_megahertz(cluster, api, operator):
    [wait] = results(api, "waits", open="true")
    [holder] = api.get(f"/api/v1/waits/{wait['id']}/").json()["holders"]
    rows = holder, *results(api, "allocations"), *results(api, "nodes")
    sizes = [(row["cpu"], row["millicores"], row["memory"]) for row in rows]
    assert sizes == [(None, 1500, 1024), (None, 1500, 1024), (None, 2000, 2048)]
    assert describe_holders([holder]) == ["web statefulset (web-x2k4q on n1, 1,024 MiB)"]
    meter = "1,500 of 2,000 millicores"
    pages = {
        wait["url"]: "1.5 cores",
        "/nodes/": meter,
        f"/nodes/{NodeRecord.objects.get().pk}/": meter,
        "/capacity/": meter,
    }
    for url, words in pages.items():
        page = operator.get(url, follow=True).text
        assert (words in page, "MiB" in page, "MHz" in page, " MB" in page) == (True, True, False, False), url


@pytest.mark.parametrize(
    ("text", "job"),
    [("web-x2k4q", "web"), ("pod/build-7h2fp", "ci"), ("uid-build-7h2fp", "ci"), ("statefulset.apps/web", "web")],
)
def test_a_pod_is_found_by_its_name_or_uid(cluster, api, text, job):
    assert [work["job"] for work in results(api, "work", q=text)] == [job]


def test_a_failure_outlives_its_pod(cluster, api):
    crashing = bound("worker", cluster.now, crash_looping(cluster.now, 5, "2m40s", 137, "OOMKilled"), phase="Running")
    cluster.put(crashing).after(30).delete(crashing)
    [failure] = results(api, "failures")
    assert (failure["job"], failure["node"], failure["exit_code"]) == ("worker", "n1", 137)
    assert not results(api, "waits", open="true", job="worker")


def test_pages_speak_of_pods_and_containers(cluster, api, operator):
    cluster.put(bound("worker", cluster.now, crash_looping(cluster.now, 5, "2m40s", 137, "OOMKilled"), phase="Running"))
    [failure], [wait] = results(api, "failures"), results(api, "waits", open="true", job="worker")
    assert "<dt>Pod</dt>" in (page := operator.get(failure["url"]).text)
    assert "Container events" in page
    assert "Latest pods" in operator.get(wait["url"]).text


def test_a_name_is_stated_again_before_it_would_be_swept(cluster):
    cluster.after(13 * 3600)
    assert set(cluster.source.jobaliasrecord_set.values_list("time", flat=True)) == {cluster.now}


def test_a_node_shows_its_taints(cluster, operator):
    cluster.put(node("n1", taints=[{"key": "gpu", "value": "a100", "effect": "NoSchedule"}]))
    assert "gpu=a100" in operator.get(f"/nodes/{NodeRecord.objects.get().pk}/").text
