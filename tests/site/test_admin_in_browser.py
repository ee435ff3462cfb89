"""The admin in Chromium: double clicks, reloads, the Back button, two tabs and the "+" windows."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import signed_in

pytestmark = [pytest.mark.slow, pytest.mark.one_database]


def test_clicking_around_does_each_thing_once_and_loses_nothing(product, browser):
    product.start(role="web")
    page = signed_in(browser, product, "/admin/alerts/webhook/add/", permissions=["clipboard-read", "clipboard-write"])
    page.set_viewport_size({"width": 360, "height": 800})

    def fill_webhook(window, name):
        window.fill("#id_name", name)
        window.fill("#id_url", "https://hooks.example/")
        window.uncheck("#id_enabled")

    fill_webhook(page, "pager")
    page.dblclick("[name=_save]")
    page.click("#copy-secret")
    expect(page.locator("#copy-secret")).to_have_text("Copied")
    secret = page.input_value("#secret")
    assert page.evaluate("navigator.clipboard.readText()") == secret
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert page.locator("#secret").evaluate("e => e.scrollWidth <= e.clientWidth && e.scrollHeight <= e.clientHeight")
    page.reload()
    assert secret not in page.content()
    page.go_back()
    fill_webhook(page, "pager")
    page.click("[name=_save]")
    expect(page.locator(".messagelist")).to_contain_text("carried out once")
    [pager] = product.rows("webhooks")

    # Back refills a form with what was typed, though another tab has changed the setting since.
    page.goto(change := f"{product.url}/admin/alerts/webhook/{pager['id']}/change/")
    page.fill("#id_name", "mine")
    page.click(".breadcrumbs a >> nth=0")
    other = page.context.new_page()
    other.goto(change)
    other.fill("#id_name", "theirs")
    other.click("[name=_save]")
    expect(other.locator(".messagelist")).to_contain_text("changed successfully")
    page.go_back()
    page.click("[name=_save]")
    expect(page.locator(".errorlist")).to_contain_text("changed after you opened")
    assert product.rows("webhooks")[0]["name"] == "theirs"

    page.goto(f"{product.url}/admin/alerts/rule/add/")
    with page.expect_popup() as opened:
        page.click("#add_id_webhooks")
    fill_webhook(opened.value, "chat")
    opened.value.click("[name=_save]")
    expect(opened.value.locator("#secret")).to_contain_text("whsec_")
    expect(page.get_by_label("chat")).to_be_checked()
    with page.expect_popup() as opened:
        page.click("#add_id_source")
    opened.value.click("text=Pushed events")
    opened.value.fill("#id_name", "ci")
    opened.value.click("[name=_save]", no_wait_after=True)
    expect(page.locator("#id_source option:checked")).to_have_text("ci")
    page.fill("#id_name", "Failures")
    page.select_option("#id_kind", "failures")
    page.fill("#id_threshold", "1")
    page.click("[name=_save]")
    expect(page.locator("tr", has_text="source ci")).to_contain_text("chat")
    assert page.errors == []
