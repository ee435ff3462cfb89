from typing import Any

from rest_framework import pagination, serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.utils.urls import replace_query_param

LARGEST_ID = 2**63 - 1


class PageQuery(serializers.Serializer[None]):
    limit = serializers.IntegerField(min_value=1, max_value=1000, default=100)
    cursor = serializers.IntegerField(min_value=0, max_value=LARGEST_ID, default=None)


class IdCursorPagination(pagination.BasePagination):
    """Newest first. A page costs the same however far in it is, and rows that come or go shift nothing."""

    def paginate_queryset(self, queryset: Any, request: Request, view: Any = None) -> list[Any]:
        bounds = PageQuery(data=request.query_params)
        bounds.is_valid(raise_exception=True)
        limit, cursor = bounds.validated_data["limit"], bounds.validated_data["cursor"]
        rows = list((queryset if cursor is None else queryset.filter(pk__lt=cursor)).order_by("-pk")[: limit + 1])
        more = len(rows) > limit
        self.next = replace_query_param(request.build_absolute_uri(), "cursor", rows[limit - 1].pk) if more else None
        return rows[:limit]

    def get_paginated_response(self, data: Any) -> Response:
        return Response({"results": data, "next": self.next})

    def get_paginated_response_schema(self, schema: dict[str, Any]) -> dict[str, Any]:
        properties = {"results": schema, "next": {"type": "string", "format": "uri", "nullable": True}}
        return {"type": "object", "required": list(properties), "properties": properties}

    def get_schema_operation_parameters(self, view: Any) -> list[dict[str, Any]]:
        return [
            {"name": "limit", "in": "query", "schema": {"type": "integer", "minimum": 1, "maximum": 1000}},
            {"name": "cursor", "in": "query", "description": "Set by `next`.", "schema": {"type": "integer"}},
        ]
