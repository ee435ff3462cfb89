import csv
import re
from html import unescape
from urllib.parse import urljoin

import pytest
from django.http import QueryDict
from django.urls import resolve
from msgspec.structs import replace

from dashboard import facts
from dashboard.common.viewer import READER
from dashboard.delays.models import DAY
from dashboard.ingest import ingest
from dashboard.ledger.models import NodeRecord, Source, WaitRecord
from dashboard.web import delays
from tests.support.delays import measured, ran
from tests.support.facts import T, allocation, key, node, queue

WINDOW = {"since": T + 600, "until": T + 1200}


def words(reply, section):
    html = re.search(rf'id="{section}".*?</section>', reply.text, re.DOTALL)[0]
    return " ".join(re.sub(r"<[^>]*>", " ", html).split())


@pytest.fixture
def incident(source):
    hog = ran("hog", 500, 500, work=key("hog"), ended=1000, outcome="succeeded")
    room, waiting = facts.Room(memory=900), queue(700, 6, pool="p", diagnosis="d")
    full = replace(waiting.waits[0].explanation, summary="Waiting for worker capacity: 900 MB each.")
    measured(
        source,
        node(pool="p", shape=facts.Shape(room=facts.Room(1000, 1000))),
        facts.Diagnosis("d", T + 700, facts.Need(pool="p", room=room), full),
        replace(hog, claim=facts.Claim(facts.Room(memory=950))),
        *(queue(100, 1), queue(160, 0)),
        replace(waiting, waits=(replace(waiting.waits[0], explanation=full),)),
        queue(1000, 0),
        *(allocation("a", 1000, wanted=700), ran("a", 1000, 1010, wanted=700)),
        facts.Failure(key(), "a", T + 1100, "Out of memory", "n1"),
    )


def test_a_window_opens_with_sentences_and_is_compared_with_the_one_before(viewer, incident):
    reply = viewer.get("/delays/", WINDOW)
    summary = words(reply, "summary")
    for part in ("In the 10 min from", "peaked at 6 copies", "30 min 10 s in all", "95% of the ready nodes"):
        assert part in summary
    assert "hog held 100% of that. The p95 of 1 start was 5 min 10 s, against 0 s in the window before." in summary
    assert summary.endswith("1 allocation failed.")
    assert reply.context["comparison"][:2] == [
        ("Most waiting at once", "6", "1"),
        ("Time lost", "30 min 10 s", "1 min"),
    ]
    assert "Out of memory" in words(reply, "failures")
    assert [ranking.title for ranking in reply.context["rankings"]] == ["reason", "namespace", "job", "pool", "node"]


def test_a_moment_shows_what_waited_and_who_held_the_room(viewer, incident):
    moment = words(viewer.get("/delays/", WINDOW | {"at": T + 800}), "moment")
    assert "6 copies waited" in moment
    assert "950 of 1,000 MB CSV Job Copies Memory CPU hog 1 950" in moment
    assert "Nothing waited" in words(viewer.get("/delays/", WINDOW | {"at": T + 1100}), "moment")


def test_an_ended_wait_keeps_its_numbers_and_holders(viewer, api, source, incident):
    ingest(source.pk, [node(at=2000, pool="moved", state=facts.GONE, shape=facts.Shape(room=facts.Room(1000, 4000)))])
    wait = WaitRecord.objects.get(diagnosis_key="d")
    card = words(viewer.get(wait.work.get_absolute_url()), "ended-wait")
    for part in ("up to 6 copies", "900 MB each", "n1 occupied", "Who held it", "hog g"):
        assert part in card
    earlier = WaitRecord.objects.get(since=T + 100)
    assert "1 min lost" in words(viewer.get(wait.work.get_absolute_url(), {"wait": earlier.pk}), "ended-wait")
    for _ in range(2):
        holders = api.get(f"/api/v1/waits/{wait.pk}/").json()["holders"]
        assert [(holder["job"], holder["memory"]) for holder in holders] == [("hog", 950)]
        WaitRecord.objects.update(diagnosis_key="")


def test_delays_takes_a_node(viewer, incident):
    assert viewer.get("/delays/?range=6h").context["rankings"][-1].rows == [("n1", "10 s", "")]
    assert viewer.get("/delays/?node=n1&range=1y").context["lost"] == "10 s"
    assert viewer.get("/delays/?node=n2&range=6h").context["started"] == 0


