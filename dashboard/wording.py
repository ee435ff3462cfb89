"""Formats numbers, lists and times for use in sentences."""

import re
from collections.abc import Collection
from datetime import UTC, datetime
from itertools import islice, pairwise

UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))
CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def listed(items: Collection[str], most: int = 3, joint: str = "and", *, total: int = 0) -> str:
    """Returns `a, b and c`, or `a, b, c and 4 more`. A caller that passes only the first items gives their `total`."""
    shown = list(islice(items, most))
    if more := max(total, len(items)) - len(shown):
        shown.append(f"{more:,} more")
    if len(shown) < 2:
        return "".join(shown)
    return f"{', '.join(shown[:-1])} {joint} {shown[-1]}"


def clipped(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def duration(seconds: float) -> str:
    """Returns a duration in its two largest units, as in `2 h 5 min`."""
    whole = max(int(seconds), 0)
    for (unit, size), (small_unit, small_size) in pairwise(UNITS):
        if whole >= size:
            rest = whole % size // small_size
            return f"{whole // size} {unit} {rest} {small_unit}" if rest else f"{whole // size} {unit}"
    return f"{whole} s"


def precise(seconds: float | None) -> str:
    if seconds is None:
        return "\N{EN DASH}"
    return f"{round(seconds, 2 if seconds < 1 else 1):g} s" if seconds < 59.95 else duration(round(seconds))


def hours(seconds: float) -> str:
    """Formats time that is summed over copies, for which days would mislead."""
    return precise(seconds) if seconds < 3600 else f"{seconds / 3600:,.1f} h"


def roughly(seconds: float) -> str:
    """Returns a duration with no more precision than an estimate has, as in `40 s`, `4 min` or `2 h 10 min`."""
    steps = (20, 1), (120, 5), (3600, 60), (5 * 3600, 600), (3 * 86400, 3600)
    step = next((step for below, step in steps if seconds < below), 86400)
    return duration(max(round(seconds / step), 1) * step)


def estimate_notes(ahead: int | None, basis: str, scored: int, within_p90: float | None) -> str:
    """Returns the sentences that follow an estimate's times."""
    place = f"{counted(ahead, 'copy is', 'copies are')} ahead." if ahead else "It is next." if ahead == 0 else ""
    record = ""
    if within_p90 is not None:
        record = f"The later time held for {within_p90:.0%} of the last {counted(scored, 'estimate')}."
    return " ".join(filter(None, (place, basis, record)))


def clock_time(time: float) -> str:
    """Formats a time in UTC. Pages recognise this format and show it in the reader's time zone."""
    return datetime.fromtimestamp(time, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


def printable(text: str) -> str:
    """Replaces control characters, so that untrusted text cannot move the cursor or recolour a terminal."""
    return CONTROLS.sub(" ", text)
