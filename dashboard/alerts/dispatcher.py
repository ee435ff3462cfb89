"""Carries the outbox to its receivers, outside Celery's threads.

One thread claims and records, for as long as there is work. The attempts share an event loop on another, where a
receiver that hangs costs only a socket. Both are daemons: a process that stops leaves its claims to run out.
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
LOOK_EVERY = 0.5
STAY_FOR = 30  # Seconds. A retry that is due sooner is waited for, so that it is on time whatever Celery is doing.
on_duty = threading.Lock()


def wake() -> None:
    """Starts this process's courier if it is needed. Returns at once."""
    if not on_duty.locked() and has_work() and on_duty.acquire(blocking=False):
        threading.Thread(target=run, name="courier", daemon=True).start()


def has_work() -> bool:
    return outbox.pending().exists() and outbox.next_in_line(time.time() + STAY_FOR).exists()


def run() -> None:
    try:
        deliver()
    except DatabaseError as error:
        log.warning("Webhook deliveries pause, because the database failed: %s", error)
    finally:
        on_duty.release()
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
            delivery, answer = answers.get(timeout=LOOK_EVERY)
            while True:
                under_way[delivery.webhook_id] -= 1
                outbox.record(delivery, answer)
                delivery, answer = answers.get_nowait()
