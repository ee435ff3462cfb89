import re

import pytest

from tests.support.boosting import asking, require_cgroups, set_maximum, start_agent, weight_of
from tests.support.nomad import job, task, with_exec
from tests.support.programs import ROOT, eventually


def running(cluster, name):
    (allocation,) = eventually(lambda: cluster.allocations(name, "running"))
    eventually(lambda: {s["State"] for s in cluster.allocations(name)[0]["TaskStates"].values()} == {"running"})
    return allocation


@pytest.mark.slow
@pytest.mark.one_database
def test_the_weight_rises_at_each_start_and_returns_even_after_a_kill(lab, product):
    require_cgroups()
    cluster = lab(acl=True)
    policy = re.search(r"```hcl\n(agent .*?)```", (ROOT / "docs/boost.md").read_text(), re.DOTALL)[1]
    nomad_token = cluster.token_for("agent", policy)["SecretID"]
    product.start(NOMAD_ADDR=cluster.url, NOMAD_TOKEN=cluster.token)
    eventually(lambda: product.rows("nodes"))
    set_maximum(product, 5, 600)
    token = product.token("gate")
    agent = start_agent(product, cluster, token, nomad_token)

    tasks = task(cpu=200, Meta=asking(20, "10m")), task("plain", cpu=200), task("typo", Meta=asking("lots", "1s"))
    cluster.run(job("slow", *tasks, type="service"))
    slow = running(cluster, "slow")
    usual = weight_of(slow, "plain")
    eventually(lambda: weight_of(slow) == usual * 5)
    (row,) = eventually(lambda: product.rows("boosts", open="true"))
    assert (row["node"], row["job"], row["factor"], row["asked_factor"]) == ("client-1", "slow", 5, 20)
    assert "Not boosting task typo" in product.log.read_text()

    cluster.put(f"client/allocation/{slow['ID']}/restart", {"TaskName": "main"})
    eventually(lambda: [new for new in product.rows("boosts", open="true") if new["id"] != row["id"]])
    eventually(lambda: weight_of(slow) == usual * 5)

    cluster.run(job("quick", task(cpu=200, Meta=asking(3, "5s"))))
    quick = running(cluster, "quick")
    (row, *_) = eventually(lambda: [row for row in product.rows("boosts", job="quick") if row["ending"] == "elapsed"])
    assert (row["usual_weight"], row["raised_weight"], weight_of(quick)) == (usual, usual * 3, usual)

    product.stop(agent, kill=True)
    assert weight_of(slow) == usual * 5
    agent = start_agent(product, cluster, token, nomad_token)
    eventually(lambda: [row["ending"] for row in product.rows("boosts", job="slow")][:2] == ["", "recovered"])
    assert weight_of(slow) == usual * 5
    assert product.stop(agent) == 0
    assert weight_of(slow) == weight_of(slow, "plain") == usual
    assert product.rows("boosts", job="slow")[0]["ending"] == "agent_stopped"


@pytest.mark.one_database
@pytest.mark.slow
def test_an_exec_task_is_boosted_while_whywait_is_down(lab, product):
    require_cgroups()
    cluster = lab([with_exec("/bin/sleep")])
    cluster.require_exec()
    token = product.token("gate", source="nomad")
    set_maximum(product, 5, 600)
    product.start()
    agent = start_agent(product, cluster, token)
    product.stop()

    isolated = {"cpu": 200, "Driver": "exec", "Config": {"command": "/bin/sleep", "args": ["900"]}}
    cluster.run(job("j", task(Meta=asking(4, "10m"), **isolated), task("plain", **isolated)))
    allocation = running(cluster, "j")
    eventually(lambda: weight_of(allocation) == weight_of(allocation, "plain") * 4)
    assert product.stop(agent) == 0
    assert weight_of(allocation) == weight_of(allocation, "plain")
