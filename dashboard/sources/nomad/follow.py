"""Follows one Nomad region through its event stream, and reads its lists to fill in what the stream leaves out."""

import asyncio
import time
from collections.abc import AsyncIterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress

from dashboard.sources.base import Feed, Settings, Unreachable
from dashboard.sources.nomad import failures, logs, lookups, parsing, snapshot, wire
from dashboard.sources.nomad.api import NomadApi
from dashboard.sources.nomad.http import connect
from dashboard.sources.nomad.intake import Intake, Item
from dashboard.sources.nomad.snapshot import JobKey
from dashboard.wording import counted

WATCH_EVERY = 5.0
SNAPSHOT_EVERY = 180.0
TICK = 1.0
GATHER_FOR = 0.15  # This pause after a write makes a burst cost only a few transactions a second.
BURST_STEP = 0.03
MAX_BURST_STEPS = 20  # A burst of events is awaited for at most this many steps.
BACKLOG = 20_000
LINES_AT_ONCE = 2000
MAX_LAG = 5.0
BEHIND = f"whywait is more than {MAX_LAG:.0f} seconds behind Nomad, so reasons may be out of date."
REMEMBERED_FETCHES = 10_000


class Reconnect(Exception):
    """Nomad is reachable, but the event stream must be opened again."""


class LagMonitor:
    """Reports to the feed whether a source that once caught up is still keeping up with Nomad."""

    def __init__(self, feed: Feed) -> None:
        self.feed = feed
        self.current_at: float | None = None  # Everything that had arrived by this time is stored.
        self.reporting = asyncio.Lock()

    async def stored(self, until: float, detail: str) -> None:
        async with self.reporting:
            if time.monotonic() - until <= MAX_LAG:
                self.current_at = until
                await self.feed.heard(detail)

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(TICK)
            async with self.reporting:
                if self.current_at is not None and time.monotonic() - self.current_at > MAX_LAG:
                    await self.feed.behind(BEHIND)


async def follow(settings: Settings, feed: Feed) -> None:
    specs: dict[JobKey, wire.Job] = {}
    # Explaining a large region takes seconds at a time, which the loop that serves requests cannot spare.
    worker, lag = ThreadPoolExecutor(1, "nomad"), LagMonitor(feed)
    try:
        async with connect(settings) as client:
            api = NomadApi(client, settings)
            while True:
                connection = Connection(api, feed, worker, lag)
                try:
                    await connection.run(specs)
                except* Reconnect:
                    specs = connection.intake.specs()
                    api.skipped += connection.intake.region.skipped
    finally:
        worker.shutdown(wait=False)


