from celery import shared_task

from dashboard.common.overlap import skip_if_running
from dashboard.estimates import renewal, scoring


@shared_task
@skip_if_running
def estimate_starts() -> None:
    scoring.score_samples()
    renewal.renew_due()
