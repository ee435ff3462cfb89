"""Reads what the server has, in the form that the file gives it."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any

from rest_framework.request import Request

from api.configuration.sections import SECTIONS, Fields, Section

LONGEST_NUMBERED_NAME = 90


@dataclass(eq=False)
class StoredEntry:
    instance: Any
    fields: Fields
    name: str  # This is unique in a named section, which the stored name need not be.


class StoredConfiguration:
    def __init__(self, request: Request) -> None:
        self.sections = [section(request) for section in SECTIONS]
        self.names: dict[str, dict[int, str]] = {}
        self.entries: dict[str, list[StoredEntry]] = {}
        for section in self.sections:
            instances = section.load()
            names = self.names[section.key] = unique_names(instances) if section.named else {}
            self.entries[section.key] = [
                StoredEntry(instance, self.describe(section, instance), names.get(instance.pk, ""))
                for instance in instances
            ]

    def describe(self, section: Section, instance: Any) -> Fields:
        """Returns an object's fields, with names in place of the ids that it refers to."""
        fields = section.describe(instance)
        for name, rule in section.rules(instance, {}).items():
            if rule.refers_to:
                names = each(fields[name], self.names[rule.refers_to].__getitem__)
                fields[name] = sorted(names) if isinstance(names, list) else names
        return fields


def unique_names(instances: list[Any]) -> dict[int, str]:
    """Numbers the later objects of one name, since the API lets two webhooks or two alert rules share one."""
    taken, names = {instance.name for instance in instances}, {}
    seen = set()
    for instance in instances:
        name = instance.name
        if name in seen:
            numbered = (f"{instance.name[:LONGEST_NUMBERED_NAME]} ({number})" for number in count(2))
            name = next(candidate for candidate in numbered if candidate not in taken)
            taken.add(name)
        seen.add(name)
        names[instance.pk] = name
    return names


def each(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Converts a value that is not null or, if it is a list, each of its items."""
    if isinstance(value, list):
        return [convert(item) for item in value]
    return None if value is None else convert(value)


def is_empty(value: Any) -> bool:
    return value in (None, "", [], {})


def tidy(value: Any) -> Any:
    """Leaves out the empty fields at any depth, and makes whole numbers integers."""
    if isinstance(value, dict):
        return {name: tidy(item) for name, item in value.items() if not is_empty(item)}
    if isinstance(value, list):
        return [tidy(item) for item in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return str(value) if isinstance(value, str) else value


def as_text(value: Any) -> Any:
    """Returns a tidy value as the file's reader would give it, so that the two can be compared."""
    if isinstance(value, dict):
        return {name: as_text(item) for name, item in value.items()}
    if isinstance(value, list):
        # The order of names, such as a team's members, means nothing.
        names = all(isinstance(item, str) for item in value)
        return sorted(value) if names else [as_text(item) for item in value]
    return str(value).lower() if isinstance(value, bool) else str(value)
