import time

from celery import shared_task

from dashboard.steering.marking import steer_all


@shared_task
def steer() -> None:
    steer_all(time.time())
