"""Other people's text, and requests that nobody would send on purpose."""

import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.browser import signed_in
from tests.support.events import event, lines
from tests.support.programs import eventually

HOSTILE = "\"'><img id=pwn src=x onerror=alert(1)><a id=pwn href=//x>{{7*7}}</script>\x1b[2J"
SHOWN = "<img id=pwn src=x onerror=alert(1)>"


def populate(product):
    """Puts the hostile text in every field that takes a user's."""
    client = product.client(product.token("ingest", "gate", source="ci"))
    work = {"namespace": HOSTILE, "job": HOSTILE, "name": HOSTILE}
    copy = work | {"allocation": HOSTILE, "node": HOSTILE}
    events = [
        event("node.seen", 3500, node=HOSTILE, pool=HOSTILE, max_active=1),
        event("work.waiting", 3500, **work, pool=HOSTILE, detail=HOSTILE, count=3),
        event("allocation.placed", 3501, **copy),
        event("allocation.started", 3502, **copy),
        event("allocation.ended", 3503, **copy, outcome="failed", message=HOSTILE, log=f"\x1b[31m{HOSTILE}"),
        event("allocation.placed", 3504, **copy | {"allocation": f"{HOSTILE}2"}),
    ]
    client.post("events/", content=lines(*events)).raise_for_status()
    for number in range(3, 5):
        client.post("gate/acquire/?wait=0", json=copy | {"allocation": f"{HOSTILE}{number}"}).raise_for_status()
    rule = {"name": SHOWN, "kind": "wait_age", "threshold": 1, "hold_for": 0}
    product.api.post("alert-rules/", json=rule).raise_for_status()


@pytest.mark.one_database
def test_hostile_names_and_logs_stay_text_on_every_page_and_in_the_terminal(product, browser):
    product.start()
    populate(product)
    eventually(lambda: "pwn" in product.api.get("alerts/").text and product.api.get("delays/").json()["total"]["count"])
    work, node, failure = (product.rows(route)[0]["id"] for route in ("work", "nodes", "failures"))
    page = signed_in(browser, product)
    page.on("dialog", lambda dialog: page.errors.append(dialog.message))
    live = ["/", f"/work/{work}/", "/nodes/", f"/nodes/{node}/", "/limits/", "/failures/", f"/failures/{failure}/"]
    for path in [*live, "/delays/", "/alerts/", "/admin/alerts/rule/"]:
        page.goto(product.url + path)
        if not path.startswith("/admin/"):
            expect(page.locator("#link")).to_have_text("Live")
        expect(page.locator("body")).to_contain_text(SHOWN[:12])
        assert (path, page.locator("#pwn").count(), page.errors) == (path, 0, [])
    page.goto(f"{product.url}/api/docs/")
    expect(page.get_by_text("/api/v1/waits/", exact=True).first).to_be_visible()
    assert page.errors == []
    said = product.run("why", "pwn", WHYWAIT_TOKEN=product.token("read")).stdout
    assert SHOWN in said
    assert "\x1b" not in said


@pytest.mark.timeout(1200)
@pytest.mark.cpu_bound
@pytest.mark.slow
def test_schemathesis_finds_no_server_error(product, tmp_path):
    # `web` alone: with a worker, the webhooks that this invents would be looked up and called.
    product.start(role="web")
    populate(product)
    (tmp_path / "schema.yaml").write_bytes(product.api.get(f"{product.url}/api/schema/").content)
    (tmp_path / "schemathesis.toml").write_text('[parameters]\n"query.wait" = 0\n')
    command = [Path(sys.executable).with_name("schemathesis"), "run", "schema.yaml", f"--url={product.url}", "--seed=1"]
    command += ["--checks=not_a_server_error", "--phases=coverage,fuzzing", "--max-examples=10"]
    command += ["--generation-deterministic", "--suppress-health-check=all", "--request-timeout=60"]
    pushing = "^/api/v1/(events|gate|boosts)/"
    for token, paths in (
        (product.token("admin"), f"--exclude-path-regex={pushing}"),
        (product.token("admin", "ingest", source="ci"), f"--include-path-regex={pushing}"),
    ):
        arguments = [*command, paths, f"--header=Authorization: Bearer {token}"]
        done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-6000:]
    assert "Traceback" not in product.log.read_text()
