import gzip
import json
import re
import time
from datetime import datetime
from html import unescape
from urllib.parse import parse_qs, urlsplit
from zoneinfo import ZoneInfo

import pytest
from django.db import connection
from django.test import Client
from django.test.utils import CaptureQueriesContext
from django.urls import reverse
from playwright.sync_api import expect

from dashboard import facts
from dashboard.delays import rankings
from dashboard.delays.models import DAY, Ranking
from dashboard.delays.tasks import rank_jobs
from dashboard.ingest import ingest
from dashboard.ledger.models import NodeRecord, Source
from dashboard.web import plotly_script
from tests.support.browser import signed_in
from tests.support.delays import measured, ran
from tests.support.facts import T, allocation, key, node, queue
from tests.support.programs import eventually

MARKUP = '<a href="/x">b</a>&amp;%{x}'


def chart(reply, kind):
    return json.loads(unescape(re.search(f'data-chart="{kind}" data-values="(.*?)"', reply.text)[1]))


@pytest.mark.parametrize("name", ["1h", "6h", "24h", "7d", "30d", "90d", "1y", "nonsense"])
def test_every_range_shows_the_same_recent_start(viewer, source, name):
    measured(source, queue(3000, 2), queue(3010, 0), ran("a", 3010, 3012.5, wanted=3000))
    reply = viewer.get("/delays/", {"range": name, "phase": "starting"})
    assert [value for value in chart(reply, "percentiles")["p95"] if value is not None] == [2.5]
    assert chart(reply, "ranking")["seconds"] == [pytest.approx(20)]
    assert chart(reply, "crowding")["labels"] == ["1"]
    assert "12.5 s" in reply.text


@pytest.mark.parametrize(("hours_ago", "name"), [(0, "1h"), (3, "6h"), (12, "24h"), (30, "1h")])
def test_it_opens_on_the_shortest_range_that_holds_the_last_day(viewer, source, hours_ago, name):
    at = 3590 - hours_ago * 3600
    measured(source, ran("a", at, at + 1))
    assert viewer.get("/delays/").context["range"] == name


def test_it_says_what_it_cannot_show(viewer, source):
    assert "No start is recorded" in viewer.get("/delays/").text
    assert "no source named typo" in viewer.get("/delays/?source=typo").text
    assert "reach back 30 days" in viewer.get("/delays/?range=1y&job=x").text
    assert "reach back 30 days" not in viewer.get("/delays/?range=1y&pool=x").text
    ingest(source.pk, [ran("a", 0, 1)])
    assert "Measuring the latest" in viewer.get("/delays/").text


def test_open_waits_are_shown_beside_the_percentiles(viewer, source):
    measured(source, queue(0, 3, work=key("oldest")), queue(9, 4, "port", key("newer")))
    text = viewer.get("/delays/").text.partition('id="still-waiting"')[2]
    assert "7 copies" in text
    assert text.index("oldest") < text.index("newer")
    assert "4 copies" in viewer.get("/delays/?job=newer").text
    old = Source.objects.create(name="old", kind="nomad", frozen_at=T - DAY + 1)
    measured(old, *(queue(-DAY, work=key(f"brief-{n}")) for n in range(5)))
    text = viewer.get("/delays/").text.partition('id="still-waiting"')[2]
    assert text.index("newer") < text.index("brief-0")


def test_an_import_is_shown_by_its_own_clock(viewer, source):
    old = Source.objects.create(name="old", kind="nomad", frozen_at=T - 100 * DAY + 7)
    measured(old, ran("a", -100 * DAY, -100 * DAY + 7))
    assert "old ends before this range" in viewer.get("/delays/").text
    assert 7 in chart(viewer.get("/delays/?source=old"), "percentiles")["p50"]


@pytest.mark.parametrize("name", ["1h", "30d"])
def test_a_chart_reads_no_samples_and_its_queries_do_not_grow(viewer, source, name):
    def queries_after(numbers):
        measured(source, *(ran(f"a{n}", 900 - n * 5000, 905 - n * 5000) for n in numbers))
        measured(source, *(queue(-n, work=key(f"job-{n}")) for n in numbers))
        with CaptureQueriesContext(connection) as queries:
            viewer.get("/delays/", {"range": name})
        return [query["sql"] for query in queries]

    few, many = queries_after(range(2)), queries_after(range(2, 300))
    assert len(few) == len(many)
    assert not any("delays_sample" in query for query in many)


def test_a_crowded_sources_jobs_are_ranked_ahead_of_time(viewer, source, monkeypatch):
    def by_job(**filters):
        text = viewer.get("/delays/", {"range": "24h", **filters}).text.partition('id="lost-by-job"')[2]
        first = json.loads(unescape(re.search('data-values="(.*?)"', text)[1]))["labels"][0]
        return {"ranked_earlier": "as of" in text, "first": first}

    measured(source, *(queue(n, work=key(f"job-{n}"), pool=f"p{n % 2}") for n in range(20)))
    rank_jobs()
    assert by_job() == {"ranked_earlier": False, "first": "job-0"}
    monkeypatch.setattr(rankings, "MOST_ROWS_ON_DEMAND", 10)
    rank_jobs()
    measured(source, queue(0, 50, work=key("flood")))
    rank_jobs()
    assert by_job() == {"ranked_earlier": True, "first": "job-0"}
    assert by_job(pool="p1") == {"ranked_earlier": False, "first": "job-1"}
    assert by_job(job="job-7") == {"ranked_earlier": False, "first": "job-7"}
    Ranking.objects.update(made_at=T)
    rank_jobs()
    assert by_job() == {"ranked_earlier": True, "first": "flood"}
    monkeypatch.setattr(rankings, "MOST_ROWS_ON_DEMAND", 1000)
    Ranking.objects.update(made_at=T)
    rank_jobs()
    assert by_job() == {"ranked_earlier": False, "first": "flood"}


