"""Decides whether another try can be expected to help, from how the last tries ended."""

from typing import NamedTuple

from dashboard.facts import Verdict

SHORT_RUN = 600  # A try that lasted longer than this many seconds shows that the tries before it were got over.


class Repeats(NamedTuple):
    times: int  # This many tries in a row failed.
    alike: int  # This many of the last of them are known to have failed in the same way.

    @property
    def verdict(self) -> Verdict:
        if self.alike >= 3 or self.times >= 4:
            return Verdict.NEEDS_ACTION
        return Verdict.UNKNOWN if self.times >= 2 else Verdict.CLEARS

    @property
    def sentence(self) -> str:
        """Returns a sentence, with a space before it, or nothing after a single failure."""
        if self.times < 2:
            return ""
        return f" It has failed {'the same way ' if self.alike == self.times else ''}{self.times} times in a row."
