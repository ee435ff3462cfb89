"""Answers `format=csv` on the API's lists."""

from collections.abc import Iterable, Mapping
from typing import Any

from django.http import StreamingHttpResponse
from drf_spectacular.utils import OpenApiParameter
from rest_framework import negotiation, serializers
from rest_framework.request import Request

from dashboard.common.spreadsheets import download

FORMAT = OpenApiParameter("format", str, description="`csv` downloads all the rows, whatever `limit` says.")


def wants_csv(request: Request) -> bool:
    return request.query_params.get("format") == "csv"


class CsvNegotiation(negotiation.DefaultContentNegotiation):
    """Lets a download be asked for with `Accept: text/csv`. Its errors are JSON like any other."""

    def select_renderer(self, request: Request, renderers: Any, format_suffix: str | None = None) -> Any:
        if wants_csv(request):
            return renderers[0], renderers[0].media_type
        return super().select_renderer(request, renderers, format_suffix)


def csv_response(
    request: Request, serializer: serializers.BaseSerializer[Any], pages: Iterable[Iterable[Any]]
) -> StreamingHttpResponse:
    """Gives each field of the serializer a column."""
    fields: Mapping[str, Any] = getattr(serializer, "fields", {})
    names = [name for name, field in fields.items() if not field.write_only]
    rows = ([list(map(serializer.to_representation(row).get, names)) for row in page] for page in pages)
    return download(request._request, request.path.rstrip("/").rpartition("/")[2], names, rows)
