import json

import pytest
from django.db import connection
from django.test import Client
from django.test.utils import CaptureQueriesContext
from playwright.sync_api import expect

from dashboard import facts
from dashboard.ingest import ingest
from dashboard.ledger.models import Source, WorkRecord
from dashboard.retention.models import FailureRecord, RetentionRule, Tail
from tests.retention.support import ended, event, failure, tail
from tests.support.browser import signed_in
from tests.support.facts import T, key

MARKUP = "<img src=x>"


def rows(client, **query):
    return [(g.latest.allocation, g.count) for g in client.get("/failures/", query).context["groups"].rows]


def test_a_crash_loop_is_one_row_that_opens_into_its_turns(viewer, source):
    for turn in range(3):
        work = key(f"nightly/periodic-{turn}", f"#{turn}")
        cause = f"dial 10.0.0.{turn}: refused, container 4f{turn}a"
        ingest(source.pk, [facts.Work(work, T, "nightly"), failure(f"turn {turn}", turn, cause, work=work)])
    ingest(source.pk, [failure("other cause", -1, "No such image", work=work), failure("other job", -2, cause)])
    assert rows(viewer) == [("turn 2", 3), ("other cause", 1), ("other job", 1)]
    assert rows(viewer, source="ci", job="nightly", q="REFUSED") == [("turn 2", 3)]
    assert (len(rows(viewer, source="ci")), rows(viewer, source="other")) == (3, [])
    likeness = FailureRecord.objects.get(allocation="turn 0").likeness
    assert f"?like={likeness}" in viewer.get("/failures/").text
    assert rows(viewer, like=likeness) == [("turn 2", 1), ("turn 1", 1), ("turn 0", 1)]


