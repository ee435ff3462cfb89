"""Tests a node's attributes against a rule, with the operators and meaning of Nomad's constraints."""

import operator
import re
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from functools import lru_cache, partial

import re2

from dashboard.explain import versions
from dashboard.facts import Rule
from dashboard.wording import clipped

NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.A)
INTEGER = re.compile(r"[+-]?\d{1,19}", re.A)


def attribute_of(target: str) -> str | None:
    return target[2:].removesuffix("}") if target.startswith("${") else None


def resolve(target: str, attributes: Mapping[str, str]) -> str | None:
    """Returns the value of `${attribute}`, or None if it is not set. Any other text is a literal."""
    name = attribute_of(target)
    return target if name is None else attributes.get(name)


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


def holds(rule: Rule, attributes: Mapping[str, str]) -> bool:
    return compares(rule.operator, resolve(rule.left, attributes), resolve(rule.right, attributes))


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


def describe(rule: Rule) -> str:
    return " ".join(filter(None, (rule.left, rule.operator, clipped(rule.right, 120))))


def node_side(rule: Rule) -> str:
    return rule.left if attribute_of(rule.left) else rule.right


def names_one_node(rule: Rule) -> bool:
    """Says whether a rule requires a fixed value of an attribute that no two nodes share, such as the node's name."""
    attributes = [name for side in (rule.left, rule.right) if (name := attribute_of(side))]
    return rule.operator in ("=", "==", "is") and len(attributes) == 1 and ".unique." in attributes[0]


def actual(rule: Rule, attributes: Mapping[str, str]) -> str:
    return quoted(resolve(node_side(rule), attributes))


def quoted(value: str | None) -> str:
    return "not set" if value is None else f'"{clipped(value, 60)}"'


@lru_cache(maxsize=1024)
def closest_name(word: str, known: frozenset[str]) -> str | None:
    """Guesses what a misspelt name meant. Prefixes are left out of the comparison, or all would look alike."""
    by_tail: dict[str, str] = {}
    for name in sorted(known):
        by_tail.setdefault(without_prefix(name), name)
    close = get_close_matches(without_prefix(word), by_tail, n=1, cutoff=0.75)
    return by_tail[close[0]] if close else None


def without_prefix(name: str) -> str:
    return re.sub(r"^(attr|meta|node)\.(unique\.)?", "", name).lower()[:100]
