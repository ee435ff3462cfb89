"""Sets up Celery, and runs its worker and beat either as threads of `whywait up` or as processes of their own."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

from celery import Celery, Task, beat
from celery.concurrency.thread import TaskPool
from django.db import InterfaceError, OperationalError

from dashboard.common.bursts import bursts
from dashboard.site.schedule import SCHEDULE

log = logging.getLogger(__name__)
THREADS = 8
SCHEDULER = f"{__name__}:Scheduler"


class Scheduler(beat.Scheduler):
    """This scheduler keeps no file of past runs, because every task finds its work in the database."""

    def adjust(self, n: Any, drift: float = 0) -> Any:
        """Celery wakes 10 ms early and spins until the task is due, which costs more than an idle task does."""
        return n


class DatabaseTolerantTask(Task):  # type: ignore[type-arg]
    """If the database is unavailable, the task logs a warning and leaves its work to the next run."""

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        bursts.give_way()
        try:
            super().__call__(*args, **kwargs)
        except (OperationalError, InterfaceError) as error:
            log.warning("%s was cut short, and will run again: %s", self.name, error)


class EmbeddedPool(TaskPool):
    """Drops the tasks that arrive once it has been stopped. The next start finds their work in the database."""

    def on_apply(self, *args: Any, **kwargs: Any) -> Any:
        with suppress(RuntimeError):
            return super().on_apply(*args, **kwargs)


os.environ.setdefault("CELERY_SKIP_CHECKS", "1")
app = Celery("whywait", task_cls=DatabaseTolerantTask)
app.config_from_object("django.conf:settings", namespace="CELERY")
app.set_default()
app.conf.beat_schedule = {
    task.name: {"task": task.name, "schedule": seconds, "options": {"expires": max(seconds * 2, 10)}}
    for task, seconds in SCHEDULE.items()
}


@contextmanager
def embedded() -> Iterator[None]:
    """Runs a worker and beat as threads of this process."""
    worker: Any = app.WorkController(
        pool_cls=EmbeddedPool, concurrency=THREADS, without_heartbeat=True, without_mingle=True, without_gossip=True
    )
    clock: Any = beat.EmbeddedService(cast(Celery, app), thread=True, scheduler_cls=SCHEDULER)
    threading.Thread(target=worker.start, name="worker", daemon=True).start()
    clock.start()
    try:
        yield
    finally:
        clock.stop()
        worker.pool.stop()


def run_worker() -> None:
    options = ["--without-heartbeat", "--without-mingle", "--without-gossip", "--loglevel=WARNING"]
    app.start(["--quiet", "worker", "--pool=threads", f"--concurrency={THREADS}", *options])


def run_beat() -> None:
    app.start(["--quiet", "beat", f"--scheduler={SCHEDULER}", "--max-interval=1", "--loglevel=WARNING"])
