import re

import click
import httpx
import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from dashboard import facts
from dashboard.client import why
from dashboard.common.viewer import READER, NamespaceGrant, Viewer
from dashboard.ingest import ingest
from dashboard.ledger import search
from dashboard.waits import waiting_list
from tests.support.facts import T, allocation, key, node, queue


def dispatches(count, parent="reindex", at=0, namespace="default", **more):
    works = [key(f"{parent}/dispatch-{at + n}", namespace=namespace) for n in range(count)]
    return [fact for n, w in enumerate(works) for fact in (facts.Work(w, T, parent), queue(at + n, work=w, **more))]


def shown(client, **query):
    """Returns the rows' titles, and the tiles' copies that need a person and that clear."""
    page = client.get("/", query).text
    rows = page.partition('<ol class="card waits">')[2].partition("</ol>")[0]
    tiles = re.findall(r"<strong>([\d,+]+) <small>cop", page)
    return re.findall(r'class="work"[^>]*>(.*?) <span>', rows), tiles[0], tiles[2]


def link(page, marker):
    return re.search(rf'{marker}[^>]*href="([^"]*)"', page)[1].replace("&amp;", "&")


@pytest.fixture
def mixed(source):
    giant = queue(30, 2, "too_large", key("giant-job", namespace="data"))
    ingest(source.pk, [*dispatches(20, at=1), giant, queue(0, 3, work=key("web")), queue(50, work=key("late"))])


def test_dispatches_share_a_row_that_opens_into_them_and_the_api_keeps_its_rows(viewer, api, mixed):
    assert shown(viewer) == (["giant-job", "web", "reindex x20", "late"], "2", "24")
    page = viewer.get("/?q=reindex").text
    opened = viewer.get("/" + link(page, 'class="work"'))
    assert [row.wait.work.job for row in opened.context["waits"].rows] == [
        f"reindex/dispatch-{n + 1}" for n in range(20)
    ]
    assert opened.context["verdicts"]["clears"] == 20
    assert len(api.get("/api/v1/waits/?q=reindex").json()["results"]) == 20


def test_a_group_has_one_reason_and_counts_a_dispatch_on_two_nodes_once(viewer, source):
    placed = key("reindex/dispatch-9")
    on_nodes = [allocation(name, 9, node=name, work=placed) for name in ("n1", "n2")]
    ingest(source.pk, [*dispatches(2), *dispatches(3, at=2, reason="quota"), *on_nodes])
    ingest(source.pk, [facts.Work(placed, T, "reindex")])
    for query in ({}, {"q": "dispatch"}):
        assert shown(viewer, **query) == (["reindex x2", "reindex x3", "reindex/dispatch-9"], "0", "7")


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ({"q": "giant"}, (["giant-job"], "2", "0")),
        ({"q": "REINDEX"}, (["reindex x20"], "0", "20")),
        ({"q": "reindex@default"}, (["reindex x20"], "0", "20")),
        ({"q": "dispatch-2"}, (["reindex x2"], "0", "2")),
        ({"q": "nothing"}, ([], "0", "0")),
        ({"namespace": "data"}, (["giant-job"], "2", "0")),
        ({"job": "web"}, (["web"], "0", "3")),
        ({"q": "a", "verdict": "needs_action"}, (["giant-job"], "2", "24")),
        ({"verdict": "nonsense"}, ([], "2", "24")),
    ],
)
def test_the_tiles_follow_the_search(viewer, mixed, query, expected):
    assert shown(viewer, **query) == expected


def test_a_search_that_matches_more_than_is_counted_says_so_and_still_lists_all(viewer, source, monkeypatch):
    monkeypatch.setattr(waiting_list, "MOST_COUNTED", 2)
    ingest(source.pk, [queue(n, work=key(f"job-{n}")) for n in range(4)])
    assert shown(viewer, q="job") == ([f"job-{n}" for n in range(4)], "0+", "2+")


def test_pages_with_groups_follow_on_without_gap_or_repeat(viewer, source, monkeypatch):
    monkeypatch.setattr(waiting_list, "ROWS", 3)
    stated, expected = [], []
    for n in range(14):
        grouped = n in (0, 7, 8, 13)
        stated += dispatches(2, f"j{n}", at=10 * n) if grouped else [queue(10 * n, work=key(f"j{n}"))]
        expected.append(f"j{n} x2" if grouped else f"j{n}")
    ingest(source.pk, stated)
    assert [title for page in range(1, 6) for title in shown(viewer, page=page)[0]] == expected


def test_the_page_makes_the_same_queries_however_many_wait(viewer, source):
    counts = []
    for at, size in ((0, 2), (2, 60)):
        ingest(source.pk, [fact for n in range(at, size) for fact in dispatches(2, f"p{n}", namespace=f"n{n}")])
        with CaptureQueriesContext(connection) as queries:
            viewer.get("/")
        counts.append(len(queries))
    assert counts[0] == counts[1]


