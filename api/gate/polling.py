"""Polls the database for all of a process's waiters at once, because tickets expire and wake-ups may be lost."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from django.db import Error as DatabaseError

from dashboard.common.threads import DatabaseThreads
from dashboard.limits import lines, reconcile
from dashboard.limits.models import Ticket

log = logging.getLogger(__name__)
POLL_EVERY = 0.5


class TicketPoller:
    def __init__(self) -> None:
        self.waiters: dict[asyncio.Event, tuple[int, int]] = {}  # The values are the ids of a source and a ticket.
        self.task: asyncio.Task[None] | None = None
        self.threads = DatabaseThreads("gate-poller", 1)

    @contextmanager
    def watching(self, ticket: Ticket, left_line: asyncio.Event) -> Iterator[None]:
        """Sets the event when the ticket is seen to have left the line."""
        self.waiters[left_line] = ticket.source_id, ticket.pk
        if self.task is None or self.task.done():
            self.task = asyncio.create_task(self.poll())
        try:
            yield
        finally:
            del self.waiters[left_line]

    async def poll(self) -> None:
        while self.waiters:
            await asyncio.sleep(POLL_EVERY)
            waiters = self.waiters.copy()
            try:
                waiting = await self.threads.run(still_waiting, {source_id for source_id, _ in waiters.values()})
            except DatabaseError as error:
                log.debug("The gate cannot read the database: %s", error)
                continue
            for left_line, (_, ticket_id) in waiters.items():
                if ticket_id not in waiting:
                    left_line.set()


def still_waiting(source_ids: set[int]) -> set[int]:
    reconcile.lapse_overdue()
    return lines.waiting_ids(source_ids)
