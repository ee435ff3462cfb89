"""Follows one build from its first sighting to its end, over one event stream."""

import asyncio
import random
import time
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import Protocol

from dashboard import facts
from dashboard.facts import Fact
from dashboard.sources.base import Feed, Unreachable
from dashboard.sources.concourse import wire
from dashboard.sources.concourse.api import END, ConcourseApi, StatusError
from dashboard.sources.concourse.build_facts import BuildFactEmitter
from dashboard.sources.concourse.dependencies import Blocker
from dashboard.sources.concourse.pipelines import Pipelines
from dashboard.sources.concourse.steps import Steps
from dashboard.sources.concourse.workers import Fleet

# A stream is reopened after this many silent seconds. Concourse drops wake-ups under load. Such a stream looks idle,
# and only a new connection mends it.
SILENCE = 45
SILENCE_WHEN_FINISHED = 10
PAUSE = 1.0
QUIET = 0.5  # Only a pause shows that a stream's past events have all been read.
LAST_TRIES = 5
HEALTHY_AFTER = 5  # A healthy stream with no new events sends nothing at all, while a broken one fails at once.
ASK_AGAIN_IF_FORBIDDEN = 60
CONFIG_LASTS = 10
REAPED = "Concourse had already reaped the build's events when whywait came to read them."
UNREAD = "Concourse would not give the build's events."


class BuildContext(Protocol):
    """The connector provides these things to each of its watchers."""

    api: ConcourseApi
    feed: Feed
    pipelines: Pipelines
    fleet: Fleet
    user: wire.User

    def post(self, new_facts: list[Fact]) -> None: ...

    async def read_workers(self) -> None: ...


@dataclass
class Readiness:
    """Readiness holds what Concourse last said of a pending build."""

    preparation: wire.Preparation | None = None
    read_at: float = float("-inf")
    misses: int = 0  # This counts the readings in a row that failed.
    changed_at: float = field(default_factory=time.monotonic)
    # The preparation was last seen to change at this Unix time. It is 0 if that was before this connection.
    steady_since: float = 0


