"""Follows one region: the stream for news, and the lists for what the stream leaves out."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress

from dashboard.facts import Fact, LogTail
from dashboard.sources.base import Feed, Settings, Unreachable
from dashboard.sources.nomad import failures, logs, snapshot, wire
from dashboard.sources.nomad.api import Api
from dashboard.sources.nomad.http import connect
from dashboard.sources.nomad.picture import OUTCOMES, Picture
from dashboard.sources.nomad.snapshot import JobKey, Snapshot
from dashboard.wording import counted

WATCH_EVERY = 5.0
SNAPSHOT_EVERY = 180.0
TICK = 1.0
GATHER_FOR = 0.15  # After a write, so that a burst costs a few transactions a second.
BACKLOG = 20_000
REMEMBERED_FETCHES = 10_000


class Reconnect(Exception):
    """Nomad is there, but this stream is no longer good."""


async def follow(settings: Settings, feed: Feed) -> None:
    specs: dict[JobKey, wire.Job] = {}
    async with connect(settings) as client:
        api = Api(client, settings)
        while True:
            connection = Connection(api, feed)
            try:
                await connection.run(specs)
            except* Reconnect:
                specs = connection.specs()
                api.skipped += connection.picture.skipped


class Connection:
    def __init__(self, api: Api, feed: Feed) -> None:
        self.api, self.feed = api, feed
        self.picture = Picture(whole=api.namespace == "*")
        self.inbox: asyncio.Queue[list[wire.Event] | Snapshot | LogTail] = asyncio.Queue(BACKLOG)
        self.tasks = asyncio.TaskGroup()
        self.floors: dict[str, int] = {}  # By topic, the index up to which the first lists already tell the story.
        self.index = 0  # The newest that the stream or the lists have reached.
        self.node_index = 0  # The same for nodes alone.
        self.listed_index = 0
        self.listed_failures: set[str] = set()
        self.newer: set[str | JobKey] | None = None  # While lists are being read: what the stream has said meanwhile.
        self.fetched: dict[str, None] = {}
        self.fetching = asyncio.Semaphore(8)

    def specs(self) -> dict[JobKey, wire.Job]:
        return {key: job.spec for key, job in self.picture.jobs.items() if job.spec}

    async def run(self, specs: dict[JobKey, wire.Job]) -> None:
        await self.api.indexes()
        namespaces = await self.api.namespaces()
        # The stream opens first, so that nothing falls between it and the lists.
        async with self.api.stream() as lines, self.tasks:
            self.tasks.create_task(self.read(lines))
            first = await snapshot.take(self.api, {}, specs)
            self.floors = first.indexes
            await self.feed.send(self.merge(first))
            del first
            self.tasks.create_task(self.watch(namespaces))
            self.tasks.create_task(self.relist())
            await self.process()

    async def read(self, lines: AsyncIterator[bytes]) -> None:
        async for line in lines:
            events, malformed = wire.parse_line(line)
            self.picture.skipped += malformed
            if events:
                self.index = max(self.index, events[-1].Index)
                await self.inbox.put(events)
            # Straight from the stream: a collection can take a log within milliseconds.
            for event in events:
                if event.Topic == "Node":
                    self.node_index = max(self.node_index, event.Index)
                allocation = event.Payload.allocation
                if allocation and self.floors and self.wants_logs(allocation):
                    self.tasks.create_task(self.fetch_logs(allocation))
        raise Unreachable("Nomad closed the event stream.")

    async def process(self) -> None:
        while True:
            items = []
            with suppress(TimeoutError):
                items.append(await asyncio.wait_for(self.inbox.get(), TICK))
            while not self.inbox.empty() and len(items) < 500:
                items.append(self.inbox.get_nowait())
            facts: list[Fact] = []
            for item in items:
                if isinstance(item, list):
                    facts += self.apply(item)
                else:
                    facts += self.merge(item) if isinstance(item, Snapshot) else [item]
            caught_up = self.inbox.empty()
            if caught_up:
                self.picture.now = max(self.picture.now, self.api.now)
                facts += self.picture.settle()
            await self.feed.send(facts)
            await self.feed.heard(self.detail())
            if facts and caught_up:
                await asyncio.sleep(GATHER_FOR)

    def detail(self) -> str:
        skipped = self.picture.skipped + self.api.skipped
        notes = [] if self.picture.whole else [f"Only the namespace {self.api.namespace} is followed."]
        return " ".join([*notes, *([f"{counted(skipped, 'malformed event')} skipped."] if skipped else [])])

    def apply(self, events: list[wire.Event]) -> list[Fact]:
        if self.newer is not None:
            self.newer.update(map(snapshot.subject_of, events))
        news = [event for event in events if event.Index > self.floors.get(event.Topic, 0)]
        self.picture.apply(news)
        facts = self.picture.settle()
        if len(news) < len(events):
            facts += self.past_failures([event for event in events if event.Index <= self.floors.get(event.Topic, 0)])
        return facts

    def past_failures(self, events: list[wire.Event]) -> list[Fact]:
        """The buffer may still tell of a failure that was collected before the lists were read."""
        past = Picture(whole=False)
        for event in events:
            allocation = event.Payload.allocation
            if allocation and allocation.ID not in self.listed_failures and failures.is_failure(allocation):
                past.set_allocation(allocation)
                if self.wants_logs(allocation):
                    self.tasks.create_task(self.fetch_old_logs([allocation]))
        return past.settle()

    def merge(self, lists: Snapshot) -> list[Fact]:
        self.picture.now = max(self.picture.now, self.api.now)
        snapshot.merge(self.picture, lists, self.newer or (), self.listed_index)
        ended = [
            row for row in lists.allocations if row.ClientStatus in OUTCOMES and row.ModifyIndex > self.listed_index
        ]
        failed = [row for row in ended if failures.is_failure(row)]
        if not self.listed_index:
            self.listed_failures = {row.ID for row in failed}
        self.tasks.create_task(self.fetch_old_logs([row for row in failed if self.wants_logs(row)]))
        self.newer, self.listed_index = None, lists.indexes["Allocation"]
        self.index = max(self.index, *lists.indexes.values())
        self.node_index = max(self.node_index, lists.indexes["Node"])
        return [*self.picture.settle(), self.picture.census()]

    async def relist(self) -> None:
        while True:
            await asyncio.sleep(SNAPSHOT_EVERY)
            if self.newer is None:  # Otherwise the last lists still wait in the inbox.
                self.newer = set()
                await self.inbox.put(await snapshot.take(self.api, self.picture.node_indexes, self.specs()))

    async def watch(self, namespaces: set[str]) -> None:
        """The stream never says that it has lost its token, its place in the buffer, or a new namespace."""
        behind, reconnect_after = None, time.monotonic() + WATCH_EVERY * 2
        while True:
            await asyncio.sleep(WATCH_EVERY)
            indexes = await self.api.indexes()
            if self.picture.whole and await self.api.namespaces() - namespaces:
                raise Reconnect
            # Writes with no event are a collection or a stalled stream. With one namespace, they may be another's.
            stalled = behind == self.index and not self.inbox.full()
            # A node's purge has no event either, but the stream goes on past it.
            passed_over = self.node_index < indexes["nodes"] < self.index
            if (stalled or passed_over) and time.monotonic() > reconnect_after + (0 if self.picture.whole else 60):
                raise Reconnect
            behind = self.index if max(indexes.values()) > self.index else None

    def wants_logs(self, allocation: wire.Allocation) -> bool:
        """True once for each failure."""
        if not self.api.settings.keep_logs or allocation.ID in self.fetched or not failures.is_failure(allocation):
            return False
        self.fetched[allocation.ID] = None
        if len(self.fetched) > REMEMBERED_FETCHES:
            del self.fetched[next(iter(self.fetched))]
        return True

    async def fetch_logs(self, allocation: wire.Allocation, retry_after: tuple[int, ...] = logs.RETRY_AFTER) -> None:
        for pause in (0, *retry_after):
            await asyncio.sleep(pause)
            async with self.fetching:
                tails = await logs.fetch_tails(self.api.client, allocation)
            for tail in tails:
                await self.inbox.put(tail)
            if all(tail.missing != logs.UNREACHABLE for tail in tails):
                return

    async def fetch_old_logs(self, failed: list[wire.Allocation]) -> None:
        kept = await self.feed.kept_logs([row.ID for row in failed]) if failed else set()
        newest_first = sorted((row for row in failed if row.ID not in kept), key=lambda row: -row.ModifyIndex)
        await snapshot.each(newest_first, lambda row: self.fetch_logs(row, retry_after=()))