def test_the_node_chart_counts_all_that_were_starting_and_marks_changes(viewer, source):
    end = 3600 - T % 3600 + 3000
    Source.objects.update(frozen_at=T + end)
    measured(
        source,
        node(at=0, booted_at=T - 10),
        *(facts.Hold(key(), "gated", T + end + at, holding) for at, holding in ((-120, True), (-60, False))),
        ran("a", end - 120, end - 90),
        ran("gated", end - 120, end - 50),
        allocation("failed", end - 100, None, placed=end - 120, ended=end - 110, outcome="failed"),
        allocation("now", end - 10),
        node(at=end - 40, state="draining", booted_at=T + end - 45),
    )
    address = f"/nodes/{NodeRecord.objects.get().pk}/starts/"
    data = viewer.get(address).json()
    most_starting_in_each_step = data["peaks"][-10:-1]
    assert most_starting_in_each_step == [0, 2, 1, 0, 0, 1, 0, 0, 1]
    assert sum(data["started"]) == 2
    assert [mark["state"] for mark in data["marks"]] == ["draining", "restarted"]
    assert max(viewer.get(f"{address}?range=30d").json()["peaks"]) == 2
    assert Client().get(address).status_code == 403
    assert viewer.get("/nodes/999999/starts/").status_code == 404


def test_plotly_is_compressed_cached_and_only_on_pages_with_a_chart(viewer):
    packed = viewer.get(reverse("plotly"), headers={"Accept-Encoding": "gzip, br"})
    assert gzip.decompress(packed.content) == viewer.get(reverse("plotly")).content == plotly_script.FILE.read_bytes()
    assert "immutable" in packed["Cache-Control"]
    assert [page for page in ("/delays/", "/", "/nodes/") if "plotly" in viewer.get(page).text] == ["/delays/"]


@pytest.mark.one_database
def test_pushed_events_reach_the_charts_of_an_open_page(product, browser):
    pusher = product.client(product.token("ingest", source="ci"))
    product.start()
    page = signed_in(browser, product, "/delays/?range=1h", timezone_id="Asia/Kathmandu")
    expect(page.locator("#no-starts")).to_be_visible()

    def push(kind, ago, **more):
        event = {"type": kind, "time": now - ago, "job": MARKUP, "name": "1", **more}
        pusher.post("events/", json=[event]).raise_for_status()

    now, where = int(time.time()), {"allocation": "a", "node": "n1"}
    push("allocation.started", 100, **where)
    push("allocation.placed", 104, **where)
    expect(page.locator("#phase-total")).to_contain_text("4 s")
    push("work.waiting", 130)
    expect(page.locator("#phase-total")).to_contain_text("30 s")
    assert product.api.get("delays/").json()["queued"] == {"count": 1, "p50": 26, "p95": 26, "p99": 26, "max": 26}

    expect(page.locator("#lost-by-job .annotation-text").first).to_have_text(MARKUP)
    expect(page.locator("#lost-by-job svg a")).to_have_count(0)
    plot = page.locator("#percentiles .js-plotly-plot")
    eventually(lambda: 30 in plot.evaluate("plot => plot.data[0].y"))
    shown = plot.evaluate("plot => plot.data[0].x[plot.data[0].y.indexOf(30)]")
    assert abs(datetime.fromisoformat(shown).replace(tzinfo=ZoneInfo("Asia/Kathmandu")).timestamp() - now + 100) <= 60
    light = plot.evaluate("plot => plot.layout.paper_bgcolor")
    page.emulate_media(color_scheme="dark")
    eventually(lambda: plot.evaluate("plot => plot.layout.paper_bgcolor") != light)

    page.get_by_placeholder("Job").fill("another")
    expect(page.locator("#no-starts")).to_be_visible()
    page.goto(f"{product.url}/delays/?since={now - 200}&until={now}")
    area = page.locator("#depth .nsewdrag")
    area.scroll_into_view_if_needed()
    box = area.bounding_box()
    page.mouse.move(box["x"] + box["width"] * 0.3, box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.55, box["y"] + 100, steps=4)
    page.mouse.up()
    expect(page.locator("#summary")).to_contain_text(
        re.compile(r"In the 5\d s from .*5:45, the queue peaked at 1 copy")
    )
    since = datetime.fromisoformat(parse_qs(urlsplit(page.url).query)["since"][0]).timestamp()
    assert abs(since - (now - 140)) <= 2
    box = area.bounding_box()
    page.mouse.move(box["x"] + box["width"] * 0.4, box["y"] + 100)
    expect(page.locator("#depth .hoverlayer > *").first).to_be_attached()
    page.mouse.click(box["x"] + box["width"] * 0.4, box["y"] + 100)
    expect(page.locator("#moment")).to_contain_text("1 copy waited")
    page.goto(f"{product.url}/delays/?job=another")
    expect(page.locator("#no-starts")).to_be_visible()
    page.goto(f"{product.url}/nodes/")
    page.get_by_role("link", name="n1").click()
    expect(page.locator("#starts")).to_contain_text("Most starting at once")
    page.get_by_role("button", name="Week").click()
    expect(page).to_have_url(re.compile("since=now-7d"))
    eventually(lambda: len(page.locator("#starts .js-plotly-plot").evaluate("plot => plot.data[0].x")) == 169)
    assert page.errors == []
    assert "Traceback" not in product.log.read_text()
