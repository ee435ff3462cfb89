"""Writes the server's settings as a file, with the name of a variable in place of each secret."""

import re
from itertools import chain, count
from typing import Any

from rest_framework.request import Request

from api.configuration import document
from api.configuration.sections import Fields, Section
from api.configuration.stored import StoredConfiguration, StoredEntry, is_empty, tidy
from dashboard.ledger.editing import configuration_lock

HEADING = """\
# These are whywait's settings. `whywait apply FILE` makes a server match them.
# A secret is read from the variable that it names. If that is not set, the stored secret is kept.

"""


def export(request: Request) -> str:
    with configuration_lock():
        stored = StoredConfiguration(request)
    variables: set[str] = set()
    sections = {
        section.key: [
            entry_for(section, entry, variables)
            for entry in stored.entries[section.key]
            if section.exported(entry.instance)
        ]
        for section in stored.sections
    }
    return HEADING + document.write(sections)


def entry_for(section: Section, entry: StoredEntry, variables: set[str]) -> Fields:
    fields = {}
    for name, rule in section.rules(entry.instance, {}).items():
        value = entry.name if name == "name" else entry.fields[name]
        if name == section.generated or (is_empty(value) and name != section.literal_secret):
            continue
        fields[name] = placeholder(value, f"{section.noun} {entry.name} {name}", variables) if rule.secret else value
    return dict(tidy(fields))


def placeholder(secret: Any, words: str, variables: set[str]) -> Any:
    """Returns `${VARIABLE}` for a secret, or for each of a mapping's, with a name that is not among `variables` yet."""
    if isinstance(secret, dict):
        return {key: placeholder(value, f"{words} {key}", variables) for key, value in secret.items()}
    stem = re.sub(r"[^A-Z0-9]+", "_", words.upper())
    variable = next(name for name in chain([stem], (f"{stem}_{n}" for n in count(2))) if name not in variables)
    variables.add(variable)
    return f"${{{variable}}}"
