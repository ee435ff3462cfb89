"""Keeps one follower running for each source whose lease this process holds."""

import asyncio
import logging
import os
import time
import uuid
from contextlib import suppress

from django.db import Error as DatabaseError

from dashboard.common import live
from dashboard.follow import leases
from dashboard.follow.follower import Follower
from dashboard.ledger.models import Source
from dashboard.ledger.sources import NameTaken, adopt_environment
from dashboard.sources.base import SourceError

log = logging.getLogger(__name__)
CHECK_EVERY = 3
REREAD_ENVIRONMENT_EVERY = 60  # The certificate files that the environment names get replaced.

Running = dict[tuple[object, ...], asyncio.Task[None]]


async def supervise(from_environment: set[str]) -> None:
    name, read_at = f"{os.getpid()}-{uuid.uuid4().hex}", time.monotonic()
    running: Running = {}
    try:
        with live.subscribe("sources") as subscription:
            while True:
                try:
                    await sync_followers(running, await live.in_thread(leases.renew, name, from_environment), name)
                    if time.monotonic() > read_at + REREAD_ENVIRONMENT_EVERY:
                        read_at = time.monotonic()
                        await live.in_thread(adopt_environment, os.environ)
                except (DatabaseError, SourceError, NameTaken) as error:
                    log.warning("Sources could not be looked after: %s", error)
                await live.wait(subscription, CHECK_EVERY)
    finally:
        await sync_followers(running, [], name)
        with suppress(DatabaseError):
            await live.in_thread(leases.release, name)


async def sync_followers(running: Running, sources: list[Source], name: str) -> None:
    """Starts and stops followers to match `sources`. A source whose settings have changed gets a new follower."""
    wanted = {(s.pk, s.address, s.sealed_options, s.keep_logs): s for s in sources}
    stopping = [running.pop(key) for key in list(running) if key not in wanted or running[key].done()]
    for task in stopping:
        task.cancel()
    await asyncio.gather(*stopping, return_exceptions=True)
    for key, source in wanted.items():
        if key not in running:
            running[key] = asyncio.create_task(Follower(source, name).run())
