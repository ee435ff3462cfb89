"""Reads the two sides of a rule from a node's attributes. A `Dialect` compares them."""

from collections.abc import Callable, Mapping
from difflib import get_close_matches
from functools import lru_cache

from dashboard.facts import Rule
from dashboard.wording import clipped


def attribute_of(target: str) -> str | None:
    return target[2:].removesuffix("}") if target.startswith("${") else None


def resolve(target: str, attributes: Mapping[str, str]) -> str | None:
    """Returns the value of `${attribute}`, or None if it is not set. Any other text is a literal."""
    name = attribute_of(target)
    return target if name is None else attributes.get(name)


def node_side(rule: Rule) -> str:
    return rule.left if attribute_of(rule.left) else rule.right


def actual(rule: Rule, attributes: Mapping[str, str]) -> str:
    return quoted(resolve(node_side(rule), attributes))


def quoted(value: str | None) -> str:
    return "not set" if value is None else f'"{clipped(value, 60)}"'


@lru_cache(maxsize=1024)
def closest_name(
    word: str, known: frozenset[str], stem: Callable[[str], str] = str.lower, alike: float = 0.75
) -> str | None:
    """Guesses what a misspelt name meant. `stem` drops the prefixes with which all names would look alike."""
    by_stem: dict[str, str] = {}
    for name in sorted(known):
        by_stem.setdefault(stem(name)[:100], name)
    close = get_close_matches(stem(word)[:100], by_stem, n=1, cutoff=alike)
    return by_stem[close[0]] if close else None
