"""Parses the boost that a task asks for in its `meta`."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from dashboard.wording import clipped

FACTOR_KEY = "whywait_boost_factor"
DURATION_KEY = "whywait_boost_duration"
NUMBER = r"[0-9]{1,6}(?:\.[0-9]{1,6})?"
SPAN = rf"({NUMBER}) *(ms|sec|s|min|m|h) *"
UNITS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}


class InvalidBoostRequest(Exception):
    pass


class CpuSize(NamedTuple):
    factor: float
    seconds: float


class BoostableTask(NamedTuple):
    allocation: str
    name: str

    def __str__(self) -> str:
        return f"task {self.name} of allocation {self.allocation[:8]}"


class BoostRequest(NamedTuple):
    namespace: str
    job: str
    group: str
    in_docker: bool
    size: CpuSize


def size_in(meta: Mapping[str, str]) -> CpuSize | None:
    """Returns the boost asked for, or None. A factor of 1 lets a task opt out of its group's boost."""
    stated = {key.strip().lower().replace(".", "_"): value.strip().lower() for key, value in meta.items()}
    factor, duration = stated.get(FACTOR_KEY), stated.get(DURATION_KEY)
    if not factor and not duration:
        return None
    if not factor or not duration:
        raise InvalidBoostRequest(f"a boost needs both {FACTOR_KEY} and {DURATION_KEY}")
    size = CpuSize(factor_of(factor), seconds_of(duration))
    return size if size.factor > 1 and size.seconds else None


def factor_of(text: str) -> float:
    found = re.fullmatch(rf"({NUMBER}) *[x\N{{MULTIPLICATION SIGN}}]?", text)
    if not found or float(found[1]) < 1:
        raise InvalidBoostRequest(f"{FACTOR_KEY} must be 1 or more, as in 4 or 2.5, not {clipped(text, 40)!r}")
    return float(found[1])


def seconds_of(text: str) -> float:
    if re.fullmatch(NUMBER, text):
        return float(text)
    if not re.fullmatch(f"(?:{SPAN}){{1,4}}", text):
        raise InvalidBoostRequest(f"{DURATION_KEY} must be a time, as in 30s or 1m30s, not {clipped(text, 40)!r}")
    return sum(float(number) * UNITS[unit] for number, unit in re.findall(SPAN, text))
