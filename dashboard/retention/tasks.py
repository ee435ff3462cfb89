import threading

from celery import shared_task

from dashboard.retention import sweeping

under_way = threading.Lock()


@shared_task
def sweep() -> None:
    # Overlapping is safe, but long sweeps would pile up until they had all the worker's threads.
    if under_way.acquire(blocking=False):
        try:
            sweeping.sweep()
        finally:
            under_way.release()


SCHEDULE = {sweep: 30}
