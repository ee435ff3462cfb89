"""Follows one Concourse: polls its builds and workers, and runs a watcher for each unfinished build."""

import asyncio
import time
from collections import Counter, defaultdict, deque
from collections.abc import Collection

from msgspec.structs import replace

from dashboard import facts
from dashboard.facts import Fact
from dashboard.sources.base import Feed, Settings
from dashboard.sources.concourse import access, inputs, pending, wire
from dashboard.sources.concourse.api import ConcourseApi, StatusError
from dashboard.sources.concourse.dependencies import blocked, find_blockers
from dashboard.sources.concourse.discovery import Builds, Discovery
from dashboard.sources.concourse.history import JobHistory
from dashboard.sources.concourse.pipeline_builds import PipelineBuilds, input_errors, is_paused
from dashboard.sources.concourse.pipelines import Pipelines
from dashboard.sources.concourse.running import RunningBuilds
from dashboard.sources.concourse.watch import BuildWatcher
from dashboard.sources.concourse.workers import Fleet
from dashboard.wording import counted

POLL = 2.0
# Each of these is read or sent once in so many polls.
PREPARATIONS, ACCESS, CONFIGS, CENSUS = 2, 3, 15, 60
PREPARATIONS_A_POLL = 100
MISSES = 2  # A pending build keeps its reason through this many failed readings.
# `active_tasks` must be too high for this many polls to count, since for a moment it is ahead of the events.
EXCESS_POLLS = 3
HISTORY = 100  # This many finished builds are read at the start, and as many failed ones from before those.
MOST_STREAMS, HISTORY_STREAMS = 2000, 4
WAIT_FOR_RUNNING, WAIT_FOR_HISTORY = 60, 8
GATHER = 0.1


async def follow(settings: Settings, feed: Feed) -> None:
    async with ConcourseApi(settings) as api:
        teams_seen: set[str] = set()
        while True:
            user = await access.read_user(api)
            teams_seen.update(user.teams or ())
            info = await api.get("info", wire.Info)
            lost = [team for team in teams_seen if not user.sees(team)]
            await Connector(api, feed, user, info, lost, keep_logs=settings.keep_logs).run()