class BuildWatcher:
    def __init__(self, build: wire.Build, context: BuildContext, *, live: bool, keep_logs: bool) -> None:
        """A build from before this connection is not `live`, since an earlier connection may have stored its past."""
        self.build = build
        self.context = context
        self.live = live
        self.steps = Steps(build.id, keep_logs=keep_logs)
        self.emitter = BuildFactEmitter(build, self.steps)
        self.seen_at = self.existed_at = time.time()
        self.readiness = Readiness()
        self.task: asyncio.Task[None] | None = None
        self.timeout: asyncio.Timeout | None = None
        self.has_plan = False
        self.position = -1  # This is the id of the last event applied.
        self.reread_at = -2  # A gap after this position has been read a second time.
        self.received_at: float | None = None
        self.opened_at: float | None = None
        self.failed_attempts = 0  # This counts the attempts in a row that failed.
        self.forbidden = self.over = False
        context.post([self.work(build.end_time or build.start_time, ended=build.finished)])

    def work(self, time: float, *, ended: bool) -> facts.Work:
        outcome = wire.OUTCOMES.get(self.steps.status or self.build.status, facts.Outcome.CANCELLED) if ended else None
        return facts.Work(
            self.emitter.work, time or self.seen_at, reference=str(self.build.id), ended=ended, outcome=outcome
        )

    @property
    def caught_up(self) -> bool:
        quiet = self.received_at is not None and time.monotonic() > self.received_at + QUIET
        return self.forbidden or (not self.build.finished and (quiet or self.steps.time > self.seen_at))

    @property
    def seems_healthy(self) -> bool:
        return self.position >= 0 and self.opened_at is not None and time.monotonic() > self.opened_at + HEALTHY_AFTER

    @property
    def failing(self) -> bool:
        return self.failed_attempts > 1 and not self.seems_healthy

    @property
    def sees_workers(self) -> bool:
        return self.context.user.sees(self.build.team_name)

    def update(self, build: wire.Build) -> None:
        before, self.build = self.build, build
        if before.pending and not build.pending:
            self.context.post(list(self.emitter.queue((), build.start_time or build.end_time or time.time())))
        if build.finished and not before.finished and self.timeout and not self.timeout.expired():
            self.timeout.reschedule(asyncio.get_running_loop().time() + 2 * PAUSE)

    def emit_changes(self) -> None:
        context = self.context
        context.post(list(self.emitter.changes(context.fleet, time.time(), sees_workers=self.sees_workers)))

    def emit_worker_changes(self) -> None:
        if self.live and not self.over:
            context = self.context
            context.post(list(self.emitter.worker_changes(context.fleet, time.time(), sees_workers=self.sees_workers)))

    def set_blockers(self, blockers: dict[str, Blocker]) -> None:
        context, emitter = self.context, self.emitter
        if self.live:
            context.post(
                list(emitter.blocker_changes(blockers, context.fleet, time.time(), sees_workers=self.sees_workers))
            )
        else:
            emitter.blockers = blockers

    def drop(self) -> None:
        """Ends a build that is no longer listed. Its stream would stay open and silent for ever."""
        if self.task:
            self.task.cancel()
        if not self.steps.status:
            self.steps.close("deleted", time.time())
        self.steps.queue_changed_at = self.steps.time
        self.end()

    def end(self) -> None:
        self.emit_changes()
        self.context.post([self.work(self.steps.time, ended=True)])
        self.over = True

    async def run(self, streams: asyncio.Semaphore) -> None:
        last_tries = 0
        while True:
            position, finished = self.position, self.build.finished
            async with streams:
                read_to_end = await self.attempt()
            last_tries = last_tries + 1 if finished and self.position == position else 0
            if read_to_end or last_tries >= LAST_TRIES or (self.forbidden and self.build.finished):
                break
            pause = ASK_AGAIN_IF_FORBIDDEN if self.forbidden else PAUSE * 2 ** min(max(self.failed_attempts - 1, 0), 3)
            await self.sleep(pause * random.uniform(1, 1.5))
        await self.conclude(read_to_end=read_to_end)

    async def sleep(self, seconds: float) -> None:
        """Sleeps, but is cut short when the build finishes."""
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as self.timeout:
                await asyncio.sleep(seconds)
        self.timeout = None

    async def attempt(self) -> bool:
        """Reads the stream once, and returns whether it was read to its end."""
        try:
            if not self.has_plan and self.build.start_time:
                await self.read_plan()
            self.opened_at = time.monotonic()
            async with asyncio.timeout(self.silence()) as self.timeout:
                return await self.read()
        except (TimeoutError, Unreachable) as error:
            self.forbidden = isinstance(error, StatusError) and error.status == 403
            self.failed_attempts = 0 if self.forbidden or self.seems_healthy else self.failed_attempts + 1
            return False
        finally:
            self.timeout = self.opened_at = None

    def silence(self) -> float:
        return SILENCE_WHEN_FINISHED if self.build.finished else SILENCE * random.uniform(1, 1.3)

    async def read_plan(self) -> None:
        try:
            self.steps.read_plan((await self.context.api.get_once(f"builds/{self.build.id}/plan", wire.Plan)).plan)
        except StatusError as answer:
            if answer.status != 404:
                raise
        self.has_plan = True

    async def read(self) -> bool:
        complete = self.build.finished  # Nothing can still be on its way into a gap.
        received = 0
        async with aclosing(self.context.api.events(self.build.id, self.position)) as batches:
            async for events in batches:
                position, self.forbidden = self.position, False
                await self.prepare_for(events)
                applied = self.apply_events(events, complete=complete)
                received += len(events)
                if self.position > position:
                    self.failed_attempts = 0
                # A proxy may drop Last-Event-ID, so a stream may start again from its first event, but only once.
                elif applied and events[-1] is not END and received > 2 * (self.position + 1):
                    self.opened_at = None
                    raise Unreachable("The stream repeats its events.")
                self.received_at = time.monotonic()
                if self.live:
                    self.emit_changes()
                if not applied or events[-1] is END:
                    return applied
                if self.timeout and not self.timeout.expired():
                    self.timeout.reschedule(asyncio.get_running_loop().time() + self.silence())
        raise Unreachable("The stream was closed before its end.")

    async def prepare_for(self, events: list[wire.BuildEvent]) -> None:
        """Reads the configuration and the workers that are needed to explain these events."""
        context, will_emit = self.context, self.live or not self.build.finished
        if will_emit and self.emitter.pipeline is None and any(event.event == "waiting-for-worker" for event in events):
            self.received_at = None
            self.emitter.pipeline = await context.pipelines.read_config(self.build, time.monotonic() - CONFIG_LASTS)
        if self.live and any("no workers" in event.data.message for event in events):
            await context.read_workers()

    def apply_events(self, events: list[wire.BuildEvent], *, complete: bool) -> bool:
        """Applies events, and returns False at a gap.

        Parallel steps take ids before they commit, so a live reader can miss an event.
        """
        for event in events:
            if event is END or (number := int(event.event_id)) <= self.position:
                continue
            if number > self.position + 1 and not complete and self.reread_at != self.position:
                self.reread_at = self.position
                return False
            if self.live and event.data.time > self.steps.time and self.position >= 0:
                self.emit_changes()
            self.steps.apply(event)
            self.position = number
        return True

    async def conclude(self, *, read_to_end: bool) -> None:
        steps, build = self.steps, self.build
        gap = "" if steps.status else REAPED if read_to_end else UNREAD
        if not steps.status:
            if not build.finished:
                # The events were reaped between two polls. The next poll says how it ended.
                await self.sleep(SILENCE)
                build = self.build
            steps.close(build.status, build.end_time or time.time())
        unexplained = steps.status in ("failed", "errored") and not steps.any_failure and not self.forbidden
        # An earlier connection may have copied the real failure before it was reaped.
        if unexplained and not await self.context.feed.has_failure(self.emitter.work, build.start_time or steps.time):
            self.context.post(list(self.emitter.stepless_failure(gap)))
        self.end()
