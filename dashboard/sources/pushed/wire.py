"""Validates an event as it was sent, and turns it into one of the types in `events`."""

from collections.abc import Collection
from datetime import datetime
from hashlib import blake2b

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType

from dashboard.facts import LOG_TAIL_BYTES, Outcome, Reason, WorkKey
from dashboard.sources.pushed import optional_fields
from dashboard.sources.pushed.events import DetailedWaiting, Ended, NodeSeen, Placed, Push, Started, Waiting, WorkEnded
from dashboard.wording import clipped, clock_time, listed

TYPES = ("node.seen", "work.waiting", "allocation.placed", "allocation.started", "allocation.ended", "work.ended")
STATES = ("ready", "draining", "down")
OUTCOMES = ("succeeded", "failed", "cancelled")
REASONS = tuple(reason.value for reason in Reason)
LONGEST_NAME = 255
LONGEST_TEXT = 10_000
LARGEST_COUNT = 1_000_000
LARGEST_EXIT_CODE = 2**32 - 1  # Exit codes are unsigned on Windows.
EARLIEST = 946_684_800  # This is the start of the year 2000.
FURTHEST_AHEAD = 86_400


class BadField(Exception):
    def __init__(self, field: str, problem: str) -> None:
        self.field, self.problem = field, problem


class RawEvent(Struct, gc=False):
    """This is an event before validation.

    Other fields are ignored. Null stands for a field left out, except that it lifts a node's cap.
    """

    type: str
    time: float | str
    namespace: str | None = None
    job: str | None = None
    name: str | int | None = None
    allocation: str | int | None = None
    node: str | None = None
    pool: str | None = None
    state: str | None = None
    max_starting: int | float | UnsetType | None = UNSET
    max_active: int | float | UnsetType | None = UNSET
    reason: str | None = None
    detail: str | None = None
    count: int | float | None = None
    outcome: str | None = None
    exit_code: int | float | None = None
    message: str | None = None
    log: str | None = None
    # Earlier releases ignored these, so a value that cannot be read is still ignored.
    cpu: Raw = Raw()
    memory: Raw = Raw()
    priority: Raw = Raw()
    url: Raw = Raw()


def add(push: Push, sent: RawEvent, now: float) -> None:
    kind, time = choice("type", sent.type, TYPES), parse_time(sent.time, now)
    if kind == "node.seen":
        push.nodes.append(seen(sent, time))
        return
    namespace = text("namespace", sent.namespace, LONGEST_NAME) or "default"
    work = WorkKey(namespace, name("job", sent.job), name("name", sent.name))
    if kind == "work.ended":
        push.works.append(WorkEnded(work, time))
    elif kind == "work.waiting":
        count = 1 if sent.count is None else number("count", sent.count, 0, LARGEST_COUNT)
        reason = Reason(choice("reason", sent.reason or Reason.CAPACITY, REASONS))
        pool, detail = text("pool", sent.pool, LONGEST_NAME), text("detail", sent.detail, LONGEST_TEXT)
        stated = work, time, count, reason, pool, detail
        details = optional_fields.work_details(sent.cpu, sent.memory, sent.priority, sent.url)
        push.works.append(DetailedWaiting(*stated, details) if details else Waiting(*stated))
    else:
        common = work, time, name("allocation", sent.allocation), name("node", sent.node)
        if kind == "allocation.ended":
            outcome = Outcome(choice("outcome", sent.outcome, OUTCOMES))
            code = None if sent.exit_code is None else number("exit_code", sent.exit_code, -(2**31), LARGEST_EXIT_CODE)
            message, log = text("message", sent.message, LONGEST_TEXT), log_name(push, sent.log or "", outcome)
            push.works.append(Ended(*common, outcome, code, message, log))
        else:
            push.works.append(Placed(*common) if kind == "allocation.placed" else Started(*common))


def seen(sent: RawEvent, time: float) -> NodeSeen:
    caps = cap("max_starting", sent.max_starting), cap("max_active", sent.max_active)
    pool = UNSET if sent.pool is None else text("pool", sent.pool, LONGEST_NAME)
    state = choice("state", sent.state, STATES) if sent.state else UNSET
    size = optional_fields.amount(sent.cpu), optional_fields.amount(sent.memory)
    return NodeSeen(name("node", sent.node), time, pool, state, *caps, *size)


def cap(field: str, value: float | UnsetType | None) -> int | UnsetType | None:
    return value if value is UNSET or value is None else number(field, value, 0, LARGEST_COUNT)


def log_name(push: Push, log: str, outcome: Outcome) -> str:
    refuse_nul("log", log)
    if not log or outcome != Outcome.FAILED:
        return ""
    tail = log[-LOG_TAIL_BYTES:].encode()[-LOG_TAIL_BYTES:]
    digest = blake2b(tail, digest_size=8).hexdigest()
    push.logs[digest] = tail.decode(errors="ignore")  # The cut may fall inside a character.
    return digest


def parse_time(value: float | str, now: float) -> float:
    if isinstance(value, str):
        try:
            parsed = msgspec.convert(value.strip(), datetime, strict=False)
        except msgspec.ValidationError:
            problem = f"{quoted(value)} is neither RFC 3339, such as 2030-01-31T09:30:00Z, nor Unix seconds"
            raise BadField("time", problem) from None
        if parsed.tzinfo is None:
            raise BadField("time", f"{quoted(value)} has no time zone: end it with Z or an offset such as +01:00")
        value = parsed.timestamp()
    if value < EARLIEST:
        raise BadField("time", "it is before the year 2000")
    if value > now + FURTHEST_AHEAD:
        hint = " (Unix times are in seconds, not milliseconds)" if value > EARLIEST * 1000 else ""
        raise BadField("time", f"it is more than a day ahead of whywait's clock, which reads {clock_time(now)}{hint}")
    return round(value, 6)


def name(field: str, value: str | int | None) -> str:
    if found := text(field, None if value is None else str(value), LONGEST_NAME):
        return found
    raise BadField(field, "it is missing" if value is None else "it is empty")


def text(field: str, value: str | None, longest: int) -> str:
    if not value:
        return ""
    if len(value) > longest:
        raise BadField(field, f"it is longer than {longest:,} characters")
    refuse_nul(field, value)
    return value.strip()


def refuse_nul(field: str, value: str) -> None:
    if "\0" in value:
        raise BadField(field, "it contains a NUL character")


def choice(field: str, value: str | None, choices: Collection[str]) -> str:
    chosen = name(field, value).lower()
    if chosen not in choices:
        raise BadField(field, f"{quoted(chosen)} is not one of {listed(choices, len(choices), 'or')}")
    return chosen


def number(field: str, value: float, least: int, most: int) -> int:
    if not least <= value <= most or value % 1:
        raise BadField(field, f"it must be a whole number from {least:,} to {most:,}")
    return int(value)


def quoted(value: str) -> str:
    return repr(clipped(value, 60))
