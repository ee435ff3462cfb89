"""Runs database work off the event loop."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, TypeVar

from asgiref.sync import sync_to_async
from django.db import connection

P = ParamSpec("P")
R = TypeVar("R")


class DatabaseThreads:
    """Sets a few threads aside for one kind of work, so that it never queues behind another kind."""

    def __init__(self, name: str, count: int) -> None:
        self.executor = ThreadPoolExecutor(count, thread_name_prefix=name)

    async def run(self, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        def call() -> R:
            try:
                return function(*args, **kwargs)
            finally:
                # PostgreSQL's connection goes back to its pool. A new one to SQLite would have to parse the schema.
                if connection.vendor != "sqlite" or connection.errors_occurred:
                    connection.close()

        return await sync_to_async(call, thread_sensitive=False, executor=self.executor)()