class Connector:
    """A connector lasts while the user's teams stay the same. It gathers its watchers' facts and sends them."""

    def __init__(
        self, api: ConcourseApi, feed: Feed, user: wire.User, info: wire.Info, lost: Collection[str], *, keep_logs: bool
    ) -> None:
        self.api, self.feed, self.user, self.info, self.lost = api, feed, user, info, lost
        self.keep_logs = keep_logs
        self.discovery = Discovery(api)
        self.pipelines = Pipelines(api)
        self.fleet = Fleet([], {}, frozenset(), info.worker_version, admin=user.is_admin)
        self.nodes: dict[str, facts.Node] = {}
        self.excess: deque[dict[str, int]] = deque([{}] * EXCESS_POLLS, maxlen=EXCESS_POLLS)
        self.reading_workers = asyncio.Lock()
        self.workers_read_at = float("-inf")
        self.watches: dict[int, BuildWatcher] = {}
        self.done: set[int] = set()  # These builds have finished, but polls still list them.
        self.job_history = JobHistory()
        self.freed_at: dict[str, float] = {}  # This says when a finished build last left each worker.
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
                for task in (sender, *(watcher.task for watcher in self.watches.values() if watcher.task)):
                    task.cancel()
        except ExceptionGroup as group:
            raise first_of(group) from None

    def post(self, new_facts: list[Fact]) -> None:
        if new_facts:
            self.outbox += new_facts
            self.posted.set()

    async def keep_sending(self) -> None:
        while await self.posted.wait():
            await asyncio.sleep(GATHER)
            await self.send()

    async def send(self, *last: Fact) -> None:
        new_facts, self.outbox = [*self.outbox, *last], []
        self.posted.clear()
        await self.feed.send(new_facts)

    async def report(self) -> None:
        due, self.census_due = self.census_due or self.polls % CENSUS == 0, False
        await self.send(*([self.census()] if due else []))
        detail = access.describe_access(self.info, self.user, self.lost)
        unread = sum(watcher.failing or (self.streams.locked() and watcher.position < 0) for watcher in self.started())
        if unread:
            detail += f" The events of {counted(unread, 'build')} cannot be read now, so some waits may be missing."
        await self.feed.heard(detail)

    def census(self) -> facts.Census:
        watches = [watcher for watcher in self.watches.values() if not watcher.over]
        placed = [placement for watcher in watches for placement in watcher.steps.placed.values()]
        nodes = {*self.fleet.workers, *(p.worker for p in placed if p.worker not in self.fleet.missing)}
        queues = frozenset(watcher.emitter.work for watcher in watches if watcher.emitter.waits)
        works = frozenset(watcher.emitter.work for watcher in watches)
        return facts.Census(time.time(), frozenset(nodes), frozenset(p.key for p in placed), queues, works)

    def started(self) -> list[BuildWatcher]:
        return [watcher for watcher in self.watches.values() if watcher.task and not watcher.over]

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
        self.post(
            [
                facts.Work(
                    b.key, b.end_time or time.time(), reference=str(b.id), ended=True, outcome=wire.OUTCOMES[b.status]
                )
                for b in finished
            ]
        )
        for build in [build for build in builds if not build.finished] + history:
            self.add_watcher(build, live=build.pending)
        for build in finished:
            self.job_history.add(build)
        # Concourse gives no time of creation, but ids rise, so a build existed when any later one started.
        existed_at = time.time()
        for pk in sorted(found, reverse=True):
            existed_at = min(existed_at, found[pk].start_time or existed_at)
            if pk in self.watches:
                self.watches[pk].existed_at = existed_at
        await self.read_pending(len(self.watches))
        began = time.monotonic()
        while behind := [watcher for watcher in self.started() if not (watcher.caught_up or watcher.failing)]:
            running = any(not watcher.build.finished for watcher in behind)
            if time.monotonic() - began > (WAIT_FOR_RUNNING if running else WAIT_FOR_HISTORY):
                break
            await asyncio.sleep(GATHER)
        self.workers_read_at = float("-inf")
        await self.read_workers()
        self.explain()
        self.mark_caught_up_live()

    def mark_caught_up_live(self) -> None:
        """Emits the current state of builds from before this connection, once their past events have been read."""
        for watcher in self.started():
            if not watcher.live and watcher.caught_up:
                watcher.live = True
                watcher.emit_changes()

    def add_watcher(self, build: wire.Build, *, live: bool) -> None:
        self.watches[build.id] = watcher = BuildWatcher(build, self, live=live, keep_logs=self.keep_logs)
        self.open_stream(watcher)

    def open_stream(self, watcher: BuildWatcher) -> None:
        if watcher.task is None and not watcher.build.pending:
            watcher.task = self.tasks.create_task(watcher.run(self.history if watcher.build.finished else self.streams))

    async def poll(self) -> bool:
        self.polls += 1
        self.forget_ended()
        unfinished = {pk for pk, watcher in self.watches.items() if not watcher.build.finished}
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
        self.update_watchers(found)
        await self.read_workers(counts=True)
        self.mark_caught_up_live()
        await self.read_pending(PREPARATIONS_A_POLL)
        self.explain()
        return True

    def forget_ended(self) -> None:
        for pk in [pk for pk, watcher in self.watches.items() if watcher.over]:
            self.done.add(pk)
            self.remember(self.watches[pk])
            # A finished step makes its worker known, even one that is long gone.
            workers = self.watches.pop(pk).steps.workers
            self.census_due |= not workers <= self.fleet.workers.keys()
        self.done = {pk for pk in self.done if pk >= self.discovery.floor}
        self.pipelines.keep_only({watcher.build.pipeline_id for watcher in self.watches.values()})

    def remember(self, watcher: BuildWatcher) -> None:
        """Records a build's end, which either its events or a poll may show first."""
        build, steps = watcher.build, watcher.steps
        build = build if build.finished else replace(build, status=steps.status, end_time=int(steps.time))
        self.job_history.add(build)
        for worker in steps.workers & self.fleet.workers.keys():
            self.freed_at[worker] = max(self.freed_at.get(worker, 0), build.end_time)

    def update_watchers(self, found: Builds) -> None:
        for pk, build in sorted(found.items()):
            watcher = self.watches.get(pk)
            if watcher and build != watcher.build:
                if watcher.build.pending and build.key != watcher.emitter.work:  # Its pipeline or job was renamed.
                    watcher.drop()
                    self.add_watcher(build, live=True)
                else:
                    watcher.update(build)
                    self.open_stream(watcher)
            elif not (watcher or build.is_check or pk in self.done):
                self.add_watcher(build, live=True)

    async def read_workers(self, *, counts: bool = False) -> None:
        async with self.reading_workers:
            if not counts and time.monotonic() < self.workers_read_at + POLL / 4:
                return
            # This is read first, because a worker that a step was on before the list was read cannot be merely new.
            in_use = {p.worker for w in self.started() if w.sees_workers for p in w.steps.placed.values()}
            workers = await self.api.get("workers", list[wire.Worker])
            self.workers_read_at = time.monotonic()
            if counts:
                self.count_tasks(workers)
            lasting_excess = {
                worker.name: min(excess.get(worker.name, 0) for excess in self.excess) for worker in workers
            }
            missing = frozenset(in_use - lasting_excess.keys())
            fleet = Fleet(workers, lasting_excess, missing, self.info.worker_version, admin=self.user.is_admin)
            if not fleet.same_as(self.fleet):
                self.set_fleet(fleet)

    def count_tasks(self, workers: list[wire.Worker]) -> None:
        """Records how far each worker's `active_tasks` is above the tasks seen on it, which reveals a leaked slot."""
        watches = self.started()
        placed = (placement for watcher in watches for placement in watcher.steps.placed.values())
        seen = Counter(p.worker for p in placed if p.own and p.step.leaf.kind == "task")
        incomplete = any(watcher.failing or not (watcher.live or watcher.build.finished) for watcher in watches)
        self.excess.append({} if incomplete else {w.name: max(w.active_tasks - seen[w.name], 0) for w in workers})

    def set_fleet(self, fleet: Fleet) -> None:
        self.census_due |= bool(self.fleet.workers.keys() - fleet.workers.keys())
        nodes = {name: fleet.node(name, 0) for name in fleet.workers}
        self.post([fleet.node(name, time.time()) for name, node in nodes.items() if node != self.nodes.get(name)])
        self.fleet, self.nodes = fleet, nodes
        self.freed_at = {worker: at for worker, at in self.freed_at.items() if worker in nodes}
        for watcher in self.started():
            watcher.emit_worker_changes()

    async def read_pending(self, most: int) -> None:
        waiting = [watcher for watcher in self.watches.values() if watcher.build.pending]
        if not waiting:
            return
        old = time.monotonic() - (PREPARATIONS - 0.5) * POLL
        due = sorted((w for w in waiting if w.readiness.read_at < old), key=lambda watcher: watcher.readiness.read_at)
        async with asyncio.TaskGroup() as group:
            for watcher in due[:most]:
                group.create_task(self.read_preparation(watcher))
        if self.user.is_admin and self.polls % ACCESS == 0 and access.release(self.info) >= (8, 2):
            components = await self.api.find("components", list[wire.Component]) or ()
            self.scheduler_paused = any(part.name == "scheduler" and part.paused for part in components)

    def explain(self) -> None:
        """Explains pending builds, and gives every wait the verdict of what it waits on. It makes no requests."""
        now, unfinished = time.time(), []
        for watcher in self.watches.values():
            if watcher.over or watcher.build.finished:
                self.remember(watcher)
            else:
                unfinished.append(watcher)
        started = [watcher for watcher in unfinished if not watcher.build.pending]
        running = RunningBuilds(started, self.fleet, self.job_history, self.freed_at, now)
        by_pipeline = defaultdict(list)
        for watcher in unfinished:
            by_pipeline[watcher.build.pipeline_id].append(watcher)
        explained = []
        for watchers in by_pipeline.values():
            if waiting := [w for w in watchers if w.build.pending and w.readiness.read_at > float("-inf")]:
                pairs = [(watcher.build, watcher.readiness.preparation) for watcher in watchers]
                builds = PipelineBuilds(self.pipelines.of(waiting[0].build), pairs, running.ends, self.job_history)
                explained += [(w, self.explainer(w, builds, now).explain(), builds.ends[w.build.id]) for w in waiting]
        blockers = find_blockers([*running.ends.values(), *(end for _, _, end in explained)])
        for watcher, wait, end in explained:
            explanation = blocked(wait.explanation, blockers.get(end), watcher.build.team_name)
            waits = () if watcher.forbidden else (replace(wait, explanation=explanation),)
            self.post(list(watcher.emitter.queue(waits, now)))
        for watcher in started:
            conditions = running.waits[watcher.build.id]
            watcher.set_blockers({key: blockers[part] for key, part in conditions.items() if part in blockers})

    def explainer(self, watcher: BuildWatcher, builds: PipelineBuilds, now: float) -> pending.PendingExplainer:
        return pending.PendingExplainer(
            watcher.build,
            watcher.readiness.preparation,
            builds,
            self.fleet,
            age=now - watcher.existed_at,
            now=now,
            steady_since=watcher.readiness.steady_since,
            sees_workers=watcher.sees_workers,
            waits_for_checks=access.release(self.info) >= (8, 2),
            scheduler_paused=self.scheduler_paused,
        )

    async def read_preparation(self, watcher: BuildWatcher) -> None:
        build, state = watcher.build, watcher.readiness
        preparation: wire.Preparation | None
        try:
            preparation = await self.api.get_once(f"builds/{build.id}/preparation", wire.Preparation)
        except StatusError as answer:
            watcher.forbidden, state.misses = answer.status in (403, 404), state.misses + 1
            preparation = state.preparation if state.misses <= MISSES and not watcher.forbidden else None
        else:
            watcher.forbidden, state.misses = False, 0
        now = time.monotonic()
        if preparation != state.preparation:
            state.preparation, state.changed_at = preparation, now
            state.steady_since = time.time() if self.polls else 0
        state.read_at = now
        if preparation and preparation.paused_pipeline == wire.BLOCKING:
            await self.pipelines.read_archived(build)
        if preparation is None or is_paused(preparation):
            return
        digest = await self.pipelines.read_config(build, max(state.changed_at - POLL, now - CONFIGS * POLL))
        job = digest.jobs.get(build.job_name)
        if job is None or job.inputs:
            await self.pipelines.read_resources(build)
        errors, wanted = input_errors(build, preparation), job.inputs if job else {}
        for name in dict.fromkeys([*errors, *(name for name in wanted if not wanted[name].passed)]):
            resource = wanted[name].resource if name in wanted else name
            await self.pipelines.read_check(build, resource, may_hang=self.may_hang)

    def may_hang(self, check: wire.Check) -> bool:
        return self.fleet.any_stalled or inputs.is_long(check, time.time())


def first_of(error: Exception) -> Exception:
    return first_of(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error
