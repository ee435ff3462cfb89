"""Reads a request's body: JSON Lines, a JSON array, or one object."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from itertools import count, islice

import msgspec

from dashboard.sources.pushed import wire
from dashboard.sources.pushed.events import Push
from dashboard.sources.pushed.wire import BadField, RawEvent

MOST_EVENTS = 10_000
LARGEST_BODY = 16 * 1024 * 1024
LINE = re.compile(rb"\s*+([^\r\n]*)")
OPENS_OVER_LINES = re.compile(rb"\s*+(\{)[ \t]*+[\r\n]")
UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)
EVENT_DECODER = msgspec.json.Decoder(RawEvent)


class BodyOverLimit(Exception):
    """The body is past a limit, and the message says which."""


class TooMany(BodyOverLimit):
    def __str__(self) -> str:
        return f"The body holds more than {MOST_EVENTS:,} events. Send them in several requests."


class BadEvent(Exception):
    """An event is invalid. `line` counts from 1. For an event in an array it is the event's position."""

    def __init__(self, line: int, bad_field: BadField, *, in_array: bool = False) -> None:
        place = f"event {line} of the array" if in_array else f"line {line}"
        field = f", field {bad_field.field}" if bad_field.field else ""
        super().__init__(f"In {place}{field}: {bad_field.problem}. Nothing was stored.")
        self.line, self.field = line, bad_field.field or None


def parse(body: bytes, now: float) -> Push:
    body = body.removeprefix(BOM_UTF8)
    return from_array(body, now) if re.match(rb"\s*+\[", body) else from_lines(body, now)


def from_lines(body: bytes, now: float) -> Push:
    push, lines = Push(), list(islice(lines_of(body), MOST_EVENTS + 1))
    if len(lines) > MOST_EVENTS:
        raise TooMany
    for offset, line in lines:
        try:
            wire.add(push, EVENT_DECODER.decode(line), now)
        except UNREADABLE as error:
            raise BadEvent(line_at(body, offset + byte_of(error)), bad_field_of(error)) from None
        except BadField as bad_field:
            raise BadEvent(line_at(body, offset), bad_field) from None
    return push


def lines_of(body: bytes) -> Iterator[tuple[int, bytes]]:
    if opening := OPENS_OVER_LINES.match(body):
        return iter([(opening.start(1), body[opening.start(1) :])])
    return ((found.start(1), line) for found in LINE.finditer(body) if (line := found[1]))


def from_array(body: bytes, now: float) -> Push:
    try:
        events = decode_array(body)
    except UNREADABLE as error:
        if index := re.search(r"`\$\[(\d+)\]", str(error)):
            raise BadEvent(int(index[1]) + 1, bad_field_of(error), in_array=True) from None
        raise BadEvent(line_at(body, byte_of(error)), bad_field_of(error)) from None
    push = Push()
    for position, event in enumerate(events, 1):
        try:
            wire.add(push, event, now)
        except BadField as bad_field:
            raise BadEvent(position, bad_field, in_array=True) from None
    return push


def decode_array(body: bytes) -> Sequence[RawEvent]:
    """Decodes an array, and stops at the first event too many.

    msgspec's own `max_length` is checked only once all are in memory.
    """
    positions = count(1)

    class CountedEvent(RawEvent):
        def __post_init__(self) -> None:
            if next(positions) > MOST_EVENTS:
                raise TooMany

    return msgspec.json.decode(body, type=list[CountedEvent])


def line_at(body: bytes, offset: int) -> int:
    return 1 + max(body.count(b"\n", 0, offset), body.count(b"\r", 0, offset))


def byte_of(error: Exception) -> int:
    found = re.search(r"\(byte (\d+)\)", str(error))
    return int(found[1]) if found else 0


def bad_field_of(error: Exception) -> BadField:
    """Turns a decoding error into a `BadField`. msgspec names the field only in its message."""
    if isinstance(error, RecursionError):
        return BadField("", "it is nested too deeply")
    if isinstance(error, UnicodeError):
        return BadField("", "it is not UTF-8")
    problem, _, path = str(error).partition(" - at ")
    if missing := re.search(r"missing required field `(\w+)`", problem):
        return BadField(missing[1], "it is missing")
    if isinstance(error, msgspec.ValidationError):
        field = re.search(r"\.(\w+)", path)
        return BadField(field[1] if field else "", problem[0].lower() + problem[1:].replace("`", ""))
    if "trailing characters" in problem:
        advice = "Put each event on one line of its own (curl needs --data-binary, jq needs -c)"
        return BadField("", f"something follows the end of the JSON value. {advice}")
    cause = re.sub(r"^JSON is malformed: | \(byte \d+\)$", "", problem)
    return BadField("", f"it is not JSON in UTF-8 ({cause.lower()})")
