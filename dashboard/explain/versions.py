"""Evaluates version constraints as HashiCorp's go-version does, which differs from Python's and npm's rules."""

import operator
import re
from functools import lru_cache
from typing import NamedTuple

VERSION = re.compile(
    r"v?(\d{1,18}(?:\.\d{1,18})*)(?:(?:-|(?=[A-Za-z~]))([0-9A-Za-z~.-]+))?(?:\+[0-9A-Za-z~.-]+)?", re.A
)
CLAUSE = re.compile(r"(~>|!=|>=|<=|=|>|<|)\s*(\S+)")
ORDERINGS = {">": operator.gt, "<": operator.lt, ">=": operator.ge, "<=": operator.le}


class Version(NamedTuple):
    numbers: tuple[int, ...]
    prerelease: str

    def padded(self, length: int) -> tuple[int, ...]:
        return self.numbers + (0,) * (length - len(self.numbers))

    def rank(self, length: int) -> tuple[object, ...]:
        parts = [(0, len(part), part) if part.isdigit() else (1, 0, part) for part in self.prerelease.split(".")]
        return self.padded(length), not self.prerelease, parts


def parse(text: str) -> Version | None:
    match = VERSION.fullmatch(text)
    return Version(tuple(map(int, match[1].split("."))), match[2] or "") if match else None


@lru_cache(maxsize=4096)
def satisfies(version: str, constraints: str, *, semver: bool) -> bool:
    actual = parse(version)
    if actual is None:
        return False
    for clause in constraints.split(","):
        match = CLAUSE.fullmatch(clause.strip())
        if not match or not (wanted := parse(match[2])) or not meets(actual, match[1], wanted, semver):
            return False
    return True


def meets(actual: Version, sign: str, wanted: Version, semver: bool) -> bool:
    length = max(len(actual.numbers), len(wanted.numbers), 3)
    ours, theirs = actual.rank(length), wanted.rank(length)
    if sign in ("", "=", "!="):
        return (ours == theirs) != (sign == "!=")
    # Outside semver, a prerelease only meets a prerelease of the same numbers.
    if not semver and actual.prerelease and not (wanted.prerelease and ours[0] == theirs[0]):
        return False
    if sign != "~>":
        return bool(ORDERINGS[sign](ours, theirs))
    if semver or (wanted.prerelease and not actual.prerelease):
        return False
    fixed = wanted.numbers[:-1]
    return ours >= theirs and actual.padded(length)[: len(fixed)] == fixed
