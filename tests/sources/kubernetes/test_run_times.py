"""A new connection takes the usual run times from the ledger, since Kubernetes may have deleted the pods."""

import math

from dashboard.sources import durations
from tests.support.following import add_source, following, rows
from tests.support.kubernetes import SHARES_THE_LAB, job, node, pod
from tests.support.programs import eventually

pytestmark = SHARES_THE_LAB


def test_a_holder_that_outlasts_a_deleted_success_is_overdue(kubernetes, transactional_db, api, monkeypatch):
    monkeypatch.setattr(durations, "OVERDUE_WITHOUT_HISTORY", math.inf)
    monkeypatch.setattr(durations, "SHORTEST_OVERDUE", 0)
    monkeypatch.setattr(durations, "CHECK_EVERY", 0)
    kubernetes.create(node("n"))
    kubernetes.create(job("report", options={"completions": 2}, memory="1500Mi"))
    [first] = kubernetes.bound("report")
    kubernetes.set_ended(first)
    add_source("k", kubernetes.url, "kubernetes", kubeconfig=kubernetes.pasted_kubeconfig())
    with following():
        eventually(lambda: "succeeded" in [row["outcome"] for row in rows(api, "allocations")])
    kubernetes.delete(first)
    eventually(lambda: first["metadata"]["name"] not in [each["metadata"]["name"] for each in kubernetes.pods()])
    [second] = kubernetes.bound("report")
    kubernetes.set_running(second)
    kubernetes.create(pod("next", memory="1500Mi"))

    with following():
        eventually(lambda: [wait["verdict"] for wait in rows(api, "waits", open="true", job="next")] == ["unknown"])
        [wait] = rows(api, "waits", open="true", job="next")
    assert wait["reason"] == "capacity"
