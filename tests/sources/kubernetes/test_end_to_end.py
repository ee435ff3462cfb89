"""`WHYWAIT_KUBECONFIG=... whywait up` beside the real scheduler, as a person and a CI job see it."""

import re

from playwright.sync_api import expect

from tests.support.browser import signed_in
from tests.support.kubernetes import SHARES_THE_LAB, deployment, job, manifest, node
from tests.support.programs import eventually

pytestmark = SHARES_THE_LAB
POOL = "example.com/pool"


def post(product, route, **body):
    reply = product.api.post(f"{route}/", json=body)
    assert reply.status_code == 201, reply.text
    return reply.json()


def test_waits_that_the_scheduler_words_alike_are_told_apart_in_the_browser(kubernetes, product, browser):
    kubernetes.create(node("small", memory="2Gi", labels={POOL: "builds"}))
    large = kubernetes.create(node("large", memory="8Gi", labels={POOL: "heavy"}, unschedulable=True))
    shop, tight = kubernetes.namespace(), kubernetes.namespace()
    quota = kubernetes.create(manifest("v1", "ResourceQuota", "few-pods", spec={"hard": {"pods": "0"}}), tight)
    eventually(lambda: kubernetes.read(quota)["status"])
    kubernetes.create(job("holder", memory="1536Mi"))
    [holder] = kubernetes.bound("holder")
    kubernetes.set_running(holder)
    kubernetes.create(job("crowded-out", memory="1Gi", nodeSelector={POOL: "builds"}), shop)
    kubernetes.create(job("giant", memory="64Gi"))
    kubernetes.create(deployment("cordoned-off", memory="4Gi"))
    kubernetes.create(job("over-quota"), tight)

    product.start(WHYWAIT_KUBECONFIG=str(kubernetes.reader_kubeconfig), WHYWAIT_KUBE_POOL_LABEL=POOL)
    page = signed_in(browser, product)
    reasons = {"capacity": "crowded-out", "too_large": "giant", "nodes_unavailable": "cordoned-off"}
    for reason, name in (reasons | {"quota": "over-quota"}).items():
        expect(page.locator(f"[data-reason={reason}]")).to_contain_text(name)
    expect(page.locator("[data-reason=capacity]")).to_contain_text("Waiting for worker capacity")
    page.get_by_role("link", name="giant").first.click()
    expect(page.locator("main")).to_contain_text("65,536 MiB")
    for path in (page.url, *(f"{product.url}/{name}/" for name in ("nodes", "capacity", "limits", "delays"))):
        assert page.goto(path).ok
        assert "MHz" not in page.locator("main").inner_text(), path

    [demand] = product.rows("demand", pool="builds")
    assert (demand["waiting"], demand["nodes_wanted"]) == (1, 1)

    post(product, "teams", name="shop", grants=[{"namespace": shop}])
    token = product.run("token", "create", "shop", "--scope=read", "--team=shop").stdout.strip()
    [own] = product.client(token).get("waits/").json()["results"]
    detail = product.client(token).get(f"waits/{own['id']}/").text
    assert own["job"] == "crowded-out"
    assert not re.search(r'"holder\b|\bholder-|giant|cordoned-off', detail)

    def wait_for(name):
        return product.run("wait", name, "--timeout=90", check=False, WHYWAIT_TOKEN=reader).returncode

    reader = product.token("read")
    assert wait_for("giant") == 3
    post(product, "limits", source="kubernetes", kind="starting", per="source", max=1, mode="watch")
    post(product, "alert-rules", name="Crowded", kind="node_starting", threshold=100, hold_for=0)
    page.goto(product.url)
    kubernetes.set_ended(holder)
    kubernetes.patch(large, spec={"unschedulable": False})
    expect(page.locator("[data-reason=starting]")).to_have_count(2)
    assert {row["name"]: row["starting"] for row in product.rows("nodes")} == {"small": 1, "large": 1}
    eventually(lambda: any("2 starting" in alert["title"] for alert in product.rows("alerts")), 90)

    kubernetes.set_running(kubernetes.bound("crowded-out")[0])
    assert wait_for("crowded-out") == 0
    eventually(lambda: product.api.get("delays/", params={"job": "crowded-out"}).json()["total"]["count"] == 1, 90)
    lost = product.api.get("history/", params={"source": "kubernetes"}).json()["lost"]["reason"]
    assert {row["name"] for row in lost} >= {*reasons, "quota"}
    assert page.errors == []
    assert "Traceback" not in product.log.read_text()
