"""Reads and writes the configuration file's YAML, and remembers the line of every value that it reads."""

import re
import unicodedata
from dataclasses import dataclass
from typing import Any, NamedTuple

import yaml

from dashboard.wording import clipped

LONGEST_TEXT = 1_000_000
DEEPEST = 12
MOST_VALUES = 100_000
# Text that is copied from a web page has this in place of spaces. A name that really has one writes the escape \_.
NO_BREAK_SPACE = "\xa0"
# Composing takes quadratic time in a run of accents, so it is done in pieces that are longer than any name.
BEYOND_ASCII = re.compile(r"[\0-\x7f]?[^\0-\x7f]{1,2000}")
YAML_TAG = "tag:yaml.org,2002:"
ORDINARY_TAGS = {
    YAML_TAG + name for name in ("map", "seq", "str", "int", "float", "bool", "null", "timestamp", "merge", "value")
}

Path = tuple[str | int, ...]


class Mistake(NamedTuple):
    line: int
    field: str
    message: str

    def __str__(self) -> str:
        return f"line {self.line}: {self.field}{': ' if self.field else ''}{self.message}"


class InvalidConfiguration(Exception):
    def __init__(self, *mistakes: Mistake) -> None:
        self.mistakes = sorted(mistakes)


@dataclass
class Document:
    """Every scalar but null is kept as text, so that its field decides what it means, and a job named 007 stays so."""

    data: Any
    lines: dict[Path, int]

    def mistake(self, path: Path, message: str) -> Mistake:
        """Places a message at the value's line or, if the file lacks that value, at the line of what should hold it."""
        line = next(self.lines[path[:size]] for size in range(len(path), -1, -1) if path[:size] in self.lines)
        field = ".".join(clipped(part, 60) for part in path if isinstance(part, str))
        return Mistake(line, field, clipped(message, 1000))


def composed(text: str) -> str:
    """Joins letters with their accents, which some macOS tools save apart."""
    return BEYOND_ASCII.sub(lambda found: unicodedata.normalize("NFC", found[0]), text)


def read(text: str) -> Document:
    text = composed(text.replace(NO_BREAK_SPACE, " "))
    try:
        check_nesting(text)
        root = yaml.compose(text, yaml.CSafeLoader)
    except yaml.MarkedYAMLError as error:
        raise InvalidConfiguration(syntax_mistake(text, error)) from None
    except yaml.reader.ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position) + 1
        raise InvalidConfiguration(Mistake(line, "", "YAML does not allow this line's control character.")) from None
    reader = NodeReader()
    if root is not None:
        reader.document.data = reader.value_of(root, (), 0)
    return reader.document


def check_nesting(text: str) -> None:
    """Refuses deep nesting before libyaml builds a tree, which it does by recursion in C."""
    depth = 0
    for event in yaml.parse(text, yaml.CSafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > DEEPEST:
            raise InvalidConfiguration(Mistake(line_of(event), "", f"Values may be nested only {DEEPEST} deep."))


def line_of(part: Any) -> int:
    return int(part.start_mark.line) + 1


def syntax_mistake(text: str, error: yaml.MarkedYAMLError) -> Mistake:
    """Leaves out the quotation of the line that PyYAML would add, since the line might hold a secret."""
    lines = text.splitlines() or [""]
    line = min(error.problem_mark.line + 1, len(lines)) if error.problem_mark else 1
    message = f"This is not valid YAML: {error.problem}"
    if error.context and error.context_mark:
        message += f" ({error.context} that begins on line {error.context_mark.line + 1})"
    if lines[line - 1].lstrip(" ").startswith("\t"):
        message += ". Indent with spaces, not tabs"
    elif "*" in lines[line - 1] or "${" in lines[line - 1]:
        message += ". A value that begins with *, or has ${ inside braces, needs quotes"
    return Mistake(line, "", f"{message}.")


class NodeReader:
    """Turns YAML's nodes into plain values. What an alias stands for counts towards the limits each time."""

    def __init__(self) -> None:
        self.document = Document(None, {(): 1})
        self.values = self.characters = 0

    def refusal(self, path: Path, message: str) -> InvalidConfiguration:
        return InvalidConfiguration(self.document.mistake(path, message))

    def count(self, node: yaml.Node, path: Path, depth: int) -> None:
        self.values += 1
        self.characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if depth > DEEPEST:
            raise self.refusal(path, f"Values may be nested only {DEEPEST} deep, and an alias cannot contain itself.")
        if self.values > MOST_VALUES or self.characters > LONGEST_TEXT:
            limits = f"{MOST_VALUES:,} keys and values, or {LONGEST_TEXT:,} characters"
            raise self.refusal(path, f"With its aliases written out, the file has more than {limits}.")
        if node.tag not in ORDINARY_TAGS:
            raise self.refusal(path, f"The tag {node.tag} is not supported. Put a value that begins with ! in quotes.")

    def value_of(self, node: yaml.Node, path: Path, depth: int) -> Any:
        self.count(node, path, depth)
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag == YAML_TAG + "null" else node.value
        if isinstance(node, yaml.MappingNode):
            return self.mapping_of(node, path, depth)
        items = []
        for index, item in enumerate(node.value):
            self.document.lines[*path, index] = line_of(item)
            items.append(self.value_of(item, (*path, index), depth + 1))
        return items

    def mapping_of(self, node: yaml.MappingNode, path: Path, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for key, value in node.value:
            if key.tag == YAML_TAG + "merge":
                for other in reversed(value.value) if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(other, yaml.MappingNode):
                        raise self.refusal(path, "<< takes the alias of a mapping.")
                    merged |= self.value_of(other, path, depth + 1)
        own: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise InvalidConfiguration(Mistake(line_of(key), "", "A key must be a plain name."))
            self.count(key, path, depth)
            if key.tag != YAML_TAG + "merge":
                here = (*path, key.value)
                earlier = self.document.lines.get(here)
                self.document.lines[here] = line_of(key)
                if key.value in own:
                    raise self.refusal(here, f"It is already given on line {earlier}.")
                own[key.value] = self.value_of(value, here, depth + 1)
        return merged | own


class ReadableDumper(yaml.SafeDumper):
    """Indents lists, and writes text of several lines, such as a certificate, as a block."""

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        # Unless they are escaped, these characters are read as line ends or spaces.
        needs_escapes = any(character in value for character in f"\x85\u2028\u2029{NO_BREAK_SPACE}")
        needs_escapes |= composed(value) != value
        needs_escapes |= value.endswith("\n")  # Such a block may be followed by the mark that ends the whole file.
        return super().represent_scalar(tag, value, '"' if needs_escapes else "|" if "\n" in value else style)

    def write_double_quoted(self, text: str, split: bool = True) -> None:
        self.allow_unicode = composed(text) == text  # Only escapes keep a letter apart from its accent when it is read.
        super().write_double_quoted(text, split)
        self.allow_unicode = True


def write(sections: dict[str, Any]) -> str:
    return "\n".join(
        yaml.dump({key: entries}, Dumper=ReadableDumper, sort_keys=False, allow_unicode=True, width=LONGEST_TEXT)
        for key, entries in sections.items()
    ).replace(NO_BREAK_SPACE, "\\_")
