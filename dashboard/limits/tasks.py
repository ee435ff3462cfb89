from celery import shared_task

from dashboard.common.overlap import skip_if_running
from dashboard.limits import builds_behind, reconcile, stuck_lines, work_behind


@shared_task
def lapse_overdue() -> None:
    """Ends the gate's overdue places, grants and starts, even while nobody asks it."""
    reconcile.lapse_overdue()


@shared_task
@skip_if_running
def review_stuck_lines() -> None:
    stuck_lines.review_all()
    builds_behind.review_all()
    work_behind.review_all()
