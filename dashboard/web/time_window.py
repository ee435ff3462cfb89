"""Reads the window of time that a page's URL asks for. `parts/time_control.html` shows it, given as `time_window`."""

import re
from collections.abc import Mapping
from typing import Any

from django import forms

from dashboard.common.moments import FORMATS, read_moment
from dashboard.wording import UNITS, clipped

RELATIVE = re.compile(r"now(?:-([0-9]{1,5})(s|min|h|d))?")
PRESETS = {"now-1h": "Last hour", "now-6h": "6 hours", "now-1d": "Day", "now-7d": "Week", "now-30d": "30 days"}


def seconds_ago(text: str) -> int | None:
    """Reads a time such as `now-6h`, which keeps a live page's window moving."""
    found = RELATIVE.fullmatch(text)
    return int(found[1] or 0) * dict(UNITS)[found[2] or "s"] if found else None


class TimeWindowForm(forms.Form):
    """Either end may be left out. The page decides what that means."""

    since = forms.CharField(required=False)
    until = forms.CharField(required=False)
    presets = PRESETS

    def __init__(self, query: Mapping[str, Any], now: float) -> None:
        """`now` is the time by the sources' clock, which stands still for an import."""
        super().__init__(query)
        self.now = now

    def clean_since(self) -> float | None:
        return self.read("since", "start")

    def clean_until(self) -> float | None:
        return self.read("until", "end")

    def read(self, name: str, end: str) -> float | None:
        if not (text := self.cleaned_data[name]):
            return None
        if (ago := seconds_ago(text)) is not None:
            return max(self.now - ago, 0)
        if (time := read_moment(text)) is None:
            message = f"The window's {end}, “{clipped(text, 60)}”, cannot be read. {FORMATS}"
            raise forms.ValidationError(message)
        return time

    def clean(self) -> None:
        since, until = self.cleaned_data.get("since"), self.cleaned_data.get("until")
        if since is not None and until is not None and since > until:
            raise forms.ValidationError("The window ends before it starts. Swap its two times.")

    @property
    def problems(self) -> list[str]:
        return [str(message) for messages in self.errors.values() for message in messages]

    @property
    def bounds(self) -> dict[str, float]:
        """Returns those of `since` and `until` that are given and can be read, as Unix seconds."""
        self.is_valid()
        return {name: time for name, time in self.cleaned_data.items() if time is not None}
