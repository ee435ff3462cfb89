"""Decodes stream lines and list rows into the structs of `wire`, skipping and counting those that are malformed."""

from contextlib import suppress
from typing import TypeVar

import msgspec
from msgspec import Raw

from dashboard.sources.nomad.wire import Event, NomadNode, NomadObject

T = TypeVar("T")


class StreamLine(NomadObject):
    Events: list[Event] | None = None


class RawLine(NomadObject):
    Events: list[Raw]


decode_line, decode_node = msgspec.json.Decoder(StreamLine).decode, msgspec.json.Decoder(NomadNode).decode
MALFORMED = (msgspec.DecodeError, UnicodeError, RecursionError)


def parse_line(line: bytes) -> tuple[list[Event], int]:
    """Returns a line's events and the number that were malformed. One bad event does not lose the others."""
    try:
        events = decode_line(line).Events
    except MALFORMED:
        try:
            return parse_each(msgspec.json.decode(line, type=RawLine).Events, Event)
        except MALFORMED:
            return [], int(bool(line.strip()))
    # `{}` is the heartbeat. Any other object without events counts as malformed.
    return events or [], int(events is None and b'"' in line)


def parse_each(rows: list[Raw], kind: type[T]) -> tuple[list[T], int]:
    """Returns the rows that can be decoded, and the number that cannot."""
    parsed = []
    for row in rows:
        with suppress(*MALFORMED):
            parsed.append(msgspec.json.decode(row, type=kind))
    return parsed, len(rows) - len(parsed)
