"""Matches names against patterns, in Python and in SQL. A `*` stands for any text, and all else is exact."""

import re
from typing import Any

from django.db.models import CharField, Lookup, Q, TextField


def matches(pattern: str, name: str) -> bool:
    # A regular expression would backtrack, and could take very long on a pattern with many stars.
    if "*" not in pattern:
        return pattern == name
    first, *middle, last = pattern.split("*")
    position, end = len(first), len(name) - len(last)
    if position > end or not name.startswith(first) or not name.endswith(last):
        return False
    for part in middle:
        if (found := name.find(part, position, end)) < 0:
            return False
        position = found + len(part)
    return True


def matching(field: str, pattern: str) -> Q:
    """Selects the rows whose field matches the pattern."""
    return Q((f"{field}__pattern" if "*" in pattern else field, pattern))


@CharField.register_lookup
@TextField.register_lookup
class PatternLookup(Lookup[str]):
    """SQLite's LIKE ignores case, which would make `Shop` and `shop` one namespace, so GLOB is used there."""

    lookup_name = "pattern"

    def as_sql(self, compiler: Any, connection: Any) -> tuple[str, Any]:
        column, parameters = self.process_lhs(compiler, connection)
        return f"{column} LIKE %s", (*parameters, connection.ops.prep_for_like_query(self.rhs).replace("*", "%"))

    def as_sqlite(self, compiler: Any, connection: Any) -> tuple[str, Any]:
        column, parameters = self.process_lhs(compiler, connection)
        return f"{column} GLOB %s", (*parameters, re.sub(r"[?\[]", r"[\g<0>]", self.rhs))