@pytest.mark.skipif(connection.vendor != "sqlite", reason="Only SQLite counts the steps of its queries.")
def test_the_database_does_no_more_for_a_longer_queue(source, monkeypatch):
    def steps(sources, filters):
        counted = []
        connection.connection.set_progress_handler(lambda: counted.append(1), 100)
        waiting_list.waiting_list(READER, sources, filters, 1)
        connection.connection.set_progress_handler(None, 0)
        return len(counted)

    monkeypatch.setattr(waiting_list, "MOST_COUNTED", 60)
    monkeypatch.setattr(waiting_list, "WORKS_CHECKED", 60)
    monkeypatch.setattr(search, "COMMON", 60)
    rare = key("needle", namespace="rare")
    ingest(source.pk, [queue(9999, reason="quota", work=rare), allocation("3f9c2b1a-0000", 0, None, work=rare)])
    texts = ("needle", "absent", "dispatch-0", "3f9c2b1a", "needle@rare", "needle.g[0]")
    asked = [{}, {"namespace": "rare"}, {"reason": "quota"}, {"verdict": "unknown"}, {"job": "needle"}]
    asked += [{"parent": "reindex", "reason": "capacity", "verdict": "clears", "namespace": "default"}]
    asked += [{"q": text} | more for text in texts for more in ({}, {"namespace": "default"})]
    costs = []
    for start, end in ((0, 100), (100, 1000)):
        ingest(source.pk, dispatches(end - start, at=start))
        ingest(source.pk, [queue(n + 1000, work=key(f"build-{n}")) for n in range(start, end)])
        # Each batch adds a segment to the trigram index, and SQLite merges those only now and then.
        connection.cursor().execute("INSERT INTO ledger_work_trigrams (ledger_work_trigrams) VALUES ('optimize')")
        costs.append({f"{among} {f}": steps(among, f) for f in asked for among in (None, [source])})
    grown = [f"{name}: {few}, {costs[1][name]}" for name, few in costs[0].items() if costs[1][name] > 1.5 * few + 15]
    assert not grown, "\n".join(grown)


def test_whywait_why_groups_dispatches_and_its_json_keeps_their_rows(api, mixed):
    def forward(request):
        return httpx.Response(200, content=api.get(request.url.raw_path.decode()).content)

    client = httpx.Client(transport=httpx.MockTransport(forward), base_url="http://testserver/api/v1/")
    said = [click.unstyle(line) for line in why.lines(why.ask(client, "reindex", grouped=True))]
    assert said[0].startswith("reindex x20 g (ci, default): 20 copies")
    assert (len(said) < 12, "  The rest is about the oldest of them, reindex/dispatch-1." in said) == (True, True)
    assert len(why.ask(client, "reindex")["waits"]) == 20
    assert "does not understand this URL" in "".join(why.lines(why.ask(client, "https://example.com/x")))


def test_a_team_gets_only_its_own_rows_totals_and_namespaces(mixed):
    team = Viewer(frozenset({"read"}), grants=frozenset({NamespaceGrant("data")}))
    for filters in ({}, {"q": "a"}):
        listed = waiting_list.waiting_list(team, None, filters, 1)
        assert [row.wait.work.job for row in listed.waits.rows] == ["giant-job"]
        assert (listed.reasons, listed.namespaces, list(listed.others)) == ([("too_large", 2)], ["data"], [])


@pytest.mark.parametrize("text", ["giant", "GIANT", "gian"])
def test_waiting_work_does_not_hide_a_job_with_a_shorter_name(viewer, source, mixed, text):
    ingest(source.pk, [allocation("a", 0, None, work=key("giant"), started=0)])
    assert ">giant <span>" in viewer.get("/", {"q": text}).text


def test_an_exact_name_is_offered_ahead_of_a_long_queue(viewer, source):
    ingest(source.pk, [*(queue(n, work=key(f"giant-{n}")) for n in range(60)), queue(99, work=key("giant"))])
    assert [work.job for work in viewer.get("/?q=giant").context["named"]] == ["giant"]


@pytest.mark.parametrize("text", ["https://nomad.example.com/ui/topology", "nomad.example.com:4646/ui/clients"])
def test_a_url_that_is_not_understood_is_said_to_be(viewer, api, mixed, text):
    assert "This URL is not understood" in viewer.get("/", {"q": text}).text
    assert "does not understand" in api.get("/api/v1/work/", {"q": text}).json()["problem"]
    assert "not understood" not in viewer.get("/", {"q": "https://nomad.example.com/ui/jobs/absent"}).text


PAGES = {
    "/": ["q", "verdict", "reason", "pool", "namespace", "job", "parent"],
    "/nodes/": ["q", "pool"],
    "/limits/": ["q"],
    "/failures/": ["q", "job", "namespace", "name", "node", "pool", "like", "pinned", "from"],
    "/delays/": ["job", "namespace", "pool"],
    "/alerts/": [],
}


@pytest.mark.parametrize("path", PAGES)
def test_every_filter_is_a_chip_that_removes_only_itself(viewer, source, path):
    query = dict.fromkeys(PAGES[path], "x") | {"source": "ci"}
    page = viewer.get(path, query).text
    for name in query:
        rest = "&".join(f"{other}={value}" for other, value in query.items() if other != name)
        assert link(page, f'id="without-{name}"') == f"?{rest}"
    assert 'id="in-force"' not in viewer.get(path).text


@pytest.mark.parametrize("path", PAGES)
def test_an_unknown_source_is_named_rather_than_shown_as_empty(viewer, source, path):
    page = viewer.get(path, {"source": "nope"}).text
    assert "There is no source named nope." in page
    assert page.count('class="empty"') == 1


@pytest.mark.parametrize(
    "path", ["/", "/nodes/", "/nodes/{node}/", "/work/{work}/", "/limits/", "/failures/", "/alerts/"]
)
def test_a_page_past_the_end_shows_the_first_and_says_so(viewer, api, source, path):
    ingest(source.pk, [node(), allocation("a", 0), facts.Failure(key(), "b", T, "It broke.")])
    path = path.format(
        **{name.rstrip("s"): api.get(f"/api/v1/{name}/").json()["results"][0]["id"] for name in ("nodes", "work")}
    )
    first, past = viewer.get(path).text, viewer.get(path, {"page": 2}).text
    assert ("The list ends before page 2" in past, "The list ends" in first) == (True, False)
    assert re.findall(r'<(?:li|tr) id="[^"]*"|class="empty"', past) == re.findall(
        r'<(?:li|tr) id="[^"]*"|class="empty"', first
    )
