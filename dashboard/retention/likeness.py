"""Decides which failures are alike, so that a crash loop takes one row and different causes never share one."""

import re
from collections.abc import Iterator
from hashlib import blake2b
from typing import Any

import msgspec

UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
WORDS = re.compile(r"\w+")
HEXADECIMAL = re.compile(r"[0-9a-f]{4,}", re.IGNORECASE)
NUMBERED_NAME = re.compile(r"([^\W\d]+)[0-9]+")  # Examples are `runner12` and `eth0`.
ABBREVIATION = re.compile(r"[^\W\d][0-9]{1,2}[^\W\d]")  # Examples are `k8s` and `e2e`.
PART_OF_IDENTIFIER = re.compile(r"[^\W\d]*[0-9]{1,2}")  # Examples are in `S3_BUCKET` and `test_case_2`.
BEFORE_A_CODE = {"code", "status", "http", "error", "errno", "signal"}


def likeness_of(failure: Any) -> int:
    """Returns a hash that is the same for every failure of one crash loop. A migration passes its own kind of row."""
    work = failure.source_id, failure.namespace, failure.parent or failure.job, failure.task
    parts = *work, failure.exit_code, failure.signal, failure.out_of_memory, list(gist_of(failure.cause))
    return int.from_bytes(blake2b(msgspec.json.encode(parts), digest_size=7).digest())


def gist_of(cause: str) -> Iterator[str]:
    """Yields a cause's words without the ids, addresses, times and amounts, which change with each attempt."""
    previous = ""
    for word in WORDS.findall(UUID.sub(" ", cause)):
        if previous in BEFORE_A_CODE and word.isdigit() and len(word) <= 3:
            yield word
        else:
            yield from filter(None, (lasting(part, in_identifier="_" in word) for part in word.split("_")))
        previous = word.lower()


def lasting(part: str, *, in_identifier: bool) -> str:
    if part.isalpha():
        return part
    if HEXADECIMAL.fullmatch(part):
        return ""
    if ABBREVIATION.fullmatch(part) or (in_identifier and PART_OF_IDENTIFIER.fullmatch(part)):
        return part
    return found[1] if (found := NUMBERED_NAME.fullmatch(part)) else ""
