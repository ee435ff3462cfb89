"""Reading Nomad's lists: long ones, broken ones, and ones that never end."""

import asyncio
import json
import tracemalloc
from itertools import count

import httpx
import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dashboard.sources.base import Settings, Unreachable
from dashboard.sources.nomad import api, arrays, wire

TEXT = st.text('\\"{}[],:é ')
VALUES = st.recursive(TEXT | st.integers() | st.none(), lambda v: st.lists(v) | st.dictionaries(TEXT, v), max_leaves=8)


async def arriving(chunks):
    for chunk in chunks:
        yield chunk


def run(coroutine):
    loop = asyncio.new_event_loop()
    try:
        return loop.run_until_complete(coroutine)
    finally:
        loop.run_until_complete(loop.shutdown_asyncgens())
        loop.close()


def split(body, size):
    async def read():
        chunks = arriving(body[start : start + size] for start in range(0, len(body), size))
        return [json.loads(bytes(row)) async for batch in arrays.batches(chunks) for row in batch]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrays, "BATCH", size)
        return run(read())


def every_job(answer):
    client = httpx.AsyncClient(base_url="http://127.0.0.1", transport=httpx.MockTransport(answer))
    return run(api.NomadApi(client, Settings("http://127.0.0.1")).list_all("jobs", wire.Job))[0]


def streaming(chunks):
    return lambda request: httpx.Response(200, content=arriving(chunks))


def page(names, token=""):
    return httpx.Response(200, json=[{"ID": name} for name in names], headers={"X-Nomad-NextToken": token})


@given(st.lists(st.dictionaries(TEXT, VALUES, max_size=3) | VALUES), st.integers(1, 60), st.sampled_from([None, 1]))
def test_an_array_gives_the_same_rows_wherever_it_is_cut(rows, size, indent):
    assert split(json.dumps(rows, indent=indent, ensure_ascii=False).encode(), size) == rows


@pytest.mark.parametrize("size", [1, 5, 100])
@pytest.mark.parametrize(
    "body", [b"", b"[{},{}", b"[{},{},", b"[{},{},]", b"[{}{}]", b"[{}.5]", b"[{}][{}]", b'{"a":{},"b":{}}', b"<html>"]
)
def test_a_list_that_is_cut_short_or_broken_is_never_taken_for_a_whole_one(body, size):
    with pytest.raises(msgspec.DecodeError):
        split(body, size)


def test_a_long_list_is_not_held_in_memory_and_other_tasks_run_meanwhile():
    turns = []

    def chunks():
        for number in range(400):
            asyncio.get_running_loop().call_soon(turns.append, number)
            yield (b"," if number else b"[") + json.dumps({"ID": str(number), "Unread": "x" * 100_000}).encode()
            assert number - len(turns) < 10
        yield b"]"

    tracemalloc.start()
    rows = every_job(streaming(chunks()))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [row.ID for row in rows] == [str(number) for number in range(400)]
    assert peak < 8 * 2**20


@pytest.mark.parametrize(
    ("module", "limit", "value", "chunk", "complaint"),
    [
        (api, "MAX_ROWS", 1000, b'{"ID":"a"},', "more than 1,000 rows"),
        (api, "MAX_ROWS", 1000, b"{},", "more than 1,000 rows"),
        (api, "MAX_LIST_SECONDS", 0, b"{},", "did not end within"),
        (arrays, "MAX_ROW_BYTES", 2**20, b"[", "a row is larger than 1 MB"),
        (arrays, "MAX_ARRAY_BYTES", 2**20, b'{"ID":"a"},', "it is larger than"),
    ],
)
def test_an_endless_list_ends_in_a_clear_error(monkeypatch, module, limit, value, chunk, complaint):
    monkeypatch.setattr(module, limit, value)
    with pytest.raises(Unreachable, match=f"/v1/jobs cannot be read: .*{complaint}"):
        every_job(streaming(chunk * 10_000 if number else b"[" for number in count()))


def test_pages_that_a_proxy_imposes_are_followed_and_no_row_is_repeated():
    pages = {None: page("ab", "c"), "c": page("bcd", "e"), "e": page("e")}
    assert [row.ID for row in every_job(lambda request: pages[request.url.params.get("next_token")])] == list("abcde")


@pytest.mark.parametrize(("period", "requests"), [(1, 2), (3, 4), (10**9, 21)])
def test_pages_that_never_end_end_in_a_clear_error(monkeypatch, period, requests):
    monkeypatch.setattr(api, "MAX_PAGES", 20)
    numbers = count()
    with pytest.raises(Unreachable, match="its pages never end"):
        every_job(lambda request: page("a", str(next(numbers) % period)))
    assert next(numbers) == requests
