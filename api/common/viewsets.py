"""Holds the base classes of the API's resources, which read through query functions rather than querysets."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from django.http import HttpResponseBase
from drf_spectacular.openapi import AutoSchema
from drf_spectacular.utils import OpenApiParameter
from rest_framework import exceptions, serializers, status, viewsets
from rest_framework.request import Request
from rest_framework.response import Response

from api.common.authentication import viewer_of
from api.common.base import validated
from api.common.downloads import FORMAT, csv_response, wants_csv
from api.common.filters import NoFilters, WindowFilters, window_problem
from api.common.pagination import PageQuery, page_response
from dashboard.common.ids import ID_PATTERN
from dashboard.common.paging import Cursor, CursorPage
from dashboard.common.viewer import Viewer
from dashboard.ledger.editing import editing

ROWS_AT_ONCE = 500  # A download reads this many rows at a time.


class ResourceSchema(AutoSchema):
    """Describes the parameters that drf-spectacular would otherwise look up in a view's queryset."""

    def get_override_parameters(self) -> list[Any]:
        view: Any = self.view
        if view.action == "list":
            return [FORMAT] if view.filters is NoFilters else [view.filters, FORMAT]
        return [OpenApiParameter("id", int, OpenApiParameter.PATH)] if "{id}" in self.path else []


class ListResource(viewsets.GenericViewSet[Any]):
    """Lists what `list_query` returns for the viewer, the filters that are set and a cursor."""

    schema = ResourceSchema()
    per_source = True
    lookup_value_regex = ID_PATTERN
    filters: type[serializers.Serializer[None]] = NoFilters
    list_query: Callable[..., CursorPage[Any]]

    @property
    def viewer(self) -> Viewer:
        return viewer_of(self.request)

    def given_filters(self) -> dict[str, Any]:
        given = validated(self.filters, self.request.query_params)
        return {name: value for name, value in given.items() if value != ""}

    def every_page(self, viewer: Viewer, filters: dict[str, Any], page: CursorPage[Any]) -> Iterator[Any]:
        yield page.rows
        while page.next_cursor is not None:
            page = self.list_query(viewer, filters, Cursor(ROWS_AT_ONCE, page.next_cursor))
            yield page.rows

    def list(self, request: Request) -> HttpResponseBase:
        return self.reply_from(self.list_query(self.viewer, self.given_filters(), self.first_cursor()))

    def first_cursor(self) -> Cursor:
        bounds = validated(PageQuery, self.request.query_params)
        return Cursor(ROWS_AT_ONCE) if wants_csv(self.request) else Cursor(bounds["limit"], bounds["cursor"])

    def reply_from(self, page: CursorPage[Any]) -> HttpResponseBase:
        """A download's first page is read before the reply begins, so that a refusal still gets its status."""
        problem = window_problem(self.request.query_params) if issubclass(self.filters, WindowFilters) else ""
        if wants_csv(self.request):
            if problem:  # A file has no place for the warning, and no release offered one.
                raise serializers.ValidationError({"detail": problem})
            pages = self.every_page(self.viewer, self.given_filters(), page)
            return csv_response(self.request, self.get_serializer(), pages)
        response = page_response(self.request, self.get_serializer(page.rows, many=True).data, page.next_cursor)
        if problem:
            response.data["problem"] = problem
        return response


class ReadableResource(ListResource):
    """Also shows the one object that `get_query` returns for the viewer and an id."""

    get_query: Callable[..., Any]

    def get_object(self) -> Any:
        """Applies the list's filters too, as DRF does, so that `DELETE ID/?source=a` spares another source's row."""
        filters = self.given_filters()
        found = self.get_query(self.viewer, self.kwargs[self.lookup_field])
        if filters and not self.list_query(self.viewer, filters | {"pk": found.pk}, Cursor(limit=1)).rows:
            raise exceptions.NotFound("It does not match the filters.")
        return found

    def retrieve(self, request: Request, **lookup: str) -> Response:
        return Response(self.get_serializer(self.get_object()).data)


class EditableResource(ReadableResource):
    """Also creates, changes and deletes. A subclass hands each write to a function of its app."""

    def store(self, instance: Any, changes: dict[str, Any]) -> Any:
        """Saves the changes to an instance, or to a new one if that is None, and returns what was saved."""
        raise NotImplementedError

    def remove(self, instance: Any) -> None:
        raise NotImplementedError

    def locked(self) -> AbstractContextManager[None]:
        """A write must read its object under this lock, or it could undo a concurrent change or deletion."""
        return editing(self.get_serializer_class().Meta.model, self.kwargs.get("pk"))  # type: ignore[attr-defined]

    def create(self, request: Request) -> Response:
        with self.locked():
            return Response(self.validate_and_store(None), status.HTTP_201_CREATED)

    def update(self, request: Request, pk: str) -> Response:
        with self.locked():
            return Response(self.validate_and_store(self.get_object()))

    def partial_update(self, request: Request, pk: str) -> Response:
        with self.locked():
            return Response(self.validate_and_store(self.get_object(), partial=True))

    def destroy(self, request: Request, pk: str) -> Response:
        with self.locked():
            self.remove(self.get_object())
        return Response(status=status.HTTP_204_NO_CONTENT)

    def validate_and_store(self, instance: Any, partial: bool = False) -> Any:
        given = self.get_serializer(instance, data=self.request.data, partial=partial)
        given.is_valid(raise_exception=True)
        return self.get_serializer(self.store(instance, dict(given.validated_data))).data
