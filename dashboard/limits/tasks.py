from celery import shared_task

from dashboard.limits import reconcile


@shared_task
def lapse_overdue() -> None:
    reconcile.lapse_overdue()
