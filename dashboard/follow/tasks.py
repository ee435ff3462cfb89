import time

from celery import shared_task

from dashboard.follow import orphans


@shared_task
def end_orphans() -> None:
    orphans.end_orphans(time.time())


SCHEDULE = {end_orphans: 60}
