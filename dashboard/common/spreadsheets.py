"""Streams rows as a CSV download."""

import csv
import io
import json
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from typing import Any

from asgiref.sync import sync_to_async
from django.db import connections
from django.http import HttpRequest, StreamingHttpResponse

from dashboard.common.threads import DatabaseThreads

FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")
Rows = Iterable[Sequence[Any]]
# The cap on concurrent reads does not cover a download that has begun, so all downloads take turns on one thread.
DOWNLOADS = DatabaseThreads("csv", 1)


def cell(value: Any) -> Any:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(value, bool | list | tuple | dict):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, str) and (value.lstrip().startswith(FORMULA_STARTS) or value.startswith(("\t", "\r"))):
        return f"'{value}"
    return value


def as_csv(rows: Rows) -> bytes:
    text = io.StringIO()
    # Text is always quoted, or a spreadsheet that splits at semicolons could find a formula in the middle of it.
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(cell, row) for row in rows)
    return text.getvalue().encode(errors="replace")


def download(request: HttpRequest, name: str, header: Sequence[str], pages: Iterable[Rows]) -> StreamingHttpResponse:
    """Sends one page of rows at a time. `pages` may query the database for each."""

    def chunks() -> Iterator[bytes]:
        yield ",".join(header).encode() + b"\r\n"
        yield from map(as_csv, pages)

    # Under ASGI, Django reads a synchronous iterator to its end before it sends anything.
    content = off_the_loop(chunks()) if hasattr(request, "scope") else chunks()
    headers = {"Content-Disposition": f'attachment; filename="{name}.csv"'}
    return StreamingHttpResponse(content, content_type="text/csv; charset=utf-8", headers=headers)


async def off_the_loop(chunks: Iterator[bytes]) -> AsyncIterator[bytes]:
    await sync_to_async(connections.close_all)()  # A slow reader would otherwise keep the request's connection.
    while (chunk := await DOWNLOADS.run(lambda: next(chunks, None))) is not None:
        yield chunk
