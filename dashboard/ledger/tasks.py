from celery import shared_task

from dashboard.ledger import deletion

EVERY = 10


@shared_task
def continue_deletions() -> None:
    deletion.continue_deletions(EVERY)


SCHEDULE = {continue_deletions: EVERY}
