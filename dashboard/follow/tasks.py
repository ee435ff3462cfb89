import time

from celery import shared_task

from dashboard.follow import orphans, pushing

FINISH_EVERY = 10


@shared_task
def end_orphans() -> None:
    orphans.end_orphans(time.time())


@shared_task
def finish_pushes() -> None:
    pushing.finish_abandoned(FINISH_EVERY)
