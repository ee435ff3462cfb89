from celery import shared_task

from dashboard.ledger import autoscaling, deletion

DELETE_EVERY = 10


@shared_task
def continue_deletions() -> None:
    deletion.continue_deletions(DELETE_EVERY)


@shared_task
def review_autoscaled_waits() -> None:
    autoscaling.expire()
