import asyncio
import csv
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.test import AsyncRequestFactory
from django.urls import get_resolver

from api.common import viewsets
from dashboard.common.spreadsheets import download
from dashboard.ingest import ingest
from tests.security.test_routes import routes
from tests.support.facts import key, queue
from tests.support.teams import two_teams


def table(reply):
    assert reply["Content-Disposition"].startswith("attachment")
    return list(csv.DictReader(io.StringIO(b"".join(reply.streaming_content).decode(), newline="")))


def test_every_list_is_also_a_download(operator):
    two_teams()
    paths = [
        path for path, _ in routes(get_resolver().url_patterns) if path.startswith("/api/v1/") and "ID" not in path
    ]
    replies = {path: operator.get(path, {"limit": 1000}) for path in paths}
    lists = {
        path: r.json()["results"]
        for path, r in replies.items()
        if r.status_code == 200 and r.text.startswith('{"results"')
    }
    assert len(lists) > 14
    for path, results in lists.items():
        rows = table(operator.get(path, {"format": "csv"}, headers={"Accept": "text/csv"}))
        assert [list(row) for row in rows] == [list(result) for result in results], path


def test_a_download_has_every_row_and_runs_no_formula(api, source, monkeypatch):
    monkeypatch.setattr(viewsets, "ROWS_AT_ONCE", 2)
    formulas, plain = ["=1+1", "+x", "-x", "@x", "\tx", " =x"], ['a,"b"\r\nc', "x;=1", "Ü"]
    ingest(source.pk, [queue(0, work=key(name)) for name in formulas + plain] + [queue(0, reason="port")])
    rows = table(api.get("/api/v1/waits/", {"format": "csv", "limit": 1, "reason": "capacity"}))
    assert [row["job"] for row in reversed(rows)] == [f"'{name}" for name in formulas] + plain
    assert (rows[0]["count"], rows[0]["ended_at"], rows[0]["stale"]) == ("1", "", "false")
    assert api.get("/api/v1/waits/", {"format": "csv", "reason": "typo"}).status_code == 400


@pytest.mark.one_database
def test_under_asgi_a_page_is_read_only_when_it_is_sent():
    read = []

    def pages():
        for number in range(3):
            read.append(number)
            yield [[number]]

    async def sent():
        return [(chunk, len(read)) async for chunk in download(AsyncRequestFactory().get("/"), "x", ["n"], pages())]

    with ThreadPoolExecutor(1) as thread:  # A browser test may have left an event loop running on this one.
        assert thread.submit(asyncio.run, sent()).result() == [
            (b"n\r\n", 0),
            (b"0\r\n", 1),
            (b"1\r\n", 2),
            (b"2\r\n", 3),
        ]
