"""Writes many rows with one statement.

The ORM's `bulk_create` prepares each value in Python and `bulk_update` builds a CASE for each: either costs more than
parsing the events did. These functions pass values as they are, so they suit only text, number and boolean columns.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache
from operator import attrgetter
from typing import Any, Generic, TypeVar

import msgspec
from django.db import connection
from django.db.models import Model

M = TypeVar("M", bound=Model)
T = TypeVar("T")
BATCH = 500
SHORT_BATCH = 200  # Background work takes this many rows at a time, since the gate may be waiting for the lock.


def batches(items: Sequence[T], size: int = BATCH) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


@cache
def columns_of(model: type[Model], without: tuple[str, ...] = ()) -> list[str]:
    return [field.attname for field in model._meta.fields if not field.primary_key and field.attname not in without]


def execute(statement: str, rows: Sequence[Sequence[Any]]) -> None:
    if not rows:
        return
    with connection.cursor() as cursor:
        if connection.vendor == "postgresql":
            # `executemany` opens a pipeline, during and after which PostgreSQL never times out a silent client.
            cursor.execute(";".join(cursor.mogrify(statement, row) for row in rows))
        else:
            cursor.executemany(statement, rows)


def insert(model: type[M], rows: Iterable[M]) -> None:
    """Inserts the rows, which are not given their ids."""
    columns = columns_of(model)
    names, marks = ", ".join(f'"{name}"' for name in columns), ", ".join(["%s"] * len(columns))
    execute(f"INSERT INTO {model._meta.db_table} ({names}) VALUES ({marks})", list(map(attrgetter(*columns), rows)))


def update(model: type[Model], columns: Sequence[str], rows: Sequence[Sequence[Any]], *, add: bool = False) -> None:
    """Sets the columns, or with `add` increments them. Each row is the columns' values and then the id."""
    changes = ", ".join(f'"{name}" = "{name}" + %s' if add else f'"{name}" = %s' for name in columns)
    execute(f"UPDATE {model._meta.db_table} SET {changes} WHERE id = %s", rows)


class Table(Generic[M]):
    """A table tracks rows in memory, and `save` writes those that are new or have changed."""

    def __init__(self, model: type[M], *, fixed: tuple[str, ...]) -> None:
        self.model = model
        self.columns = columns_of(model, fixed)
        self.values: Callable[[M], tuple[Any, ...]] = attrgetter(*self.columns, "id")
        self.loaded: dict[int, tuple[M, tuple[Any, ...]]] = {}
        self.new: list[M] = []

    def track(self, rows: Iterable[M]) -> list[M]:
        """Starts tracking the rows, and returns those that were not tracked already."""
        fresh = [row for row in rows if row.pk not in self.loaded]
        self.loaded.update((row.pk, (row, self.values(row))) for row in fresh)
        return fresh

    def add(self, row: M) -> M:
        self.new.append(row)
        return row

    def drop(self, rows: Collection[M]) -> None:
        unsaved = {id(row) for row in rows if row.pk is None}
        self.new = [row for row in self.new if id(row) not in unsaved]
        for ids in batches([self.loaded.pop(row.pk)[0].pk for row in rows if row.pk is not None]):
            self.model._default_manager.filter(pk__in=ids).delete()

    def rows(self) -> list[M]:
        return [row for row, _ in self.loaded.values()] + self.new

    def save(self) -> list[M]:
        changed = [row for row, before in self.loaded.values() if self.values(row) != before]
        update(self.model, self.columns, list(map(self.values, changed)))
        insert(self.model, self.new)
        return changed + self.new


def encoded(value: object) -> str:
    return msgspec.json.encode(value).decode()


def storable(text: str) -> str:
    """Replaces NUL characters, since PostgreSQL refuses them in text."""
    return text.replace("\0", "\ufffd")
