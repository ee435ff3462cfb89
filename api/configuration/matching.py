"""Checks the file's outline, and pairs its entries with the stored objects that they describe."""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from api.configuration.document import Document, InvalidConfiguration, Path, composed
from api.configuration.sections import Fields, Section
from api.configuration.stored import StoredEntry
from dashboard.wording import listed

MOST_ENTRIES = 2000


@dataclass
class FileEntry:
    path: Path
    fields: Fields
    stored: StoredEntry | None = None


def entries_of(document: Document, keys: list[str]) -> dict[str, list[FileEntry]]:
    """Returns the entries of each section that the file has. A null field counts as left out."""
    choices = listed(keys, len(keys), "or")
    if not isinstance(document.data, dict) or not document.data:
        raise InvalidConfiguration(document.mistake((), f"The file needs at least one of the sections {choices}."))
    sections: dict[str, list[FileEntry]] = {}
    mistakes = []
    for key, items in document.data.items():
        sections[key] = []
        if key not in keys:
            mistakes.append(document.mistake((key,), f"There is no such section. Use {choices}."))
        elif not isinstance(items, list | None):
            mistakes.append(document.mistake((key,), "Give a list, with a dash before each entry."))
        else:
            for index, item in enumerate(items or ()):
                if isinstance(item, dict):
                    sections[key].append(FileEntry((key, index), {n: v for n, v in item.items() if v is not None}))
                else:
                    mistakes.append(document.mistake((key, index), "Give the entry's fields, each as `field: value`."))
    if sum(map(len, sections.values())) > MOST_ENTRIES:
        message = f"A file may have {MOST_ENTRIES:,} entries. Put its sections in several files."
        mistakes.append(document.mistake((), message))
    if mistakes:
        raise InvalidConfiguration(*mistakes)
    return sections


def pair(section: Section, entries: list[FileEntry], stored: list[StoredEntry]) -> list[StoredEntry]:
    """Sets each entry's `stored`, and returns the stored objects that the file lacks.

    Several limits may apply to the same thing, such as one that is watched and one that is enforced. So entries are
    paired first by all that `also_matched_by` names, and then by less and less of it. A name with its accents in
    another form is paired only after those that are spelt exactly.
    """
    unpaired = dict.fromkeys(stored)
    defaults = {} if section.named else {name: rule.default for name, rule in section.rules(None, {}).items()}
    for exact, size in product((True, False), range(len(section.also_matched_by), -1, -1)):
        candidates: dict[tuple[str, ...], deque[StoredEntry]] = defaultdict(deque)
        for candidate in unpaired:
            candidates[key_of(section, candidate.fields | {"name": candidate.name}, size, exact)].append(candidate)
        for entry in entries:
            if entry.stored is None and (found := candidates[key_of(section, defaults | entry.fields, size, exact)]):
                entry.stored = found.popleft()
                del unpaired[entry.stored]
    return list(unpaired)


def key_of(section: Section, fields: Fields, size: int, exact: bool) -> tuple[str, ...]:
    key = *section.identity(fields), *(str(fields.get(name)) for name in section.also_matched_by[:size])
    return key if exact else tuple(map(composed, key))


def spelt_as(value: Any, stored: Any) -> Any:
    """Gives each text in a value its spelling in `stored`, where the two differ only in the form of their accents."""
    given = {text.strip() for text in texts_in(value)}
    known = set() if all(map(str.isascii, given)) else set(texts_in(stored))
    spellings = {composed(text): text for text in sorted(known - given)}

    def respell(part: Any) -> Any:
        if isinstance(part, dict):
            return {name: respell(item) for name, item in part.items()}
        if isinstance(part, list):
            return [respell(item) for item in part]
        unknown = isinstance(part, str) and part.strip() not in known
        return spellings.get(composed(part.strip()), part) if unknown else part

    return respell(value) if spellings else value


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)
