"""Follows one Concourse: polls its builds and workers, and keeps a watch on each unfinished build."""

import asyncio
import time
from collections import Counter, defaultdict, deque
from collections.abc import Collection

from dashboard import facts
from dashboard.facts import Fact
from dashboard.sources.base import Feed, Settings
from dashboard.sources.concourse import access, pending, wire
from dashboard.sources.concourse.api import ConcourseApi, StatusError
from dashboard.sources.concourse.discovery import Builds, Discovery
from dashboard.sources.concourse.pipelines import Pipelines
from dashboard.sources.concourse.watch import BuildWatcher
from dashboard.sources.concourse.workers import Fleet
from dashboard.wording import counted

POLL = 2.0
# How often each thing is done, in polls.
PREPARATIONS, ACCESS, CONFIGS, CENSUS = 2, 3, 15, 60
PREPARATIONS_A_POLL = 100
MISSES = 2  # Failed readings through which a pending build keeps its reason.
STAYS = 3  # Polls for which `active_tasks` must be too high. For a moment it is ahead of the events.
HISTORY = 100  # Finished builds read at the start, and as many failed ones from before those.
MOST_STREAMS, HISTORY_STREAMS = 2000, 4
WAIT_FOR_RUNNING, WAIT_FOR_HISTORY = 60, 8
GATHER = 0.1


async def follow(settings: Settings, feed: Feed) -> None:
    async with ConcourseApi(settings) as api:
        ever: set[str] = set()
        while True:
            user = await access.read_user(api)
            ever.update(user.teams or ())
            info = await api.get("info", wire.Info)
            lost = [team for team in ever if not user.sees(team)]
            await Connector(api, feed, user, info, lost, keep_logs=settings.keep_logs).run()


