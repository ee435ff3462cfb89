"""Serves the script that the plotly package carries, without importing that package."""

import gzip
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from django.http import HttpRequest, HttpResponse
from django.middleware.gzip import re_accepts_gzip
from django.views.decorators.http import require_safe

PACKAGE = distribution("plotly")
ROUTE = f"delays/plotly-{PACKAGE.version}.min.js"  # A new version has a new address, so it may be cached for ever.
FILE = Path(str(PACKAGE.locate_file("plotly/package_data/plotly.min.js")))


@cache
def compressed() -> bytes:
    return gzip.compress(FILE.read_bytes(), 6)


@require_safe
def script(request: HttpRequest) -> HttpResponse:
    headers = {"Cache-Control": "public, max-age=31536000, immutable", "Vary": "Accept-Encoding"}
    headers["Content-Type"] = "text/javascript; charset=utf-8"
    if re_accepts_gzip.search(request.headers.get("Accept-Encoding", "")):
        return HttpResponse(compressed(), headers=headers | {"Content-Encoding": "gzip"})
    return HttpResponse(FILE.read_bytes(), headers=headers)
