"""Cuts a query's rows into pages, which are numbered for people and follow a cursor for the API."""

from typing import Generic, NamedTuple, TypeVar

from django.db.models import Model, QuerySet

T = TypeVar("T")
M = TypeVar("M", bound=Model)
ROWS = 50


class NumberedPage(NamedTuple, Generic[T]):
    """A page has no total, because counting costs as much as the table is long."""

    rows: list[T]
    number: int
    more: bool


def numbered_page(rows: QuerySet[M], number: int) -> NumberedPage[M]:
    start = (number - 1) * ROWS
    found = list(rows[start : start + ROWS + 1])
    return NumberedPage(found[:ROWS], number, len(found) > ROWS)


class CursorPage(NamedTuple, Generic[T]):
    rows: list[T]
    next_cursor: int | None


class Cursor(NamedTuple):
    """A cursor asks for the newest rows below an id, so rows that come or go do not shift the later pages."""

    limit: int
    below: int | None = None

    def window(self, rows: QuerySet[M]) -> QuerySet[M]:
        """Selects the page's rows and one more, which shows whether another page follows."""
        return (rows if self.below is None else rows.filter(pk__lt=self.below)).order_by("-pk")[: self.limit + 1]

    def page(self, rows: QuerySet[M]) -> CursorPage[M]:
        found = list(self.window(rows))
        return CursorPage(found[: self.limit], found[self.limit - 1].pk if len(found) > self.limit else None)
