"""Works out what has to happen for each started build to end, and for each of its waiting steps to go on."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from dashboard.facts import Reason, Verdict
from dashboard.sources.concourse import fly, wire
from dashboard.sources.concourse.build_facts import worker_problem
from dashboard.sources.concourse.dependencies import Blocker, Condition, any_of
from dashboard.sources.concourse.history import JobHistory
from dashboard.sources.concourse.steps import Placement, Step
from dashboard.sources.concourse.watch import BuildWatcher
from dashboard.sources.concourse.workers import Fleet, WorkerRequirements
from dashboard.wording import clock_time, duration

# A step is overdue after this many times its job's longest recent success, but never in under LONG_WAIT.
OVERDUE_FACTOR = 3
LONG_WAIT = 600
LONG_START = 1800
LONG_WITHOUT_HISTORY = 3 * 3600
JUST_FREED = 90  # Containers are collected, and then counted by a heartbeat, every 30 s.


@dataclass
class WorkerUse:
    tasks: list[Condition] = field(default_factory=list)  # A task frees its slot when it ends.
    builds: list[Condition] = field(default_factory=list)  # A build keeps its containers until it ends.


class RunningBuilds:
    def __init__(
        self,
        watchers: Sequence[BuildWatcher],
        fleet: Fleet,
        history: JobHistory,
        freed_at: dict[str, float],
        now: float,
    ) -> None:
        """`freed_at` says when a finished build last left each worker."""
        self.fleet, self.history, self.freed_at, self.now = fleet, history, freed_at, now
        self.ends = {watcher.build.id: Condition(build=watcher.build) for watcher in watchers}
        # Each build has a condition for each placement, under its key, and for each wait, under its reason.
        self.waits: dict[int, dict[str, Condition]] = {pk: {} for pk in self.ends}
        self.use: dict[str, WorkerUse] = defaultdict(WorkerUse)
        self.gets: dict[tuple[str, str], list[Condition]] = defaultdict(list)
        self.rooms: dict[tuple[WorkerRequirements, bool], Condition] = {}
        self.workers: dict[tuple[str, bool, bool], Condition] = {}
        self.locks: dict[tuple[str, str], Condition] = {}
        for add in self.add_placements, self.add_waiting_steps, self.add_locked_steps:
            for watcher in watchers:
                add(watcher)
        for watcher in watchers:
            end = self.ends[watcher.build.id]
            end.parts = list(self.waits[watcher.build.id].values())
            if not end.parts:
                since = watcher.steps.time or watcher.build.start_time
                end.blocker = self.overdue(watcher.build, f"{watcher.build.title} has shown no progress", since)

    def add_placements(self, watcher: BuildWatcher) -> None:
        for worker in watcher.steps.workers:
            self.use[worker].builds.append(self.ends[watcher.build.id])
        for key, placed in watcher.steps.placed.items():
            ends = self.waits[watcher.build.id][key] = Condition(blocker=self.placement_blocker(watcher, placed))
            if placed.own and placed.step.leaf.kind == "task":
                self.use[placed.worker].tasks.append(ends)
            elif placed.own and placed.step.leaf.kind == "get":
                self.gets[fetched_by(placed.step)].append(ends)

    def placement_blocker(self, watcher: BuildWatcher, placed: Placement) -> Blocker | None:
        build, starting = watcher.build, placed.started_at is None
        step = f"{placed.step.title} of {build.title}"
        for worker, relation in (placed.worker, "is on"), (placed.source if starting else "", "needs a volume from"):
            if problem := worker_problem(worker, self.fleet, sees_workers=watcher.sees_workers):
                advice = f"Bring the worker back, or abort {build.title}: {fly.abort(build)}."
                return Blocker(
                    Verdict.UNKNOWN, f"The {step} {relation} {worker}, which {problem}.", advice, build.team_name
                )
        if starting:
            return self.overdue(build, f"The {step} has been starting", placed.placed_at, LONG_START)
        return self.overdue(build, f"The {step} has been running", placed.started_at or 0)

    def overdue(self, build: wire.Build, what: str, since: float, most: float = float("inf")) -> Blocker | None:
        usual = self.history.longest_success(build)
        allowed = LONG_WITHOUT_HISTORY if usual is None else max(OVERDUE_FACTOR * usual, LONG_WAIT)
        if not 0 < since < self.now - min(allowed, most):
            return None
        compared = "" if usual is None else f", and the job's recent builds took at most {duration(usual)}"
        advice = f"Look at the output of {build.title}. If it hangs, abort it: {fly.abort(build)}."
        return Blocker(Verdict.UNKNOWN, f"{what} since {clock_time(since)}{compared}.", advice, build.team_name)

    def add_waiting_steps(self, watcher: BuildWatcher) -> None:
        if steps := list(watcher.steps.waiting.values()):
            rooms = []
            for step, required in zip(steps, watcher.emitter.requirements(), strict=True):
                rooms.append(self.room_for(required, long=(step.waiting_since or self.now) < self.now - LONG_WAIT))
                if step.leaf.kind == "get" and step.waiting_part == step.id:  # It took its lock before it waited.
                    self.gets[fetched_by(step)].append(rooms[-1])
            self.waits[watcher.build.id][Reason.CAPACITY] = Condition(rooms)

    def room_for(self, required: WorkerRequirements, *, long: bool) -> Condition:
        if (required, long) not in self.rooms:
            workers = self.fleet.match(required).workers
            room = any_of(self.room_on(worker, is_task=required.is_task, long=long) for worker in workers)
            if not workers:
                advice = "Compare the step's tags and platform with `fly workers`."
                room.blocker = Blocker(Verdict.UNKNOWN, "No running worker is seen to match a waiting step.", advice)
            self.rooms[required, long] = room
        return self.rooms[required, long]

    def room_on(self, worker: wire.Worker, *, is_task: bool, long: bool) -> Condition:
        key = worker.name, is_task, long
        if key not in self.workers:
            # Concourse counts tasks only under a limit of tasks, so a worker without any is at another limit.
            by_tasks = is_task and worker.active_tasks > 0
            self.workers[key] = any_of(self.task_slots(worker, long=long) if by_tasks else self.containers(worker))
        return self.workers[key]

    def task_slots(self, worker: wire.Worker, *, long: bool) -> Iterator[Condition]:
        tasks = self.use[worker.name].tasks
        yield from tasks
        if not self.fleet.unaccounted.get(worker.name):
            if worker.active_tasks > len(tasks):  # The count and the events differ for a moment.
                yield Condition()
        elif self.fleet.admin:
            problem = f"Concourse counts a task on {worker.name} that does not run."
            advice = f"Recreate {worker.name} to reset its leaked active_tasks."
            yield Condition(blocker=Blocker(Verdict.NEEDS_ACTION, problem, advice))
        else:
            problem = (
                f"Tasks that whywait cannot see hold {worker.name}, and the wait is over {duration(LONG_WAIT)} old."
            )
            advice = "They may be another team's. Have an admin look for them, or for a leaked slot."
            yield Condition(blocker=Blocker(Verdict.UNKNOWN, problem, advice) if long else None)

    def containers(self, worker: wire.Worker) -> Iterator[Condition]:
        yield from self.use[worker.name].builds
        problem = f"No build that holds containers on {worker.name} is seen to be on its way to an end."
        advice = "Checks and failed builds keep containers too: see `fly containers`. Raise the limit, or add a worker."
        just_freed = self.freed_at.get(worker.name, 0) > self.now - JUST_FREED
        yield Condition(blocker=None if just_freed else Blocker(Verdict.UNKNOWN, problem, advice))

    def add_locked_steps(self, watcher: BuildWatcher) -> None:
        if steps := watcher.steps.locked.values():
            self.waits[watcher.build.id][Reason.INPUTS] = Condition([self.lock_of(step) for step in steps])

    def lock_of(self, step: Step) -> Condition:
        key = fetched_by(step)
        if key in self.gets:
            if key not in self.locks:
                self.locks[key] = any_of(self.gets[key])
            return self.locks[key]
        if (step.locked_since or self.now) > self.now - LONG_WAIT:
            return Condition()
        problem = f"No get is seen to hold the lock, and the wait is over {duration(LONG_WAIT)} old."
        return Condition(blocker=Blocker(Verdict.UNKNOWN, problem, "Have an admin look for a get that hangs."))


def fetched_by(step: Step) -> tuple[str, str]:
    """Returns what a get fetches, as far as its plan shows. The get that follows a put shows no version."""
    return step.leaf.type, step.leaf.version or step.leaf.name
