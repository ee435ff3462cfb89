"""The examples in docs/events.md, run as a reader would run them."""

import re
import shlex
import subprocess

import httpx

from tests.support.product import COMMAND
from tests.support.programs import ROOT, program


def test_the_examples_print_what_the_page_says_and_leave_a_wait_on_the_screen(product):
    program("curl")
    blocks = re.findall(r"^```(sh|text)\n(.*?)^```", (ROOT / "docs/events.md").read_text(), re.DOTALL | re.MULTILINE)
    script = "".join(text for kind, text in blocks if kind == "sh")
    printed = [text.strip() for kind, text in blocks if kind == "text"]
    product.start()

    whywait = f'whywait() {{ {shlex.join(COMMAND)} "$@"; }}\n'
    done = subprocess.run(["sh", "-ec", whywait + script], env=product.env, capture_output=True, text=True, timeout=200)

    assert (done.returncode, done.stderr) == (0, "")
    assert re.search(".*".join(map(re.escape, printed)), done.stdout, re.DOTALL), done.stdout
    assert [(wait["job"], wait["count"]) for wait in product.rows("waits", open="true")] == [("shop/unit", 1)]
    assert [failure["exit_code"] for failure in product.rows("failures")] == [1]
    assert sorted(row["outcome"] for row in product.rows("allocations")) == ["failed", "succeeded"]
    home = httpx.get(product.url, cookies={"whywait_session": product.cookie}, timeout=60)
    assert "both Linux runners are busy" in home.text
