import asyncio
import re
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from dashboard.ingest import ingest
from dashboard.ledger.models import WaitRecord
from dashboard.sources.base import Settings, Unreachable


def test_the_connector_in_the_manual_opens_and_ends_waits(source, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/code.md").read_text()
    example = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], example)
    replies = [
        httpx.Response(200, json=[{"job": "build", "copies": 2}]),
        httpx.Response(200, json=[]),
        httpx.Response(503),
    ]
    transport = httpx.MockTransport(lambda request: replies.pop(0))
    monkeypatch.setattr(httpx, "AsyncClient", partial(httpx.AsyncClient, transport=transport))
    sent = []

    async def send(facts):
        sent.append(facts)

    async def do_nothing(*args):
        pass

    example["asyncio"] = SimpleNamespace(sleep=do_nothing)
    with pytest.raises(Unreachable):
        asyncio.run(example["ACME"].follow(Settings("http://127.0.0.1"), SimpleNamespace(send=send, heard=do_nothing)))

    while_queued, once_empty = sent
    open_waits = WaitRecord.objects.filter(ended_at=None).values_list("work__job", "count")
    ingest(source.pk, while_queued)
    assert list(open_waits.all()) == [("build", 2)]
    ingest(source.pk, once_empty)
    assert not open_waits.exists()