def test_every_chart_is_also_a_download(viewer, incident):
    def rows(address):
        return list(csv.DictReader(b"".join(viewer.get(address).streaming_content).decode().splitlines()))

    links = re.findall(r'class="csv" href="(\?[^"]*chart=([\w-]+))"', viewer.get("/delays/", WINDOW).text)
    tables = {name: rows("/delays/" + link.replace("&amp;", "&")) for link, name in links}
    assert len(tables) == 10
    assert all(tables.values())
    assert tables["lost-by-reason"][0] == {"reason": "capacity", "seconds": "1800.0"}
    assert max(float(row["peak"]) for row in tables["depth"]) == 6
    starts = rows(f"/nodes/{NodeRecord.objects.get().pk}/starts/?format=csv&since={T + 900}&until={T + 1100}")
    assert sum(int(row["began_to_run"]) for row in starts) == 1


def test_it_says_why_a_window_cannot_be_shown_in_detail(viewer, incident, monkeypatch):
    assert "ends before it starts" in viewer.get("/delays/", {"since": T + 9, "until": T}).text
    assert "cannot be read" in viewer.get("/delays/?since=friday").text
    assert "lies in the future" in viewer.get("/delays/", {"since": T + DAY}).text
    assert "daily roll-ups" in viewer.get("/delays/", {"since": 0, "until": T - 35 * DAY}).text
    assert viewer.get("/delays/?since=friday&format=csv").status_code == 400
    monkeypatch.setattr(delays, "MOST_ROWS_LIVE", 1)
    reply = viewer.get("/delays/?since=now-6h")
    assert ("too large" in reply.text, reply.context["lost"]) == (True, "31 min 10 s")
    assert 'id="summary"' in viewer.get("/delays/", reply.context["detailed"]).text


def test_only_a_window_without_an_end_is_rendered_again(incident):
    page = resolve("/delays/").func
    assert page.fragments(QueryDict("since=now-6h"), READER, {}).keys() == {"status", "live"}
    assert page.fragments(QueryDict(f"since={T}&until={T + 9}"), READER, {}).keys() == {"status"}


def test_the_sentences_name_who_held_the_room_while_work_queued(viewer, source):
    def holding(job, since, until):
        run = ran(job, since, since, work=key(job), ended=until, outcome="succeeded")
        return replace(run, claim=facts.Claim(facts.Room(memory=900)))

    room = facts.Shape(room=facts.Room(1000, 1000))
    measured(source, node(pool="p", shape=room), holding("usual", 0, 900), holding("culprit", 900, 1000))
    measured(source, queue(910, 6, pool="p"), queue(1000, 0), queue(700, 9, "quota", work=key("other")))
    summary = words(viewer.get("/delays/", WINDOW), "summary")
    assert "work in pool p had reserved 90% of the ready nodes" in summary
    assert "culprit held 100% of that" in summary


def test_a_mean_count_is_marked_in_a_window_and_in_an_overview(viewer, source):
    ingest(source.pk, [queue(0, 9), queue(100, 1), queue(200, 0)])
    addresses = "/delays/?range=6h", "/delays/?since=now-6h"
    assert not any('id="approximate"' in viewer.get(address).text for address in addresses)
    WaitRecord.objects.update(counts_json=None)
    assert all('id="approximate"' in viewer.get(address).text for address in addresses)


def test_the_lists_of_a_moment_and_of_other_pages_are_downloads(viewer, source, incident):
    def linked(address, pattern, *columns):
        link = unescape(re.search(pattern, viewer.get(address).text)[1])
        reply = viewer.get(urljoin(address, link))
        rows = csv.DictReader(b"".join(reply.streaming_content).decode().splitlines())
        return [tuple(map(row.get, columns)) for row in rows]

    moment, whole = f"/delays/?since={T}&until={T + 1200}&at={T + 700}", r'id="csv" href="([^"]*)"'
    assert linked(moment, r'href="(/api/v1/waits/[^"]*)"', "job", "reason") == [("build", "capacity")]
    assert linked(moment, r'href="([^"]*chart=held)"', "holder", "memory") == [("hog", "950.0")]
    child = key("tests/dispatch-1")
    ingest(source.pk, [facts.Work(child, T, parent="tests"), facts.Failure(child, "b", T + 9, "Exit code 2", "n1")])
    ingest(source.pk, [queue(2000, work=key("late")), queue(2000, 1, "quota", work=key("over"))])
    assert linked("/failures/?job=tests&since=now-6h", whole, "cause") == [("Exit code 2",)]
    assert linked(f"/failures/?since={T + 10}", whole, "cause") == [("Out of memory",)]
    assert linked("/?reason=capacity", whole, "job") == [("late",)]
    assert linked("/nodes/?pool=p", whole, "name") == [("n1",)]


def test_an_old_import_does_not_make_expired_details_look_complete(viewer, api, source):
    Source.objects.create(name="old", kind="nomad", frozen_at=T - 100 * DAY)
    assert "daily roll-ups" in viewer.get("/delays/?since=now-90d").text
    assert api.get("/api/v1/history/", {"since": T - 90 * DAY}).json()["approximate"]
    assert 'id="summary"' in viewer.get("/delays/?since=now-7d&source=old").text
