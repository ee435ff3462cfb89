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


def fails_only_as_prerelease(version: str, constraints: str) -> bool:
    """Says whether a version is within the bounds, and fails them only because it is a pre-release."""
    if version.replace(".", "").isdigit():
        return False
    within = satisfies(version, constraints, semver=False, any_prerelease=True)
    return within and not satisfies(version, constraints, semver=False)


@lru_cache(maxsize=4096)
def satisfies(version: str, constraints: str, *, semver: bool, any_prerelease: bool = False) -> bool:
    actual = parse(version)
    if actual is None:
        return False
    for clause in constraints.split(","):
        match = CLAUSE.fullmatch(clause.strip())
        if not match or not (wanted := parse(match[2])) or not meets(actual, match[1], wanted, semver, any_prerelease):
            return False
    return True


def meets(actual: Version, sign: str, wanted: Version, semver: bool, any_prerelease: bool) -> bool:
    length = max(len(actual.numbers), len(wanted.numbers), 3)
    ours, theirs = actual.rank(length), wanted.rank(length)
    if sign in ("", "=", "!="):
        return (ours == theirs) != (sign == "!=")
    # Outside semver, a prerelease only meets a prerelease of the same numbers.
    if not (semver or any_prerelease) and actual.prerelease and not (wanted.prerelease and ours[0] == theirs[0]):
        return False
    if sign != "~>":
        return bool(ORDERINGS[sign](ours, theirs))
    if semver or (wanted.prerelease and not actual.prerelease):
        return False
    fixed = wanted.numbers[:-1]
    return ours >= theirs and actual.padded(length)[: len(fixed)] == fixed
