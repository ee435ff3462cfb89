"""Parses and describes the paging of lists. The query functions fetch the pages.

DRF's `CursorPagination` cannot serve, because its cursor is opaque while this API's is documented as an integer id,
and because it needs the view to hold a queryset.
"""

from typing import Any

from rest_framework import pagination, serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.utils.urls import replace_query_param

from dashboard.common.ids import LARGEST_ID


class PageQuery(serializers.Serializer[None]):
    limit = serializers.IntegerField(min_value=1, max_value=1000, default=100)
    cursor = serializers.IntegerField(min_value=0, max_value=LARGEST_ID, default=None)


def page_response(request: Request, results: Any, next_cursor: int | None) -> Response:
    following = (
        None if next_cursor is None else replace_query_param(request.build_absolute_uri(), "cursor", next_cursor)
    )
    return Response({"results": results, "next": following})


class IdCursorPagination(pagination.BasePagination):
    """Describes `PageQuery` and `page_response` in the OpenAPI schema."""

    def get_paginated_response_schema(self, schema: dict[str, Any]) -> dict[str, Any]:
        properties = {"results": schema, "next": {"type": "string", "format": "uri", "nullable": True}}
        return {"type": "object", "required": list(properties), "properties": properties}

    def get_schema_operation_parameters(self, view: Any) -> list[dict[str, Any]]:
        return [
            {"name": "limit", "in": "query", "schema": {"type": "integer", "minimum": 1, "maximum": 1000}},
            {"name": "cursor", "in": "query", "description": "Set by `next`.", "schema": {"type": "integer"}},
        ]
