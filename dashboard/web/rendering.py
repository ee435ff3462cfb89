"""Gives all the updates of live pages one thread and a share of the time, so that viewers cannot starve the gate."""

import asyncio
import time
from collections.abc import Callable
from itertools import count
from typing import Any, TypeVar

from dashboard.common.threads import DatabaseThreads
from dashboard.ledger.transactions import gate_pressure

T = TypeVar("T")
SHARE = 0.5  # On average, updates take at most this share of the time.
SLOW_GATE_SHARE = 0.15
BURST = 0.5  # After a quiet spell, they may take this many seconds more.
HEAD_START = 30  # A page that was just opened goes before updates that have waited for fewer seconds than this.


class Renderer:
    def __init__(self) -> None:
        self.threads = DatabaseThreads("pages", 1)
        self.queue: list[tuple[float, int, Callable[[], Any], asyncio.Future[Any]]] = []
        self.serial = count()
        self.task: asyncio.Task[None] | None = None
        self.within_share_at = 0.0  # From this time on, the time spent so far is within the share.

    def submit(self, render: Callable[[], T], *, first: bool) -> asyncio.Future[tuple[T, float]]:
        """Returns a future of the result and the seconds that it took. Cancelling that withdraws the request."""
        result: asyncio.Future[tuple[T, float]] = asyncio.get_running_loop().create_future()
        self.queue.append((time.monotonic() - HEAD_START * first, next(self.serial), render, result))
        if self.task is None or self.task.done():
            self.task = asyncio.create_task(self.drain())
        return result

    async def drain(self) -> None:
        while self.queue:
            await asyncio.sleep(self.within_share_at - time.monotonic() - BURST)
            self.queue.remove(earliest := min(self.queue))
            *_, render, result = earliest
            if result.done():
                continue
            began = time.monotonic()
            value = await self.threads.run(render)
            spent = time.monotonic() - began
            self.within_share_at = max(self.within_share_at, began) + spent / (
                SLOW_GATE_SHARE if gate_pressure.high else SHARE
            )
            if not result.done():
                result.set_result((value, spent))


renderer = Renderer()
