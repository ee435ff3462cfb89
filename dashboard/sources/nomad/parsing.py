"""Decodes stream lines and list rows into the structs of `wire`, skipping and counting those that are malformed.

An object with an odd value in a field that it can do without is kept, and that field takes its default.
"""

from contextlib import suppress
from functools import cache
from types import UnionType
from typing import Any, TypeVar, cast, get_args, get_origin

import msgspec
from msgspec import Raw, Struct

from dashboard.sources.nomad.wire import Event, EventPayload, NomadNode, NomadObject

T = TypeVar("T")
# A default in place of one of these fields would give an object the wrong owner, state, age or order.
ESSENTIAL = {
    *("Namespace", "Status", "ClientStatus", "DesiredStatus", "Stop"),
    *("CreateTime", "ModifyTime", "Index", "CreateIndex", "ModifyIndex"),
}


class StreamLine(NomadObject):
    Events: list[Event] | None = None


class RawLine(NomadObject):
    Events: list[Raw]


decode_line = msgspec.json.Decoder(StreamLine).decode
MALFORMED = (msgspec.DecodeError, UnicodeError, RecursionError)
fields_of = cache(msgspec.structs.fields)


def decode(data: bytes | Raw, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.ValidationError as error:
        return cast(T, decode_in_parts(data, kind, error))


def decode_in_parts(data: bytes | Raw, kind: Any, error: msgspec.ValidationError) -> object:
    """Decodes the valid parts of a struct, list or mapping. It raises `error` if `kind` has no parts."""
    if get_origin(kind) is UnionType:
        kind = get_args(kind)[0]  # Every union in `wire` is a type or None.
    if get_origin(kind) is list:
        return parse_each(msgspec.json.decode(data, type=list[Raw]), get_args(kind)[0])[0]
    values = {}
    if get_origin(kind) is dict:
        key_kind, value_kind = get_args(kind)
        for key, part in msgspec.json.decode(data, type=dict[str, Raw]).items():
            with suppress(msgspec.ValidationError):
                values[msgspec.convert(key, key_kind)] = decode(part, value_kind)
        return values
    if not (isinstance(kind, type) and issubclass(kind, Struct)):
        raise error
    parts = msgspec.json.decode(data, type=dict[str, Raw])
    for field in fields_of(kind):
        if field.encode_name in parts:
            try:
                values[field.name] = decode(parts[field.encode_name], field.type)
            except msgspec.ValidationError:
                if field.required or field.name in ESSENTIAL or kind is EventPayload:
                    raise
        elif field.required:
            raise error
    return kind(**values)


def decode_node(data: Raw) -> NomadNode:
    return decode(data, NomadNode)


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
            parsed.append(decode(row, kind))
    return parsed, len(rows) - len(parsed)
