from celery import shared_task

from dashboard.limits import upkeep


@shared_task
def lapse_overdue() -> None:
    upkeep.lapse_overdue()


SCHEDULE = {lapse_overdue: 5}
