"""Decides where and when a replay runs, so that it never holds up the gate."""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Generator, Iterator
from contextlib import suppress

from django.db import connection

from dashboard.ledger.models import NodeRecord
from dashboard.whatif.comparison import compare
from dashboard.whatif.past import allocations_in
from dashboard.whatif.questions import MOST_ALLOCATIONS, Comparison, Question, ReplayProgress, Unanswerable

AT_ONCE = 2
SMALL = 500  # A replay of so few allocations and nodes costs no more than a page does, and needs no process.
turns = threading.BoundedSemaphore(AT_ONCE)


class ReplayUnavailable(Exception):
    """The same question may be answered later."""


class ReplaysBusy(ReplayUnavailable):
    pass


def size_of_window(question: Question) -> int:
    size = sum(part[: MOST_ALLOCATIONS + 1].count() for part in allocations_in(question))
    if size > MOST_ALLOCATIONS:
        raise Unanswerable(
            "since", f"A replay takes at most {MOST_ALLOCATIONS:,} allocations. Choose a shorter window."
        )
    return size


def replay_steps(question: Question, patience: float) -> Generator[ReplayProgress | Comparison, None, None]:
    """Yields progress and then the answer, after waiting up to `patience` seconds for a turn. Closing it stops it."""
    size = size_of_window(question)
    small = size + NodeRecord.objects.filter(source=question.source)[:SMALL].count() < SMALL
    if not small:
        connection.close()  # The worker has its own, and this one would sit idle until the answer came.
    if not turns.acquire(timeout=patience):
        raise ReplaysBusy("Other replays are running. Try again shortly.")
    try:
        for step in outcome(question, size) if small else from_worker(question, size):
            if isinstance(step, Unanswerable):
                raise step
            yield step
    finally:
        turns.release()


def answer(question: Question, patience: float) -> Comparison:
    *_, last = replay_steps(question, patience)
    assert isinstance(last, Comparison)
    return last


def outcome(question: Question, size: int) -> Iterator[ReplayProgress | Comparison | Unanswerable]:
    try:
        yield from compare(question, size)
    except Unanswerable as refusal:
        yield refusal


def from_worker(question: Question, size: int) -> Iterator[ReplayProgress | Comparison | Unanswerable]:
    """In `whywait up`, Celery's worker is a thread that shares the GIL with the gate, so a new process is used."""
    command = [sys.executable, "-P", "-m", "dashboard.whatif.worker"]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        assert worker.stdin
        assert worker.stdout
        try:
            with suppress(BrokenPipeError), worker.stdin:
                pickle.dump((outcome, (question, size)), worker.stdin)
            while isinstance(step := pickle.load(worker.stdout), ReplayProgress):
                yield step
        except (EOFError, pickle.UnpicklingError):
            raise ReplayUnavailable("The replay ended unexpectedly. whywait's log may say why.") from None
        finally:
            worker.kill()
    yield step
