import time

from celery import shared_task

from dashboard.ledger import autoscaling, deletion, overdue

DELETE_EVERY = 10


@shared_task
def continue_deletions() -> None:
    deletion.continue_deletions(DELETE_EVERY)


@shared_task
def review_autoscaled_waits() -> None:
    autoscaling.expire()


@shared_task
def mark_overdue_waits() -> None:
    overdue.mark_overdue(time.time())
