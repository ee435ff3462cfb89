"""Serves many waiting requests with one call to the database."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from dashboard.common.threads import DatabaseThreads

T = TypeVar("T")
R = TypeVar("R")


class Batcher(Generic[T, R]):
    """Calls `function` with the items that were submitted while its last call ran. It must return a result for each."""

    def __init__(
        self,
        function: Callable[[Sequence[T]], Sequence[R]],
        threads: DatabaseThreads,
        longest_pause: float = 0,
        largest: int = 500,
    ) -> None:
        """A pause after each call makes the next batch larger, and so cheaper for each item."""
        self.function, self.threads, self.longest_pause, self.largest = function, threads, longest_pause, largest
        self.queue: list[tuple[T, asyncio.Future[R]]] = []
        self.task: asyncio.Task[None] | None = None
        self.failing = False

    def submit(self, item: T) -> asyncio.Future[R]:
        """Queues an item. Cancelling the returned future withdraws the item, unless its batch has begun."""
        result: asyncio.Future[R] = asyncio.get_running_loop().create_future()
        self.queue.append((item, result))
        if self.task is None or self.task.done():
            self.task = asyncio.create_task(self.drain())
        return result

    async def drain(self) -> None:
        while self.queue:
            batch = [(item, result) for item, result in self.queue[: self.largest] if not result.done()]
            del self.queue[: self.largest]
            began = time.monotonic()
            if not batch:
                continue
            await self.call(batch)
            if len(self.queue) < self.largest:
                await asyncio.sleep(min((time.monotonic() - began) * 10, self.longest_pause))

    async def call(self, batch: list[tuple[T, asyncio.Future[R]]]) -> None:
        try:
            values = await self.threads.run(self.function, [item for item, _ in batch])
        except Exception as error:
            self.failing = True
            for _, result in batch:
                if not result.done():
                    result.set_exception(error)
        else:
            self.failing = False
            for (_, result), value in zip(batch, values, strict=True):
                if not result.done():
                    result.set_result(value)
