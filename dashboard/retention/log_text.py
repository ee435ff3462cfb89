"""Separates a log's text from its control codes."""

import re

# This matches titles and links, cursor movements, other escapes, and invisible or bidirectional control characters.
UNPRINTABLE = re.compile(
    r"\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)?|\x1b\[[0-?]*[ -/]*[@-~]?|\x1b[ -/]*[0-~]?"
    r"|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
)


def folded(text: str) -> str:
    return UNPRINTABLE.sub("", text).casefold()


def searchable_copy(log: str) -> str | None:
    """Returns the text to search, or None if the log itself will do. Every database ignores the case of ASCII."""
    copy = folded(log)
    return None if copy.encode() == log.encode().lower() else copy
