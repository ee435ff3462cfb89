"""Follows one Kubernetes cluster, with a watch for each resource, and stores the facts that its objects amount to."""

import asyncio
import time
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import aclosing, suppress

import httpx

from dashboard.facts import Fact
from dashboard.sources.base import Feed, Settings
from dashboard.sources.kubernetes import logs
from dashboard.sources.kubernetes.api import KubeApi
from dashboard.sources.kubernetes.state import ClusterState, LogRequest
from dashboard.sources.kubernetes.watching import ListEnd, ObjectChange, ResourceWatcher, path_of
from dashboard.sources.kubernetes.wire import RESOURCES
from dashboard.wording import counted, listed

TICK = 1.0
# This pause lets a burst cost few transactions, and lets a pod's owner arrive on its own watch.
GATHER_FOR = 0.2
BACKLOG = 20_000
MAX_LAG = 5.0
HEARTBEAT_EVERY = 5.0
HEARTBEAT_TIMEOUT = httpx.Timeout(8, connect=5)
LOG_FETCHERS = 4
RETRY_LOGS_AFTER = (1, 5, 20)


async def follow(settings: Settings, feed: Feed) -> None:
    # Explaining a large cluster takes seconds at a time, which the loop that serves requests cannot spare.
    worker = ThreadPoolExecutor(1, "kubernetes")
    try:
        await ClusterFollower(settings, feed, worker).run()
    finally:
        worker.shutdown(wait=False, cancel_futures=True)


class ClusterFollower:
    def __init__(self, settings: Settings, feed: Feed, worker: Executor) -> None:
        self.settings, self.feed, self.worker = settings, feed, worker
        self.state = ClusterState(pool_label=settings.options.get("pool_label", ""))
        self.inbox: asyncio.Queue[ListEnd | ObjectChange] = asyncio.Queue(BACKLOG)
        self.unlisted = set(RESOURCES)
        self.clock = KubeApi(settings)
        listing = asyncio.Lock()
        self.watchers = [ResourceWatcher(settings, each, self.inbox.put, listing) for each in RESOURCES.values()]
        self.current_at: float | None = None  # Everything that had arrived by this time is stored.
        self.reporting = asyncio.Lock()
        # The newest failure's log is fetched first, since an old one that is still there is likely to stay.
        self.wanted_logs: asyncio.LifoQueue[tuple[LogRequest, int]] = asyncio.LifoQueue()

    async def run(self) -> None:
        self.state.bound.batch_runs.successes.extend(await self.feed.recent_successes())
        async with asyncio.TaskGroup() as tasks:
            for job in (self.heartbeat, self.keep_reporting, *(watcher.run for watcher in self.watchers)):
                tasks.create_task(job())
            for _ in range(LOG_FETCHERS):
                tasks.create_task(self.fetch_logs())
            while True:
                await self.process()

    async def process(self) -> None:
        """Stores what has arrived, or what follows from the passing of time if nothing arrives."""
        arrivals = []
        with suppress(TimeoutError):
            async with asyncio.timeout(TICK):
                arrivals.append(await self.inbox.get())
        if arrivals and not self.inbox.full():
            await asyncio.sleep(GATHER_FOR)
        overrun, until = self.inbox.full(), time.monotonic()
        arrivals += [self.inbox.get_nowait() for _ in range(self.inbox.qsize())]
        facts, failed = await asyncio.get_running_loop().run_in_executor(self.worker, self.apply, arrivals)
        if self.unlisted:
            return
        await self.feed.send(facts)
        if self.settings.keep_logs and failed:
            # The first facts repeat every failure that the cluster still shows.
            kept = set() if self.current_at else await self.feed.kept_logs({each.allocation for each in failed})
            for request in failed:
                if request.allocation not in kept:
                    self.wanted_logs.put_nowait((request, 0))
        if not (overrun and self.current_at):  # A full inbox holds up the watches, so newer changes are unread.
            self.current_at = until
        await self.report()

    def apply(self, arrivals: list[ListEnd | ObjectChange]) -> tuple[list[Fact], list[LogRequest]]:
        for arrival in arrivals:
            if isinstance(arrival, ListEnd):
                self.state.keep_only(arrival.resource, arrival.uids)
                self.unlisted.discard(arrival.resource)
            elif arrival.deleted:
                self.state.delete(arrival.resource, arrival.object)
            else:
                self.state.put(arrival.resource, arrival.object)
        if self.unlisted:
            return [], []
        return self.state.flush(time.time() + self.clock.skew), self.state.take_log_requests()

    async def heartbeat(self) -> None:
        """Asks a small question, because an open watch shows neither a revoked token nor a server that hangs."""
        async with aclosing(self.clock):
            while True:
                await self.clock.get(path_of(RESOURCES["namespaces"]), HEARTBEAT_TIMEOUT, limit=1)
                await asyncio.sleep(HEARTBEAT_EVERY)

    async def keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(TICK)
            await self.report()

    async def report(self) -> None:
        async with self.reporting:
            limit = time.monotonic() - MAX_LAG
            late = [each for each in self.watchers if each.behind_since is not None and each.behind_since < limit]
            names = listed([watcher.resource.name for watcher in late])
            if any(watcher.api.throttled for watcher in late):
                await self.feed.behind(f"Kubernetes answers 429, too many requests, so whywait lacks its {names}.")
            elif self.current_at is None:
                return
            elif late:
                await self.feed.behind(f"A watch was interrupted, so whywait is catching up with the {names}.")
            elif self.current_at < limit:
                lag = f"more than {MAX_LAG:.0f} seconds behind Kubernetes"
                await self.feed.behind(f"whywait is {lag}, so reasons may be out of date.")
            else:
                await self.feed.heard(self.detail())

    def detail(self) -> str:
        """Names no object, because every team sees a source's state."""
        odd = [counted(len(each.unreadable), each.resource.kind) for each in self.watchers if each.unreadable]
        return f"whywait cannot read {listed(odd)}, which it leaves out." if odd else ""

    async def fetch_logs(self) -> None:
        while True:
            request, tries = await self.wanted_logs.get()
            tail = await logs.fetch_tail(self.settings, request)
            await self.feed.send([tail])
            if tail.missing == logs.UNREACHABLE and tries < len(RETRY_LOGS_AFTER):
                loop = asyncio.get_running_loop()
                loop.call_later(RETRY_LOGS_AFTER[tries], self.wanted_logs.put_nowait, (request, tries + 1))
