from celery import shared_task

from dashboard.ledger import deletion

DELETE_EVERY = 10


@shared_task
def continue_deletions() -> None:
    deletion.continue_deletions(DELETE_EVERY)
