import html
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dashboard.web.ansi import coloured

SPANS = re.compile(r'<span class="[a-z ]*" style="--ink:(?:inherit|var\(--ansi-[0-7]\)|#[0-9a-f]{6})">|</span>')


@pytest.mark.parametrize(
    ("log", "shown"),
    [
        ("one\r\ntwo\r\n", "one\ntwo\n"),
        ("10%\r50%\r\x1b[K100%\r\x1b[K\ndone", "100%\ndone"),
        ("\x1b]0;title\x07\x1b]8;;http://x\x1b\\link\x1b]8;;\x1b\\", "link"),
        ("\x1b[2J\x1b[?25la\x1b(B\x08\u202eb\tc\x1b[3", "ab\tc"),
        ("\x1b]never ended\nnext line", "\nnext line"),
        ("\x1b[8;30;40mnot hidden", "not hidden"),
        ("<script>&amp;\x1b[1m<b>", "<script>&amp;<b>"),
        ("\x1b[" + "9" * 9000 + "mx", "x"),
    ],
)
def test_a_log_reads_as_a_terminal_would_have_left_it(log, shown):
    assert html.unescape(SPANS.sub("", coloured(log))) == shown


@pytest.mark.parametrize(
    ("codes", "classes", "ink"),
    [
        ("1;31", "bold", "var(--ansi-1)"),
        ("92;4", "underline", "var(--ansi-2)"),
        ("38;5;196", "", "#ff6060"),
        ("38;2;0;255;999", "", "#60ffff"),
        ("38:2::0:255:0", "", "#60ff60"),
        ("3;48;2;1;4;31", "italic", "inherit"),
    ],
)
def test_a_style_lasts_across_lines_until_it_is_reset(codes, classes, ink):
    span = f'<span class="{classes}" style="--ink:{ink}">'
    assert coloured(f"\x1b[{codes}ma\nb\x1b[mc") == f"{span}a</span>\n{span}b</span>c"


@given(st.lists(st.sampled_from([*'\x1b[];:m<>"\r\n\x07', "\x1b[", "38", "5", "2", "300"])).map("".join))
def test_any_log_gives_only_text_and_spans(log):
    assert not set(SPANS.sub("", coloured(log))) & set('<>"\x1b\r\x07')
