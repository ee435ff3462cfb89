import pytest
from playwright.sync_api import expect

from tests.support.browser import signed_in

INGEST = """
from dashboard.ingest import ingest
from dashboard.ledger.models import Source
from tests.support.facts import *
ingest(Source.objects.get(name="ci").pk, [{}])
"""


def test_a_page_follows_changes_says_when_it_cannot_and_catches_up(product, browser):
    product.token("ingest", source="ci")
    product.start()
    page = signed_in(browser, product)
    expect(page.locator("#link")).to_have_text("Live")
    expect(page.get_by_text("Nothing is waiting")).to_be_visible()
    product.python(INGEST.format("queue(0)"))
    expect(page.locator("[data-reason=capacity]")).to_contain_text("Waiting for worker capacity")

    assert product.stop() == 0
    expect(page.locator("#offline")).to_contain_text("may be out of date")
    product.python(INGEST.format("queue(5, reason='port')"))
    product.start()
    expect(page.locator("[data-reason=port]")).to_be_visible()
    expect(page.locator("#offline")).to_be_hidden()
    assert page.errors == []
    assert "Traceback" not in product.log.read_text()


@pytest.mark.one_database
def test_an_update_keeps_focus_selection_and_open_rows(product, browser):
    product.token("ingest", source="ci")
    product.python(INGEST.format("node(shape=facts.Shape(attributes={'meta.rack': 'r7'}))"))
    product.start()
    page = signed_in(browser, product, "/nodes/")
    page.get_by_role("link", name="n1").click()
    page.get_by_text("Attributes").click()
    page.get_by_text("meta.rack").select_text()
    page.get_by_text("Attributes").focus()
    product.python(INGEST.format("allocation('a', 0)"))
    expect(page.locator("#allocations")).to_contain_text("starting")
    expect(page.get_by_text("r7")).to_be_visible()
    expect(page.get_by_text("Attributes")).to_be_focused()
    assert page.evaluate("getSelection().toString()") == "meta.rack"


@pytest.mark.one_database
def test_typing_filters_the_list_and_the_url(product, browser):
    product.token("ingest", source="ci")
    product.python(INGEST.format("queue(0, work=key('apples', namespace='fruit')), queue(0, work=key('pears'))"))
    product.start()
    page = signed_in(browser, product)
    page.get_by_role("searchbox").fill("PEAR")
    expect(page.locator(".waits .work")).to_have_text(["pears g"])
    assert page.url.endswith("/?q=PEAR")

    # Each key is typed after the pause at which the page acts on the box.
    page.get_by_role("searchbox").fill("http:/")
    page.get_by_role("searchbox").press_sequentially("/ab", delay=300)
    expect(page.locator("#unknown-url")).to_be_visible()
    expect(page.get_by_role("searchbox")).to_have_value("http://ab")
    page.locator("#without-q").click()
    page.get_by_label("Namespace").select_option("fruit")
    expect(page.locator(".waits .work")).to_have_text(["apples g"])
    expect(page.locator("#without-namespace")).to_contain_text("fruit")
    assert page.errors == []
