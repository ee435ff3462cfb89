"""Reads a Nomad job's JSON and changes it in place so that what whywait does not know passes through."""

import json
import re
from dataclasses import dataclass
from typing import Any, NoReturn

import msgspec

LARGEST = 16 * 1024 * 1024
HINT = "Make it with `nomad job run -output FILE`."
NOUNS = {dict: "an object", list: "a list", str: "a string", int: "a whole number"}


class BadJob(Exception):
    pass


@dataclass
class JobBlock:
    """A block is one JSON object, and the path by which a message names it."""

    fields: dict[str, Any]
    path: str = ""

    def spelling(self, name: str) -> str:
        """Returns the key as the job spells it, since Nomad reads names in any letter case."""
        return next((key for key in reversed(self.fields) if key.lower() == name.lower()), name)

    def get(self, name: str, kind: type) -> Any:
        value = self.fields.get(self.spelling(name))
        if value is not None and type(value) is not kind:
            raise BadJob(f"{self.path}{name} must be {NOUNS[kind]}.")
        return value

    def text(self, name: str) -> str:
        return self.get(name, str) or ""

    def block(self, name: str) -> "JobBlock":
        return JobBlock(self.get(name, dict) or {}, f"{self.path}{name}.")

    def blocks(self, name: str) -> list["JobBlock"]:
        items = self.get(name, list) or []
        if not all(isinstance(item, dict) for item in items):
            raise BadJob(f"{self.path}{name} must be a list of objects.")
        return [JobBlock(item, f"{self.path}{name}[{index}].") for index, item in enumerate(items)]

    def put(self, name: str, item: dict[str, Any], identified_by: str) -> None:
        """Adds `item` to a list, replacing an entry that has the same `identified_by` field."""
        items = self.blocks(name)
        place = next((n for n, old in enumerate(items) if old.text(identified_by) == item[identified_by]), len(items))
        kept = [old.fields for old in items]
        kept[place : place + 1] = [item]
        self.fields[self.spelling(name)] = kept


def is_manifest(text: str) -> bool:
    """Tells a Kubernetes manifest from a Nomad job, which may have one inside a template."""
    if re.search(r'(?im)^[ \t\ufeff]*job[ \t]+[^\s:=]+[ \t]*\{|(?<!\\)"TaskGroups"\s*:', text):
        return False
    return re.search(r"""(?m)(^[ \t\ufeff-]*|[{,][ \t]*)["']?(apiVersion|kind)["']?[ \t]*:""", text) is not None


def not_json(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a JSON value")


def read(data: bytes, name: str = "Standard input") -> tuple[JobBlock, JobBlock]:
    """Returns the whole document, and the job in it."""
    if len(data) > LARGEST:
        raise BadJob(f"The job is larger than {LARGEST >> 20} MB.")
    if not data.strip():
        raise BadJob(f"{name} is empty, where a job's JSON was expected. {HINT}")
    try:
        # Fractions stay as they were written: a float would round them.
        fields = json.loads(data, parse_float=msgspec.Raw, parse_constant=not_json)
    except RecursionError:
        raise BadJob("The job is nested too deeply.") from None
    except ValueError as error:
        raise BadJob(f"{name} is not JSON ({error}). {HINT}") from None
    document = JobBlock(fields if isinstance(fields, dict) else {})
    job = document.block("Job") if document.get("Job", dict) else document
    if not job.blocks("TaskGroups"):
        raise BadJob(f"{name} is not a Nomad job: it has no TaskGroups. {HINT}")
    return document, job


def written(document: JobBlock) -> bytes:
    try:
        return msgspec.json.format(msgspec.json.encode(document.fields), indent=4)
    except RecursionError:
        raise BadJob("The job is nested too deeply.") from None
    except UnicodeError:
        raise BadJob("The job holds text that is not valid Unicode.") from None