class Connector:
    def __init__(
        self, api: ConcourseApi, feed: Feed, user: wire.User, info: wire.Info, lost: Collection[str], *, keep_logs: bool
    ) -> None:
        self.api, self.feed, self.user, self.info, self.lost = api, feed, user, info, lost
        self.keep_logs = keep_logs
        self.discovery = Discovery(api)
        self.pipelines = Pipelines(api)
        self.fleet = Fleet([], {}, frozenset(), info.worker_version, admin=user.is_admin)
        self.nodes: dict[str, facts.Node] = {}
        self.excess: deque[dict[str, int]] = deque([{}] * STAYS, maxlen=STAYS)
        self.reading_workers = asyncio.Lock()
        self.workers_read_at = float("-inf")
        self.watches: dict[int, BuildWatcher] = {}
        self.done: set[int] = set()  # Finished builds that polls still list.
        self.scheduler_paused = False
        self.polls = 0
        self.census_due = True
        self.tasks = asyncio.TaskGroup()
        self.streams, self.history = asyncio.Semaphore(MOST_STREAMS), asyncio.Semaphore(HISTORY_STREAMS)
        self.outbox: list[Fact] = []
        self.posted = asyncio.Event()

    async def run(self) -> None:
        """Returns when the user's teams change, since builds have then come into view or left it."""
        try:
            async with self.tasks:
                await self.start()
                sender = self.tasks.create_task(self.keep_sending())
                while True:
                    await self.report()
                    await asyncio.sleep(POLL)
                    if not await self.poll():
                        break
                for task in (sender, *(watch.task for watch in self.watches.values() if watch.task)):
                    task.cancel()
        except ExceptionGroup as group:
            raise first_of(group) from None

    def post(self, stated: list[Fact]) -> None:
        if stated:
            self.outbox += stated
            self.posted.set()

    async def keep_sending(self) -> None:
        while await self.posted.wait():
            await asyncio.sleep(GATHER)
            await self.send()

    async def send(self, *last: Fact) -> None:
        stated, self.outbox = [*self.outbox, *last], []
        self.posted.clear()
        await self.feed.send(stated)

    async def report(self) -> None:
        due, self.census_due = self.census_due or self.polls % CENSUS == 0, False
        await self.send(*([self.census()] if due else []))
        detail = access.outlook(self.info, self.user, self.lost)
        unread = sum(watch.troubled or (self.streams.locked() and watch.position < 0) for watch in self.started())
        if unread:
            detail += f" The events of {counted(unread, 'build')} cannot be read now, so some waits may be missing."
        await self.feed.heard(detail)

    def census(self) -> facts.Census:
        watches = [watch for watch in self.watches.values() if not watch.over]
        placed = [placement for watch in watches for placement in watch.steps.placed.values()]
        nodes = {*self.fleet.workers, *(p.worker for p in placed if p.worker not in self.fleet.missing)}
        queues = frozenset(watch.emitter.work for watch in watches if watch.emitter.waits)
        works = frozenset(watch.emitter.work for watch in watches)
        return facts.Census(time.time(), frozenset(nodes), frozenset(p.key for p in placed), queues, works)

    def started(self) -> list[BuildWatcher]:
        return [watch for watch in self.watches.values() if watch.task and not watch.over]

    async def start(self) -> None:
        await self.read_workers()
        teams = list(self.user.teams or ())
        if self.user.is_admin:
            teams = [team.name for team in await self.api.find("teams", list[wire.Reference]) or ()]
        found = await self.discovery.first(teams)
        builds = sorted((build for build in found.values() if not build.is_check), key=lambda build: -build.id)
        finished = [build for build in builds if build.finished]
        history = finished[:HISTORY] + [build for build in finished[HISTORY:] if build.failed][:HISTORY]
        self.done = {build.id for build in finished}
        self.post([facts.Work(b.key, b.end_time or time.time(), reference=str(b.id), ended=True) for b in finished])
        for build in [build for build in builds if not build.finished] + history:
            self.adopt(build, live=build.pending)
        await self.explain_pending(len(self.watches))
        began = time.monotonic()
        while behind := [watch for watch in self.started() if not (watch.caught_up or watch.troubled)]:
            running = any(not watch.build.finished for watch in behind)
            if time.monotonic() - began > (WAIT_FOR_RUNNING if running else WAIT_FOR_HISTORY):
                break
            await asyncio.sleep(GATHER)
        self.workers_read_at = float("-inf")
        await self.read_workers()
        self.promote()

    def promote(self) -> None:
        """States how builds from before this connection stand, now that their past has been read."""
        for watch in self.started():
            if not watch.live and watch.caught_up:
                watch.live = True
                watch.tell()

    def adopt(self, build: wire.Build, *, live: bool) -> None:
        self.watches[build.id] = watch = BuildWatcher(build, self, live=live, keep_logs=self.keep_logs)
        self.open_stream(watch)

    def open_stream(self, watch: BuildWatcher) -> None:
        if watch.task is None and not watch.build.pending:
            watch.task = self.tasks.create_task(watch.run(self.history if watch.build.finished else self.streams))

    async def poll(self) -> bool:
        self.polls += 1
        self.forget_ended()
        unfinished = {pk for pk, watch in self.watches.items() if not watch.build.finished}
        found = await self.discovery.next(unfinished)
        gone = unfinished - found.keys()
        # A deleted build and one that the user may no longer see leave the list in the same way.
        if gone or self.polls % ACCESS == 0:
            user = await access.read_user(self.api)
            if (user.is_admin, set(user.teams or ())) != (self.user.is_admin, set(self.user.teams or ())):
                return False
        if self.polls % CENSUS == 0:
            self.info = await self.api.get("info", wire.Info)
        for pk in gone:
            self.watches.pop(pk).drop()
        self.take(found)
        await self.read_workers(counts=True)
        self.promote()
        await self.explain_pending(PREPARATIONS_A_POLL)
        return True

    def forget_ended(self) -> None:
        for pk in [pk for pk, watch in self.watches.items() if watch.over]:
            self.done.add(pk)
            # A finished step makes its worker known, even one that is long gone.
            workers = self.watches.pop(pk).steps.workers
            self.census_due |= not workers <= self.fleet.workers.keys()
        self.done = {pk for pk in self.done if pk >= self.discovery.floor}
        self.pipelines.keep_only({watch.build.pipeline_id for watch in self.watches.values()})

    def take(self, found: Builds) -> None:
        for pk, build in sorted(found.items()):
            watch = self.watches.get(pk)
            if watch and build != watch.build:
                if watch.build.pending and build.key != watch.emitter.work:  # Its pipeline or job was renamed.
                    watch.drop()
                    self.adopt(build, live=True)
                else:
                    watch.update(build)
                    self.open_stream(watch)
            elif not (watch or build.is_check or pk in self.done):
                self.adopt(build, live=True)

    async def read_workers(self, *, counts: bool = False) -> None:
        async with self.reading_workers:
            if not counts and time.monotonic() < self.workers_read_at + POLL / 4:
                return
            # Taken first: a worker that a step was on before the list was read cannot be merely new.
            in_use = {p.worker for w in self.started() if w.sees_workers for p in w.steps.placed.values()}
            workers = await self.api.get("workers", list[wire.Worker])
            self.workers_read_at = time.monotonic()
            if counts:
                self.count_tasks(workers)
            stays = {worker.name: min(excess.get(worker.name, 0) for excess in self.excess) for worker in workers}
            missing = frozenset(in_use - stays.keys())
            fleet = Fleet(workers, stays, missing, self.info.worker_version, admin=self.user.is_admin)
            if not fleet.same_as(self.fleet):
                self.adopt_fleet(fleet)

    def count_tasks(self, workers: list[wire.Worker]) -> None:
        watches = self.started()
        placed = (placement for watch in watches for placement in watch.steps.placed.values())
        seen = Counter(p.worker for p in placed if p.own and p.step.leaf.kind == "task")
        blind = any(watch.troubled or not (watch.live or watch.build.finished) for watch in watches)
        self.excess.append({} if blind else {w.name: max(w.active_tasks - seen[w.name], 0) for w in workers})

    def adopt_fleet(self, fleet: Fleet) -> None:
        self.census_due |= bool(self.fleet.workers.keys() - fleet.workers.keys())
        nodes = {name: fleet.node(name, 0) for name in fleet.workers}
        self.post([fleet.node(name, time.time()) for name, node in nodes.items() if node != self.nodes.get(name)])
        self.fleet, self.nodes = fleet, nodes
        for watch in self.started():
            watch.reconsider()

    async def explain_pending(self, most: int) -> None:
        waiting = [watch for watch in self.watches.values() if watch.build.pending]
        if not waiting:
            return
        old = time.monotonic() - (PREPARATIONS - 0.5) * POLL
        due = sorted((w for w in waiting if w.readiness.read_at < old), key=lambda watch: watch.readiness.read_at)
        async with asyncio.TaskGroup() as group:
            for watch in due[:most]:
                group.create_task(self.read_preparation(watch))
        if self.user.is_admin and self.polls % ACCESS == 0 and access.release(self.info) >= (8, 2):
            components = await self.api.find("components", list[wire.Component]) or ()
            self.scheduler_paused = any(part.name == "scheduler" and part.paused for part in components)
        builds = defaultdict(list)
        for watch in self.watches.values():
            if not (watch.over or watch.build.finished):
                builds[watch.build.pipeline_id].append((watch.build, watch.readiness.preparation))
        lines = {pk: pending.PipelineBuilds(builds[pk]) for pk in {watch.build.pipeline_id for watch in waiting}}
        for watch in waiting:
            if watch.readiness.read_at > float("-inf"):
                self.explain(watch, lines[watch.build.pipeline_id])

    def explain(self, watch: BuildWatcher, line: pending.PipelineBuilds) -> None:
        now, build = time.time(), watch.build
        case = pending.PendingExplainer(
            build,
            watch.readiness.preparation,
            self.pipelines.of(build),
            line,
            age=now - watch.seen_at,
            now=now,
            waits_for_checks=access.release(self.info) >= (8, 2),
            scheduler_paused=self.scheduler_paused,
        )
        self.post(list(watch.emitter.queue(() if watch.forbidden else (case.explain(),), now)))

    async def read_preparation(self, watch: BuildWatcher) -> None:
        build, state = watch.build, watch.readiness
        preparation: wire.Preparation | None
        try:
            preparation = await self.api.get_once(f"builds/{build.id}/preparation", wire.Preparation)
        except StatusError as answer:
            watch.forbidden, state.misses = answer.status in (403, 404), state.misses + 1
            preparation = state.preparation if state.misses <= MISSES and not watch.forbidden else None
        else:
            watch.forbidden, state.misses = False, 0
        now = time.monotonic()
        if preparation != state.preparation:
            state.preparation, state.changed_at = preparation, now
        state.read_at = now
        if preparation is None or pending.is_paused(preparation):
            return
        digest = await self.pipelines.read_config(build, max(state.changed_at - POLL, now - CONFIGS * POLL))
        job = digest.jobs.get(build.job_name)
        if job is None or job.inputs:
            await self.pipelines.read_resources(build)
        for name in pending.input_errors(build, preparation):
            await self.pipelines.read_check_error(
                build, job.inputs[name].resource if job and name in job.inputs else name
            )


def first_of(error: Exception) -> Exception:
    return first_of(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error
