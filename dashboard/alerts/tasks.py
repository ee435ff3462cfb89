import time

from celery import shared_task

from dashboard.alerts import dispatcher, evaluation, keep_alive
from dashboard.common.overlap import skip_if_running

# After an evaluation, the next waits this many times as long as it took, up to this many seconds.
PAUSE_FACTOR, LONGEST_PAUSE = 4, 5
paused_until = 0.0


@shared_task
def check_alerts() -> None:
    """Evaluates the rules, and then starts sending whatever is in the outbox, even if the evaluation failed."""
    try:
        evaluate_unless_paused()
    finally:
        dispatcher.wake()


@skip_if_running
def evaluate_unless_paused() -> None:
    """Pauses after each evaluation, so that slow rules leave CPU time for the rest of the process."""
    global paused_until
    began = time.monotonic()
    if began < paused_until:
        return
    try:
        evaluation.evaluate()
        keep_alive.queue_due()
    finally:
        paused_until = time.monotonic() + min(PAUSE_FACTOR * (time.monotonic() - began), LONGEST_PAUSE)
