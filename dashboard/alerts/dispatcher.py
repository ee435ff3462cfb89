"""Sends the outbox's messages to their webhooks. The Celery task `check_alerts` starts this when a message is due.

The attempts are not Celery tasks. A worker has only eight threads and cannot interrupt one, so a few receivers that
hang would hold up every other task and webhook. Instead, one thread claims messages and records their results for as
long as there are any, and the requests share an event loop on a second, where a receiver that hangs costs one socket.

Claims and retry times are in the database. Both threads are daemons: if the process stops, its claims run out and any
worker sends those messages again.
"""

import asyncio
import logging
import queue
import threading
import time
from collections import Counter
from contextlib import suppress
from functools import cache

from django.db import Error as DatabaseError
from django.db import connection

from dashboard.alerts import outbox, sending
from dashboard.alerts.models import Delivery

log = logging.getLogger(__name__)
POLL_EVERY = 0.5
# The thread stays for a retry that is due within this many seconds, so that it is on time whatever Celery is doing.
STAY_FOR = 30
running = threading.Lock()  # A process needs only one dispatcher. Claims keep those of several processes apart.


def wake() -> None:
    """Starts this process's dispatcher thread if there is work for it, and returns at once."""
    if not running.locked() and has_work() and running.acquire(blocking=False):
        threading.Thread(target=run, name="dispatcher", daemon=True).start()


def has_work() -> bool:
    return outbox.pending().exists() and outbox.next_in_line(time.time() + STAY_FOR).exists()


def run() -> None:
    try:
        deliver()
    except DatabaseError as error:
        log.warning("Webhook deliveries pause, because the database failed: %s", error)
    finally:
        running.release()
        connection.close()


@cache
def loop() -> asyncio.AbstractEventLoop:
    made = asyncio.new_event_loop()
    threading.Thread(target=made.run_forever, name="webhooks", daemon=True).start()
    return made


def deliver() -> None:
    answers: queue.SimpleQueue[tuple[Delivery, sending.AttemptResult]] = queue.SimpleQueue()
    under_way: Counter[int] = Counter()

    async def attempt(delivery: Delivery) -> None:
        try:
            answer = await sending.send(delivery)
        except Exception as error:
            log.exception("A delivery to %s failed unexpectedly.", delivery.webhook.origin)
            answer = sending.AttemptResult(error=sending.cause_of(error))
        answers.put((delivery, answer))

    while under_way.total() or has_work():
        for delivery in outbox.claim(under_way):
            under_way[delivery.webhook_id] += 1
            asyncio.run_coroutine_threadsafe(attempt(delivery), loop())
        with suppress(queue.Empty):
            delivery, answer = answers.get(timeout=POLL_EVERY)
            while True:
                under_way[delivery.webhook_id] -= 1
                outbox.record(delivery, answer)
                delivery, answer = answers.get_nowait()
