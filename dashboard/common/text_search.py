"""Finds text within a column whatever its case, with the same answers on SQLite and in any locale of PostgreSQL."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import Any

from django.db.models import Lookup, Q, TextField

CASED_BELOW = 0x20000  # No later character has a case.


@cache
def letters_by_folded_form() -> dict[str, str]:
    letters: defaultdict[str, str] = defaultdict(str)
    for letter in map(chr, range(CASED_BELOW)):
        if letter.lower() != letter.upper():
            letters[letter.casefold()] += letter
    return dict(letters)


def cases_of(character: str) -> str:
    """Returns every form of a letter, of which there may be more than two. Any other character has none."""
    return letters_by_folded_form().get(character.casefold(), "")


@TextField.register_lookup
class ContainsInAnyCase(Lookup[str]):
    """Spells out each letter's cases, because SQLite, and PostgreSQL in the C locale, know only those of ASCII."""

    lookup_name = "contains_in_any_case"

    def as_sqlite(self, compiler: Any, connection: Any) -> tuple[str, list[Any]]:
        column, parameters = self.process_lhs(compiler, connection)
        pattern = "".join(f"[{cases_of(c) or c}]" if cases_of(c) or c in "*?[" else c for c in self.rhs)
        return f"{column} GLOB %s", [*parameters, f"*{pattern}*"]

    def as_postgresql(self, compiler: Any, connection: Any) -> tuple[str, list[Any]]:
        column, parameters = self.process_lhs(compiler, connection)
        pattern = "".join(f"[{cases_of(c)}]" if cases_of(c) else re.escape(c) for c in self.rhs)
        return f"UPPER({column}) ~ %s", [*parameters, pattern]  # The trigram indexes hold the text in upper case.


def contains(fields: Iterable[str], text: str) -> Q:
    """Selects the rows in which any of the text fields contains the text."""
    lookup = "icontains" if text.isascii() else ContainsInAnyCase.lookup_name
    return Q(*((f"{field}__{lookup}", text) for field in fields), _connector=Q.OR)