def test_earlier_failures_are_reached_without_gaps_even_at_equal_times(viewer, source, monkeypatch):
    assert rows(viewer) == []
    monkeypatch.setattr("dashboard.retention.queries.groups.GROUPED_AT_ONCE", 60)
    ingest(source.pk, [failure(str(n), n // 50 + 0.1, work=key(str(n))) for n in range(130)])
    seen, position = [], ""
    for pages in ((1, 2), (1, 2), (1,)):
        seen += [row for page in pages for row in rows(viewer, page=page, **{"from": position})]
        position = viewer.get("/failures/", {"from": position}).context["earlier"]
    assert (seen, position) == ([(str(n), 1) for n in reversed(range(130))], "")


def test_the_list_makes_the_same_queries_however_many_failed(viewer, source):
    counts = []
    for numbers in (range(2), range(2, 200)):
        ingest(source.pk, [failure(str(n), work=key(str(n % 70))) for n in numbers])
        with CaptureQueriesContext(connection) as queries:
            viewer.get("/failures/")
        counts.append(len(queries))
    assert counts[0] == counts[1]


@pytest.mark.parametrize("name", ["like", "from", "page", "q", "source", "job", "since", "until"])
def test_nonsense_in_the_url_is_no_error(viewer, source, name):
    for value in (
        "9" * 40,
        "nan_1",
        "²",
        "%_\\",
        "http://[",
        '"',
        "9999-12-31T23:59:59.999999Z",
        "0001-01-01T00:00+01:00",
        "now-99999d",
    ):
        assert viewer.get("/failures/", {name: value}).status_code == 200


def test_a_silent_source_is_not_shown_as_free_of_failures(viewer, source):
    assert "No failure is kept" in viewer.get("/failures/").text
    Source.objects.update(stale_after=1, last_heard_at=T)
    assert "Whether anything has failed is not known" in viewer.get("/failures/").text


def test_logs_are_shown_and_searched_only_for_those_who_may_read_them(operator, viewer, source, settings):
    ingest(source.pk, [failure(), tail(text="hunter2"), tail(stream="stdout", missing="The node had collected it.")])
    url = FailureRecord.objects.get().get_absolute_url()
    assert "hunter2" in operator.get(url).text
    assert "The node had collected it." in operator.get(url).text
    assert rows(operator, q="hunter2") == [("a", 1)]
    assert Client().get(url).status_code == 302
    settings.PUBLIC = True
    for reader in (viewer, Client()):
        assert "hunter2" not in reader.get(url).text
        assert "You may not read logs" in reader.get(url).text
        assert rows(reader, q="hunter2") == []


def test_only_an_operator_pins_or_deletes_logs(operator, viewer, source):
    ingest(source.pk, [failure(), tail(text="\x1b[1mhunter2")])
    url = FailureRecord.objects.get().get_absolute_url()
    for action in ("pin/", "unpin/", "delete-logs/"):
        assert (viewer.post(url + action).status_code, operator.get(url + action).status_code) == (403, 405)
    assert "kept while pinned" in operator.post(f"{url}pin/", follow=True).text
    assert rows(viewer, pinned="true") == [("a", 1)]
    assert "expires in 13 d" in operator.post(f"{url}unpin/", follow=True).text
    operator.post(f"{url}delete-logs/")
    ingest(source.pk, [tail(text="hunter2")])
    assert Tail.objects.values_list("text", "searchable", "missing").get() == ("", None, "It was deleted by operator.")


def test_unpinning_an_expired_failure_asks_first(operator, source):
    ingest(source.pk, [failure()])
    FailureRecord.objects.update(pinned=True)
    RetentionRule.objects.create(keep_failed_for=1)
    url = FailureRecord.objects.get().get_absolute_url()
    assert "Unpin and delete?" in operator.post(f"{url}unpin/").text
    assert FailureRecord.objects.get().pinned
    operator.post(f"{url}unpin/", {"confirmed": "true"})
    assert not FailureRecord.objects.get().pinned


def test_failures_are_narrowed_by_time_and_by_exact_node(viewer, api, source):
    stated = [failure(name, at, name, node=f"runner-{n}") for name, at, n in [("a", -60, 1), ("b", 0.1234567, 10)]]
    ingest(source.pk, [*stated, failure("c", 3000, "c")])
    b = api.get("/api/v1/failures/?allocation=b").json()["results"][0]["failed_at"]
    for window, expected in [({"since": b}, "cb"), ({"until": b}, "a"), ({"since": T - 60, "until": T + 1}, "ba")]:
        assert "".join(name for name, _ in rows(viewer, **window)) == expected
        assert "".join(row["allocation"] for row in api.get("/api/v1/failures/", window).json()["results"]) == expected
    assert (rows(viewer, since="now-1h"), rows(viewer, node="runner-1")) == ([("c", 1)], [("a", 1)])
    assert viewer.get("/failures/").context["choices"].nodes == ["n1", "runner-1", "runner-10"]


@pytest.mark.parametrize(
    ("window", "message"),
    [({"since": T, "until": T - 1}, "ends before it starts"), ({"since": "friday"}, "“friday”, cannot be read")],
)
def test_a_bad_window_is_named_and_lists_nothing(viewer, api, source, window, message):
    page = viewer.get("/failures/", window).text
    assert (message in page, "No failure" in page) == (True, False)
    assert "since" in api.get("/api/v1/failures/", window).json()["problem"]


def test_text_stays_text_on_every_page(operator, source):
    work = key(MARKUP, MARKUP, MARKUP)
    for name in ("a", "b"):
        stated = failure(name, 0, MARKUP, work=work, node=MARKUP, task=MARKUP, events=(event(0, MARKUP, MARKUP),))
        ingest(source.pk, [ended(name, 0, work=work, node=MARKUP), stated, tail(name, MARKUP, MARKUP)])
    detail = FailureRecord.objects.first().get_absolute_url()
    for url in (f"/failures/?job={MARKUP}", detail, WorkRecord.objects.get().get_absolute_url()):
        page = operator.get(url).text
        assert "&lt;img src=x&gt;" in page
        assert MARKUP not in page
    assert f'href="{detail}"' in page


@pytest.mark.one_database
def test_a_failure_arrives_live_and_can_be_read_pinned_and_downloaded(product, browser):
    product.token("ingest", source="ci")
    product.start()
    page = signed_in(browser, product, "/failures/", timezone_id="Asia/Kolkata")
    expect(page.locator("#link")).to_have_text("Live")
    product.python(r"""
from dashboard.ingest import ingest
from tests.retention.support import *
ingest(1, [failure(exit_code=1), tail(text="fine\n" * 500 + "\x1b[31mboom\x1b[0m")])
""")
    page.get_by_label("From", exact=True).fill("2020-01-01T05:30")
    page.get_by_role("button", name="Show").click()
    expect(page).to_have_url(f"{product.url}/failures/?since=2020-01-01T00%3A00%3A00Z")
    expect(page.get_by_label("From", exact=True)).to_have_value("2020-01-01T05:30")
    page.get_by_role("button", name="Week").click()
    expect(page.locator("#without-since")).to_contain_text("7 d ago")
    page.get_by_role("link", name="build g").click()
    expect(page.get_by_text("boom")).to_have_css("color", "rgb(255, 138, 128)")
    page.get_by_role("button", name="Pin").click()
    expect(page.locator("#expiry")).to_contain_text("kept while pinned")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download JSON").click()
    saved = json.loads(download.value.path().read_text())
    assert (saved["pinned"], saved["logs"][0]["text"][-8:]) == (True, "boom\x1b[0m")
    assert page.errors == []
