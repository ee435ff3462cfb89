"""Shows a log as a terminal would have left it: in colour, and with each progress bar at its last state."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from django.utils.html import escape, format_html
from django.utils.safestring import SafeString, mark_safe

STYLE = re.compile(r"\x1b\[([0-9;:]{0,100})m")
# Titles and links, cursor movements, other escapes, and characters that are unseen or turn the text round.
NOISE = re.compile(
    r"\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)?|\x1b\[[0-?]*[ -/]*[@-~]?|\x1b[ -/]*[0-~]?"
    r"|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
)
WEIGHTS = {1: "bold", 2: "faint", 22: ""}
CUBE = (0, 95, 135, 175, 215, 255)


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
    pen, html = TextStyle(), []
    for line in log.split("\n"):
        shown: list[str] = []
        for stroke in line.split("\r"):
            drawn = []
            for place, part in enumerate(STYLE.split(stroke)):
                if place % 2:
                    pen = changed(pen, part)
                elif text := NOISE.sub("", part):
                    drawn.append(pen.write(text))
            shown = drawn or shown
        html.append("".join(shown))
    return mark_safe("\n".join(html))


def changed(pen: TextStyle, parameters: str) -> TextStyle:
    # In the form with colons, an empty place before the red stands for the colour space.
    codes = (int(code or 0) for code in re.split("[;:]", parameters.replace("::", ":")))
    for code in codes:
        if code == 0:
            pen = TextStyle()
        elif code in WEIGHTS:
            pen = pen._replace(weight=WEIGHTS[code])
        elif code in (3, 23):
            pen = pen._replace(slant="italic" if code == 3 else "")
        elif code in (4, 24):
            pen = pen._replace(line="underline" if code == 4 else "")
        elif 30 <= code <= 37 or 90 <= code <= 97:
            pen = pen._replace(colour=numbered(code % 10))
        elif code in (38, 39):
            pen = pen._replace(colour=extended(codes) if code == 38 else "")
        elif code in (48, 58):
            extended(codes)
    return pen


def extended(codes: Iterator[int]) -> str:
    if next(codes, 0) == 2:
        return rgb(next(codes, 0), next(codes, 0), next(codes, 0))
    return numbered(next(codes, 7))


def numbered(number: int) -> str:
    if number < 16:
        return f"var(--ansi-{number % 8})"
    if number < 232:
        return rgb(*(CUBE[(number - 16) // step % 6] for step in (36, 6, 1)))
    return rgb(*[8 + 10 * (number - 232)] * 3)


def rgb(*parts: int) -> str:
    """Lightened, since the log's background is always dark."""
    return "#" + "".join(f"{96 + min(part, 255) * 159 // 255:02x}" for part in parts)
