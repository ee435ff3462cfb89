import threading
import time

from celery import shared_task

from dashboard.alerts import dispatcher, evaluation

REST, LONGEST_REST = 4, 5  # After an evaluation: so many times as long as it took, up to so many seconds.
evaluating = threading.Lock()
rested_at = 0.0


@shared_task
def check_alerts() -> None:
    """Finds all its work in the database, so a run that Redis loses is made up for by the next."""
    global rested_at
    try:
        if time.monotonic() >= rested_at and evaluating.acquire(blocking=False):
            began = time.monotonic()
            try:
                evaluation.evaluate()
            finally:
                rested_at = time.monotonic() + min(REST * (time.monotonic() - began), LONGEST_REST)
                evaluating.release()
    finally:
        dispatcher.wake()


SCHEDULE = {check_alerts: 3}
