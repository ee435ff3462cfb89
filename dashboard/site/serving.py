"""Runs the web server, the followers or both on one event loop, until Ctrl-C or SIGTERM."""

import asyncio
import gc
import os
import resource
import signal
import socket
import sqlite3
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import count

import click
import uvicorn
from django.conf import settings
from django.db import connection
from django.urls import reverse

from dashboard.access import setup
from dashboard.common import live
from dashboard.follow.supervisor import supervise
from dashboard.ledger import transactions
from dashboard.ledger.sources import NameTaken, adopt_environment
from dashboard.sources.base import SourceError

ACCEPTS_PER_TURN = 32
FULL_COLLECTION_EVERY = 300


class Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, stop: asyncio.Event) -> None:
        super().__init__(config)
        self.stop = stop

    async def main_loop(self) -> None:
        """Wakes once a second to renew the Date header, where uvicorn's loop wakes ten times to check for a stop."""
        for tick in count(1):
            if self.stop.is_set():
                return
            await self.on_tick(0)
            # A garbage collection pauses all threads. Left to Python, each would visit every open request, which
            # takes half a second with 5,000 waiters. One each second visits only the requests of that second.
            gc.collect(1 if tick % FULL_COLLECTION_EVERY else 2)
            with suppress(TimeoutError):
                await asyncio.wait_for(self.stop.wait(), 1)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Captures nothing, because uvicorn would raise the signal again before the followers have stopped."""
        yield


def listen(host: str, port: int) -> socket.socket:
    """Binds the port, and prints whywait's URL."""
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise click.ClickException(f"Cannot listen on {host} port {port}: {cause}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    name = "127.0.0.1" if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
    settings.ALLOWED_HOSTS.append(name)
    settings.PUBLIC_URL = settings.PUBLIC_URL or f"http://{name}:{listener.getsockname()[1]}"
    click.echo(f"whywait is at {settings.PUBLIC_URL}/")
    if settings.OIDC.issuer:
        click.echo(f"The callback address for single sign-on is {settings.PUBLIC_URL}{reverse('sign-on-callback')}")
    if not setup.has_operator():
        click.echo(f"Create the first operator at {settings.PUBLIC_URL}/setup/{setup.new_key()}/")
    return listener


def sources_from_environment() -> set[str]:
    try:
        return adopt_environment(os.environ)
    except (SourceError, NameTaken) as error:
        raise click.ClickException(str(error)) from None


@contextmanager
def keep_sqlite_open() -> Iterator[None]:
    """Keeps SQLite open. Closing the last connection deletes the write-ahead log, which each request would remake."""
    with ExitStack() as stack:
        if connection.vendor == "sqlite":
            kept = stack.enter_context(closing(sqlite3.connect(connection.settings_dict["NAME"])))
            kept.execute("SELECT count(*) FROM django_migrations").fetchall()
        yield


def serve(listener: socket.socket | None, from_environment: set[str] | None) -> None:
    """Serves HTTP if given a listener. Runs the followers if given the names of the environment's sources."""
    # Each viewer, waiter and running Concourse build is a socket.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (65536 if most == resource.RLIM_INFINITY else most, most))
    # A thread gives up the GIL at every query and row. By default a busy one would then keep it for 5 ms each time.
    sys.setswitchinterval(0.0002)
    gc.freeze()
    gc.set_threshold(200_000, 10, 10)  # `Server.main_loop` collects sooner than this.
    with (
        keep_sqlite_open(),
        asyncio.Runner(loop_factory=uvicorn.Config("", log_config=None).get_loop_factory()) as runner,
    ):
        runner.run(run(listener, from_environment))


async def run(listener: socket.socket | None, from_environment: set[str] | None) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    loop.set_default_executor(ThreadPoolExecutor(12))
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop.set)
    async with live.serving(), asyncio.TaskGroup() as tasks:
        following = tasks.create_task(supervise(from_environment)) if from_environment is not None else None
        if listener:
            # libuv accepts one connection for each listener in each turn of the loop. When turns are slow, a crowd of
            # clients would time out before they were accepted.
            listeners = [listener, *(listener.dup() for _ in range(ACCEPTS_PER_TURN - 1))]
            tasks.create_task(Server(web_config(), stop).serve(listeners))
        await stop.wait()
        transactions.stopping.set()
        if following:
            following.cancel()


def web_config() -> uvicorn.Config:
    return uvicorn.Config(
        "dashboard.site.asgi:application",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        backlog=2048,
        timeout_graceful_shutdown=2,
        ws_max_size=16 * 1024,
        ws_per_message_deflate=False,  # Updates are compressed once, for all their viewers.
    )
