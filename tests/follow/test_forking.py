"""The second process of an import. Each case runs in a process of its own, because the test's has threads."""

PROGRAM = """
import os
from dashboard.follow.forking import forked

def work(number):
    if number == 2:
        {}
    print(number, flush=True)

try:
    with forked(work) as call:
        for number in range({}):
            call(number)
except Exception as error:
    print(type(error).__name__)
"""


def test_calls_run_in_order_and_an_error_in_the_last_is_not_lost(product):
    assert product.python(PROGRAM.format("raise KeyError", 3)).split() == ["0", "1", "KeyError"]


def test_a_process_that_dies_is_an_error(product):
    assert product.python(PROGRAM.format("os._exit(1)", 9)).split() == ["0", "1", "ChildProcessError"]
