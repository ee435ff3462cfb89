"""Renders a log as a terminal would show it: in colour, and with each progress bar at its last state."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from django.utils.html import escape, format_html
from django.utils.safestring import SafeString, mark_safe

from dashboard.retention.log_text import UNPRINTABLE

STYLE = re.compile(r"\x1b\[([0-9;:]{0,100})m")
WEIGHTS = {1: "bold", 2: "faint", 22: ""}
CUBE_LEVELS = (0, 95, 135, 175, 215, 255)


class TextStyle(NamedTuple):
    """Backgrounds are left out, and the sixteen named colours come from the style sheet, so that text stays legible."""

    colour: str = ""
    weight: str = ""
    slant: str = ""
    line: str = ""

    def write(self, text: str) -> str:
        if self == TextStyle():
            return escape(text)
        classes = " ".join(filter(None, (self.weight, self.slant, self.line)))
        return format_html('<span class="{}" style="--ink:{}">{}</span>', classes, self.colour or "inherit", text)


def coloured(log: str) -> SafeString:
    style, html = TextStyle(), []
    for line in log.split("\n"):
        shown: list[str] = []
        for segment in line.split("\r"):
            drawn = []
            for index, part in enumerate(STYLE.split(segment)):
                if index % 2:
                    style = apply_codes(style, part)
                elif text := UNPRINTABLE.sub("", part):
                    drawn.append(style.write(text))
            shown = drawn or shown
        html.append("".join(shown))
    return mark_safe("\n".join(html))


def apply_codes(style: TextStyle, parameters: str) -> TextStyle:
    # In the form with colons, an empty field before the red value stands for the colour space.
    codes = (int(code or 0) for code in re.split("[;:]", parameters.replace("::", ":")))
    for code in codes:
        if code == 0:
            style = TextStyle()
        elif code in WEIGHTS:
            style = style._replace(weight=WEIGHTS[code])
        elif code in (3, 23):
            style = style._replace(slant="italic" if code == 3 else "")
        elif code in (4, 24):
            style = style._replace(line="underline" if code == 4 else "")
        elif 30 <= code <= 37 or 90 <= code <= 97:
            style = style._replace(colour=palette_colour(code % 10))
        elif code in (38, 39):
            style = style._replace(colour=extended_colour(codes) if code == 38 else "")
        elif code in (48, 58):
            extended_colour(codes)
    return style


def extended_colour(codes: Iterator[int]) -> str:
    if next(codes, 0) == 2:
        return rgb(next(codes, 0), next(codes, 0), next(codes, 0))
    return palette_colour(next(codes, 7))


def palette_colour(number: int) -> str:
    if number < 16:
        return f"var(--ansi-{number % 8})"
    if number < 232:
        return rgb(*(CUBE_LEVELS[(number - 16) // step % 6] for step in (36, 6, 1)))
    return rgb(*[8 + 10 * (number - 232)] * 3)


def rgb(*parts: int) -> str:
    """Returns a CSS colour, which is lightened because the log's background is always dark."""
    return "#" + "".join(f"{96 + min(part, 255) * 159 // 255:02x}" for part in parts)
