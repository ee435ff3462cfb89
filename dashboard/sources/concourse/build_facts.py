"""Turns what is known of one build into facts, stating only what has changed."""

from collections.abc import Iterator

from msgspec.structs import replace

from dashboard import facts
from dashboard.explain.reasons import usual
from dashboard.facts import Evidence, Explanation, Fact, Reason, Verdict, Wait
from dashboard.sources.concourse import capacity, fly, wire
from dashboard.sources.concourse.dependencies import Blocker, blocked
from dashboard.sources.concourse.pipelines import PipelineSummary
from dashboard.sources.concourse.steps import Placement, StepFailure, Steps
from dashboard.sources.concourse.workers import NO_WORKERS, Fleet, WorkerRequirements
from dashboard.wording import listed


class BuildFactEmitter:
    def __init__(self, build: wire.Build, steps: Steps) -> None:
        self.work = build.key
        self.build = build
        self.steps = steps
        self.pipeline: PipelineSummary | None = None  # This is the configuration as it was when a step first waited.
        self.waits: tuple[Wait, ...] | None = None
        self.diagnosis: facts.Diagnosis | None = None
        self.unreachable: dict[str, str] = {}  # This says, for each allocation, what is wrong with its worker.
        self.blockers: dict[str, Blocker] = {}  # The key is that of a placement, or the reason of a wait.

    def queue(self, waits: tuple[Wait, ...], time: float) -> Iterator[Fact]:
        if waits != self.waits:
            self.waits = waits
            yield facts.Queue(self.work, time, waits)

    def changes(self, fleet: Fleet, now: float, *, sees_workers: bool) -> Iterator[Fact]:
        """Yields the facts that the events since the last call have changed."""
        steps = self.steps
        if steps.queue_changed_at is not None or self.waits is None:
            yield from self.waiting(fleet, steps.queue_changed_at or self.build.start_time or steps.time or now)
        for placement in steps.moved.values():
            yield self.allocation(placement, fleet, now, sees_workers=sees_workers)
        for failure in steps.failures:
            yield from self.failure(failure, fleet)
        steps.moved, steps.failures, steps.queue_changed_at = {}, [], None

    def worker_changes(self, fleet: Fleet, now: float, *, sees_workers: bool) -> Iterator[Fact]:
        """Yields the facts that a change in the workers has changed."""
        if self.steps.waiting:
            yield from self.waiting(fleet, now)
        for key, placement in self.steps.placed.items():
            if worker_problem(placement.worker, fleet, sees_workers=sees_workers) != self.unreachable.get(key, ""):
                yield replace(self.allocation(placement, fleet, now, sees_workers=sees_workers), time=now)

    def blocker_changes(
        self, blockers: dict[str, Blocker], fleet: Fleet, now: float, *, sees_workers: bool
    ) -> Iterator[Fact]:
        """Takes new blockers, and yields the facts that they change."""
        before, self.blockers = self.blockers, blockers
        if blockers != before:
            yield from self.waiting(fleet, now)
            for key, placement in self.steps.placed.items():
                if placement.started_at is None and blockers.get(key) != before.get(key):
                    yield replace(self.allocation(placement, fleet, now, sees_workers=sees_workers), time=now)

    def requirements(self) -> list[WorkerRequirements]:
        """Returns what each waiting step asks of a worker."""
        leaves, pipeline = self.steps.leaves, self.pipeline or PipelineSummary()
        return [
            capacity.requirements_of(self.build, step, leaves.get(step.waiting_part), pipeline)
            for step in self.steps.waiting.values()
        ]

    def waiting(self, fleet: Fleet, time: float) -> Iterator[Fact]:
        waits, diagnosis = [], None
        if waiting := list(self.steps.waiting.values()):
            diagnosis, pool = capacity.diagnose(waiting, self.requirements(), fleet, self.blockers.get(Reason.CAPACITY))
            if diagnosis != self.diagnosis:
                yield replace(diagnosis, time=time)
            since = waiting[0].waiting_since
            evidence = Evidence("scheduler", f"waiting-for-worker: {waiting[0].title}.", since)
            explanation = replace(diagnosis.explanation, evidence=(evidence,))
            waits.append(Wait(explanation, len(waiting), pool, diagnosis=diagnosis.key, since=since))
        if locked := list(self.steps.locked.values()):
            names = listed([step.title for step in locked])
            summary = f"Waiting for an input: another step is fetching the same version as {names}."
            explanation = Explanation(Reason.INPUTS, Verdict.CLEARS, summary, "Clears when that get ends.")
            explanation = blocked(explanation, self.blockers.get(Reason.INPUTS), self.build.team_name)
            waits.append(Wait(explanation, len(locked), since=locked[0].locked_since))
        self.diagnosis = diagnosis
        yield from self.queue(tuple(waits), time)

    def allocation(self, placed: Placement, fleet: Fleet, now: float, *, sees_workers: bool) -> facts.Allocation:
        title, time, waiting = placed.step.title, placed.ended_at or placed.started_at or placed.moved_at, None
        self.unreachable.pop(placed.key, None)
        if placed.ended_at is None and (problem := worker_problem(placed.worker, fleet, sees_workers=sees_workers)):
            self.unreachable[placed.key], time = problem, now
            advice = f"Bring the worker back, or abort the build: {fly.abort(self.build)}."
            if placed.worker in fleet.workers:
                advice += f" If the worker is gone for good, remove it: {fly.prune(placed.worker)}."
            waiting = usual(Reason.NODE_UNREACHABLE, f"{title} is on {placed.worker}, which {problem}", advice)
        elif placed.ended_at is None and placed.started_at is None:
            waiting = usual(Reason.STARTING, f"on {placed.worker}, {title} {placed.doing}")
            waiting = blocked(waiting, self.blockers.get(placed.key), self.build.team_name)
        return facts.Allocation(
            self.work,
            placed.key,
            placed.worker,
            time,
            placed.placed_at,
            waiting,
            wanted_at=placed.wanted_at,
            started_at=placed.started_at,
            ended_at=placed.ended_at,
            outcome=placed.outcome,
            label=placed.step.leaf.name,
        )

    def failure(self, failure: StepFailure, fleet: Fleet) -> Iterator[Fact]:
        name, events = failure.step.leaf.name, tuple(failure.step.events)
        cause = self.cause(failure, fleet)
        yield facts.Failure(
            self.work, failure.key, failure.time, cause, failure.worker, name, failure.exit_code, events=events
        )
        if self.steps.keep_logs:
            missing = "" if failure.log or failure.worker else "The step never ran on a worker, so it has no log."
            # A task has a terminal, so its two outputs come mixed.
            yield facts.LogTail(failure.key, name, "output", failure.log, missing)

    def cause(self, failure: StepFailure, fleet: Fleet) -> str:
        title, message = failure.step.title[0].upper() + failure.step.title[1:], " ".join(failure.message.split())
        if NO_WORKERS.search(message):
            shortage = fleet.explain_no_workers(self.build.team_name, message)
            return f'{title} found no worker{f": {shortage}" if shortage else ""}. Concourse said "{message}".'
        if message == "timeout exceeded":
            waited = any(event.type == "waiting-for-worker" for event in list(failure.step.events)[-2:])
            return f"{title} was stopped{' while it waited for a worker' if waited else ''}: timeout exceeded."
        if failure.exit_code is not None:
            return f"{title} exited with status {failure.exit_code}."
        return f"{title} errored: {message.rstrip('.')}." if message else f"{title} failed."

    def stepless_failure(self, gap: str) -> Iterator[Fact]:
        """Yields the failure of a build when no step is known to have. `gap` says why its events are missing."""
        steps, key = self.steps, str(self.build.id)
        detail = f": {steps.error.rstrip('.')}." if steps.error else f". {gap}" if gap else ", in no known step."
        yield facts.Failure(self.work, key, steps.time, f"The build {steps.status}{detail}")
        if steps.keep_logs:
            yield facts.LogTail(key, "", "output", missing=gap or "No step is known to have failed.")


def worker_problem(worker: str, fleet: Fleet, *, sees_workers: bool) -> str:
    """Says what is wrong with a worker, if anything.

    Another team's exposed build may run on workers that are not listed for this user.
    """
    if worker in fleet.workers:
        return "is stalled" if fleet.workers[worker].state == "stalled" else ""
    return "Concourse no longer lists" if sees_workers and worker in fleet.missing else ""
