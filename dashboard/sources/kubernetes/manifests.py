"""Reads the objects in a manifest, which is YAML or JSON and may have several documents."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import msgspec
import yaml

from dashboard.sources.base import InvalidJob
from dashboard.wording import clipped

LARGEST = 1024 * 1024
MOST_DEPTH, MOST_VALUES = 100, 500_000  # With aliases, a short text can stand for any number of values.
JSON_GAP = re.compile(r"\s*")
Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
T = TypeVar("T")


class ManifestLoader(Loader):  # type: ignore[misc,valid-type]
    """Leaves dates and other scalars that JSON lacks as text, as kubectl does."""


for tag in ("timestamp", "value", "binary"):
    ManifestLoader.add_constructor(f"tag:yaml.org,2002:{tag}", ManifestLoader.construct_yaml_str)


class ManifestObject(NamedTuple):
    kind: str
    name: str
    namespace: str
    fields: dict[str, Any]

    def __str__(self) -> str:
        return f"{clipped(self.kind, 60)} {self.name}".strip()

    def read(self, model: type[T], *path: str) -> T:
        """Converts the object, or the part of it at this path."""
        part: Any = self.fields
        for name in path:
            part = part.get(name, {}) if isinstance(part, dict) else part
        try:
            return msgspec.convert(part, model)
        except msgspec.ValidationError as error:
            where = clipped(str(error).replace("`$", "`" + ".".join(path)).replace("`.", "`"), 300)
            hint = " Put the value in quotes." if re.match(r"Expected `str`, got `(int|float|bool)`", where) else ""
            raise InvalidJob(f"{self} cannot be read. {where}.{hint}") from None


def objects_in(text: str, namespace: str) -> list[ManifestObject]:
    """`namespace` applies to each object that names none."""
    text = re.sub(r"(?m)^\ufeff", "", text)  # Files that were joined keep their byte order marks.
    if len(text) > LARGEST:
        raise InvalidJob("The manifest is larger than 1 MB.")
    try:
        documents = ManifestCleaner().clean(documents_in(text), 0)
    except (UnicodeError, RecursionError):
        raise InvalidJob("The manifest is nested too deeply, or holds text that is not valid Unicode.") from None
    return [object_of(fields, namespace) for fields in flattened(documents)]


def documents_in(text: str) -> list[Any]:
    text.encode()
    try:
        return list(json_values(text))
    except ValueError as error:
        json_error = error
    try:
        depth = 0
        # The parser needs no stack, whereas the loader would crash on deep nesting.
        for event in yaml.parse(text, ManifestLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MOST_DEPTH:
                raise RecursionError
        return list(yaml.load_all(text, ManifestLoader))
    except (yaml.YAMLError, ValueError) as error:
        if re.match(r'\s*(\{\s*"|\[)', text):
            raise InvalidJob(f"The manifest is not JSON: {json_error}.") from None
        raise InvalidJob(yaml_problem(error, text)) from None


def json_values(text: str) -> Iterator[Any]:
    decoder, position = json.JSONDecoder(), 0
    while (gap := JSON_GAP.match(text, position)) and gap.end() < len(text):
        value, position = decoder.raw_decode(text, gap.end())
        yield value


def yaml_problem(error: Exception, text: str) -> str:
    mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or str(error)
    hint = ""
    if "{{" in text:
        hint = " If it is a template, render it first, as with `helm template`."
    elif re.search(r"(?m)^ *\t", text):
        hint = " YAML is indented with spaces, not tabs."
    where = f" at line {mark.line + 1}" if mark else ""
    return f"The manifest is not YAML{where}: {clipped(' '.join(problem.split()), 200)}.{hint}"


class ManifestCleaner:
    """Drops null fields, which Kubernetes reads as absent, and bounds what aliases expand to."""

    def __init__(self) -> None:
        self.values = 0

    def clean(self, value: Any, depth: int) -> Any:
        self.values += 1
        if self.values > MOST_VALUES or depth > MOST_DEPTH:
            raise InvalidJob("The manifest is too large or too deep once its aliases are expanded.")
        if isinstance(value, dict):
            return {self.clean(str(k), depth): self.clean(v, depth + 1) for k, v in value.items() if v is not None}
        if isinstance(value, list):
            return [self.clean(each, depth + 1) for each in value if each is not None]
        if isinstance(value, str):
            value.encode()
        return value


def flattened(documents: list[Any]) -> Iterator[dict[str, Any]]:
    """Yields the objects, taking them out of any list such as `kubectl get` prints."""
    for document in documents:
        if isinstance(document, list):
            yield from flattened(document)
        elif not isinstance(document, dict) or (document and not isinstance(document.get("kind"), str)):
            raise InvalidJob("This is not a Kubernetes manifest: one of its documents has no kind.")
        elif document.get("kind", "").endswith("List") and isinstance(items := document.get("items"), list):
            kind = {"kind": document["kind"].removesuffix("List")}
            yield from flattened([kind | item if isinstance(item, dict) else item for item in items])
        elif document:
            yield document


def object_of(fields: dict[str, Any], namespace: str) -> ManifestObject:
    """Leaves out the status, and the metadata that only the API server sets, which an exported object has."""
    metadata = fields.get("metadata")
    metadata = metadata if isinstance(metadata, dict) else {}
    name = clipped(str(metadata.get("name") or metadata.get("generateName") or ""), 253)
    namespace = clipped(str(metadata.get("namespace") or namespace or "default"), 253)
    kept = {"name": name, "namespace": namespace, "labels": metadata.get("labels", {})}
    if isinstance(annotations := metadata.get("annotations"), dict):
        kept["annotations"] = annotations
    return ManifestObject(fields["kind"], name, namespace, fields | {"metadata": kept, "status": {}})