class Connection:
    """Reads one event stream, along with the lists and logs that go with it, until it must reconnect."""

    def __init__(self, api: NomadApi, feed: Feed, worker: Executor, lag: LagMonitor) -> None:
        self.api, self.feed, self.worker, self.lag = api, feed, worker, lag
        self.complete_view = api.namespace == "*"
        self.namespace_missing = False
        self.intake = Intake(complete_view=self.complete_view)
        self.inbox: asyncio.Queue[tuple[float, Item]] = asyncio.Queue(BACKLOG)  # Each item has its time of arrival.
        self.tasks = asyncio.TaskGroup()
        self.index = 0  # The stream or the lists have reached this Raft index.
        self.node_index = 0  # Changes to nodes have been seen up to this index.
        self.lists_wanted = asyncio.Event()
        self.fetched: dict[str, None] = {}
        self.fetching = asyncio.Semaphore(8)

    async def run(self, specs: dict[JobKey, wire.Job]) -> None:
        await self.api.indexes()
        namespaces = await self.api.namespaces()
        self.namespace_missing = await self.api.lacks_its_namespace()
        for version in await self.api.server_versions():
            self.intake.region.cluster.note_version(version)
        self.intake.region.batch_runs.successes.extend(await self.feed.recent_successes())
        # The stream opens first, so that nothing falls between it and the lists.
        async with self.api.stream() as lines, self.tasks:
            self.tasks.create_task(self.lag.watch())
            self.tasks.create_task(self.read(lines, namespaces))
            await self.store([await self.read_lists(specs)], None)
            self.tasks.create_task(self.watch(namespaces))
            self.tasks.create_task(self.relist())
            self.tasks.create_task(lookups.keep_answered(self.api.client, self.intake.region.lookups, self.enqueue))
            while True:
                await self.process()

    async def read(self, lines: AsyncIterator[bytes], namespaces: set[str]) -> None:
        readable = {"", *namespaces}  # A node's events name no namespace.
        async for line in lines:
            events, malformed = parsing.parse_line(line)
            self.api.skipped += malformed
            for namespace in {event.Namespace for event in events} - readable:
                await self.api.check_readable(namespace)
                readable.add(namespace)
            if events:
                self.index = max(self.index, events[-1].Index)
                await self.enqueue(events)
            # Logs are fetched at once, because garbage collection can delete one within milliseconds.
            for event in events:
                if event.Topic == "Node":
                    self.node_index = max(self.node_index, event.Index)
                allocation = event.Payload.allocation
                if allocation and self.intake.snapshot_indexes and self.wants_logs(allocation):
                    self.tasks.create_task(self.fetch_logs(allocation))
        raise Unreachable("Nomad closed the event stream.")

    async def enqueue(self, item: Item) -> None:
        await self.inbox.put((time.monotonic(), item))

    async def read_lists(self, specs: dict[JobKey, wire.Job]) -> snapshot.Snapshot:
        region = self.intake.region
        lists = await snapshot.take(self.api, region.node_indexes, specs, region.placed)
        self.index = max(self.index, *lists.indexes.values())
        self.node_index = max(self.node_index, lists.indexes["Node"])
        return lists

    async def process(self) -> None:
        """Stores what has arrived, or what follows from the passing of time if nothing arrives."""
        arrivals = []
        with suppress(TimeoutError):
            async with asyncio.timeout(min(max(self.intake.region.cluster.next_review - self.api.now, 0.01), TICK)):
                arrivals.append(await self.inbox.get())
        if arrivals:
            await self.let_burst_end()
        while not self.inbox.empty() and len(arrivals) < LINES_AT_ONCE:
            arrivals.append(self.inbox.get_nowait())
        caught_up = self.inbox.empty()
        until = time.monotonic() if caught_up else arrivals[-1][0]
        wrote = await self.store([item for _, item in arrivals], self.api.now if caught_up else None)
        await self.lag.stored(until, self.detail())
        if wrote and caught_up:
            await asyncio.sleep(GATHER_FOR)

    async def let_burst_end(self) -> None:
        """Waits for a burst of events to end, because a review during it would be wasted and would delay the next."""
        for _ in range(MAX_BURST_STEPS):
            before = self.inbox.qsize()
            await asyncio.sleep(BURST_STEP)
            if self.inbox.qsize() < before + 3:
                return

    async def store(self, items: list[Item], now: float | None) -> bool:
        """Turns the items into facts and stores them. Returns whether there was anything to write."""
        result = await asyncio.get_running_loop().run_in_executor(self.worker, self.intake.process, items, now)
        if failed := [row for row in result.earlier_failures if self.wants_logs(row)]:
            self.tasks.create_task(self.fetch_old_logs(failed))
        await self.feed.send(result.facts)
        return bool(result.facts)

    def detail(self) -> str:
        skipped = self.intake.region.skipped + self.api.skipped
        notes = [] if self.complete_view else [f"Only the namespace {self.api.namespace} is followed."]
        if self.namespace_missing:
            notes.append("Nomad has no such namespace.")
        return " ".join([*notes, *([f"{counted(skipped, 'malformed event')} skipped."] if skipped else [])])

    async def relist(self) -> None:
        """Queues a fresh snapshot of the lists at intervals, or sooner if `watch` asks for one."""
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.lists_wanted.wait(), SNAPSHOT_EVERY)
            if self.intake.newer is None:  # Otherwise the last lists still wait in the inbox.
                self.intake.newer = set()
                await self.enqueue(await self.read_lists(self.intake.specs()))
            self.lists_wanted.clear()

    async def watch(self, namespaces: set[str]) -> None:
        """Polls Nomad, because the stream never reports a revoked token, an overrun buffer or a new namespace."""
        behind, repair_interval = None, WATCH_EVERY * 2 + (0 if self.complete_view else 60)
        repair_after = time.monotonic() + repair_interval
        while True:
            await asyncio.sleep(WATCH_EVERY)
            indexes = await self.api.indexes()
            self.namespace_missing = self.namespace_missing and await self.api.lacks_its_namespace()
            if self.complete_view and await self.api.namespaces() - namespaces:
                raise Reconnect
            if time.monotonic() > repair_after:
                # Writes with no event mean garbage collection or a stalled stream. If only one namespace is followed,
                # they may also belong to another.
                if behind == self.index and not self.inbox.full():
                    raise Reconnect
                # Purging a node sends no event either, but the stream continues, so reading the lists is enough.
                if self.node_index < indexes["nodes"] < self.index:
                    self.lists_wanted.set()
                    repair_after = time.monotonic() + repair_interval
            behind = self.index if max(indexes.values()) > self.index else None

    def wants_logs(self, allocation: wire.NomadAllocation) -> bool:
        """Says whether to fetch an allocation's logs. It returns true only once for each failure."""
        if not self.api.settings.keep_logs or allocation.ID in self.fetched or not failures.is_failure(allocation):
            return False
        self.fetched[allocation.ID] = None
        if len(self.fetched) > REMEMBERED_FETCHES:
            del self.fetched[next(iter(self.fetched))]
        return True

    async def fetch_logs(
        self, allocation: wire.NomadAllocation, retry_after: tuple[int, ...] = logs.RETRY_AFTER
    ) -> None:
        for pause in (0, *retry_after):
            await asyncio.sleep(pause)
            async with self.fetching:
                tails = await logs.fetch_tails(self.api.client, allocation)
            for tail in tails:
                await self.enqueue(tail)
            if all(tail.missing != logs.UNREACHABLE for tail in tails):
                return

    async def fetch_old_logs(self, failed: list[wire.NomadAllocation]) -> None:
        kept = await self.feed.kept_logs([row.ID for row in failed])
        newest_first = sorted((row for row in failed if row.ID not in kept), key=lambda row: -row.ModifyIndex)
        await snapshot.fetch_each(newest_first, lambda row: self.fetch_logs(row, retry_after=()))
