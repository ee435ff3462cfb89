"""Adds the two operators that the rules for Concourse's workers use."""

from dashboard.explain.dialect import Dialect
from dashboard.sources import versions


class ConcourseDialect(Dialect):
    def compares(self, operator: str, left: str | None, right: str | None) -> bool:
        if left is not None and right is not None:
            if operator == "set_contains_any":
                return left in right.split(",")
            if operator == "version":
                return versions.satisfies(left, right, semver=False)
        return super().compares(operator, left, right)


CONCOURSE_DIALECT = ConcourseDialect()
