"""Evaluates the operators of Nomad's constraints."""

import operator
import re
from collections.abc import Callable
from functools import lru_cache, partial

import re2

from dashboard.sources import versions

NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.A)
INTEGER = re.compile(r"[+-]?\d{1,19}", re.A)


def ordered(compare: Callable[..., bool], left: str, right: str) -> bool:
    if INTEGER.fullmatch(left) and INTEGER.fullmatch(right):
        return compare(int(left), int(right))
    if NUMBER.fullmatch(left) and NUMBER.fullmatch(right):
        return compare(float(left), float(right))
    return compare(left, right)


@lru_cache(maxsize=128)
def searcher(pattern: str) -> Callable[[bytes], object]:
    """Compiles a pattern with RE2, which has Go's syntax, never takes exponential time, and is fastest on bytes."""
    options = re2.Options()
    options.log_errors, options.never_capture = False, True
    try:
        search: Callable[[bytes], object] = re2.compile(pattern.encode(), options).search
    except re2.error:
        return lambda text: None
    return search


@lru_cache(maxsize=4096)
def matches(text: str, pattern: str) -> bool:
    return searcher(pattern)(text.encode()) is not None


def members(text: str) -> set[str]:
    return {member.strip() for member in text.split(",")}


TESTS: dict[str, Callable[[str, str], bool]] = {
    **dict.fromkeys(("=", "==", "is"), operator.eq),
    **{sign: partial(ordered, compare) for sign, compare in versions.ORDERINGS.items()},
    **dict.fromkeys(("set_contains", "set_contains_all"), lambda left, right: members(left) >= members(right)),
    "set_contains_any": lambda left, right: bool(members(left) & members(right)),
    "regexp": matches,
    "version": partial(versions.satisfies, semver=False),
    "semver": partial(versions.satisfies, semver=True),
}
EQUALITIES = {"=", "==", "is", "!=", "not", "is_set", "is_not_set"}
OPERATORS = {*TESTS, *EQUALITIES}


def predicate_for(sign: str, right: str) -> Callable[[str | None], bool]:
    """Returns a function that compares a left side with this right side, for use on many values."""
    if sign == "regexp":
        return lambda left: left is not None and searcher(right)(left.encode()) is not None
    return lambda left: compares(sign, left, right)


def compares(sign: str, left: str | None, right: str | None) -> bool:
    match sign:
        case "is_set":
            return left is not None
        case "is_not_set":
            return left is None
        case "!=" | "not":
            return (left or "") != (right or "")
    return left is not None and right is not None and TESTS[sign](left, right)
