"""Other people's text stays text."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import signed_in
from tests.support.hostile import SHOWN, populate
from tests.support.programs import eventually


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
