"""Runs one generator in a process of its own. It reads the call from standard input, and writes back each item."""

import gc
import os
import pickle
import signal
import sys

import django

NICENESS = 5


def main() -> None:
    os.nice(NICENESS)
    # If the server goes away, this process ends quietly when it next reports progress.
    for number in signal.SIGPIPE, signal.SIGINT:
        signal.signal(number, signal.SIG_DFL)
    gc.disable()
    django.setup()
    function, arguments = pickle.load(sys.stdin.buffer)
    for item in function(*arguments):
        pickle.dump(item, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
