"""Lists every periodic Celery task with the seconds between its runs.

No task takes arguments. Each finds its work in the database, so the next run makes up for one that the broker loses.
"""

from celery import shared_task

from dashboard.alerts.tasks import check_alerts
from dashboard.common.overlap import skip_if_running
from dashboard.delays.tasks import measure_delays, rank_jobs
from dashboard.estimates.tasks import estimate_starts
from dashboard.follow.tasks import FINISH_EVERY, end_orphans, finish_pushes
from dashboard.ledger.tasks import DELETE_EVERY, continue_deletions, mark_overdue_waits, review_autoscaled_waits
from dashboard.limits.tasks import lapse_overdue, review_stuck_lines
from dashboard.site.expiry import sweep
from dashboard.steering.tasks import steer


@shared_task(name="dashboard.retention.tasks.sweep")
@skip_if_running
def sweep_expired() -> None:
    """Runs the retention sweep. The task is defined here because it needs every app, and it keeps its public name."""
    sweep()


SCHEDULE = {
    estimate_starts: 2,
    check_alerts: 3,
    measure_delays: 3,
    lapse_overdue: 5,
    review_stuck_lines: 2,
    review_autoscaled_waits: 3,
    steer: 5,
    continue_deletions: DELETE_EVERY,
    finish_pushes: FINISH_EVERY,
    rank_jobs: 15,
    sweep_expired: 30,
    end_orphans: 60,
    mark_overdue_waits: 60,
}
