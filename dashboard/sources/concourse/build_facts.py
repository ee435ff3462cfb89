"""Turns what is known of one build into facts, stating only what has changed."""

from collections.abc import Iterator

from msgspec.structs import replace

from dashboard import facts
from dashboard.explain.reasons import usual
from dashboard.facts import Evidence, Explanation, Fact, Reason, Verdict, Wait
from dashboard.sources.concourse import capacity, wire
from dashboard.sources.concourse.pipelines import PipelineSummary
from dashboard.sources.concourse.steps import Placement, StepFailure, Steps
from dashboard.sources.concourse.workers import Fleet
from dashboard.wording import listed


class BuildFactEmitter:
    def __init__(self, build: wire.Build, steps: Steps) -> None:
        self.work = build.key
        self.build = build
        self.steps = steps
        self.pipeline: PipelineSummary | None = None  # As it was when a step first waited.
        self.waits: tuple[Wait, ...] | None = None
        self.diagnosis: facts.Diagnosis | None = None
        self.unreachable: dict[str, str] = {}  # By allocation: what is wrong with its worker.

    def queue(self, waits: tuple[Wait, ...], time: float) -> Iterator[Fact]:
        if waits != self.waits:
            self.waits = waits
            yield facts.Queue(self.work, time, waits)

    def changes(self, fleet: Fleet, now: float, *, sees_workers: bool) -> Iterator[Fact]:
        """What the events since the last call have changed."""
        steps = self.steps
        if steps.queue_changed_at is not None or self.waits is None:
            yield from self.waiting(fleet, steps.queue_changed_at or self.build.start_time or steps.time or now)
        for placement in steps.moved.values():
            yield self.allocation(placement, fleet, now, sees_workers=sees_workers)
        for fault in steps.faults:
            yield from self.failure(fault, fleet)
        steps.moved, steps.faults, steps.queue_changed_at = {}, [], None

    def reconsider(self, fleet: Fleet, now: float, *, sees_workers: bool) -> Iterator[Fact]:
        """What a change in the workers has changed."""
        if self.steps.waiting:
            yield from self.waiting(fleet, now)
        for key, placement in self.steps.placed.items():
            if absence(placement.worker, fleet, sees_workers=sees_workers) != self.unreachable.get(key, ""):
                yield replace(self.allocation(placement, fleet, now, sees_workers=sees_workers), time=now)

    def waiting(self, fleet: Fleet, time: float) -> Iterator[Fact]:
        waits, diagnosis = [], None
        if waiting := list(self.steps.waiting.values()):
            leaves, pipeline = self.steps.leaves, self.pipeline or PipelineSummary()
            wants = [capacity.want_of(self.build, step, leaves.get(step.waiting_part), pipeline) for step in waiting]
            diagnosis, pool = capacity.diagnose(waiting, wants, fleet)
            if diagnosis != self.diagnosis:
                yield replace(diagnosis, time=time)
            since = waiting[0].waiting_since
            said = Evidence("scheduler", f"waiting-for-worker: {waiting[0].title}.", since)
            words = replace(diagnosis.explanation, evidence=(said,))
            waits.append(Wait(words, len(waiting), pool, diagnosis=diagnosis.key, since=since))
        if locked := list(self.steps.locked.values()):
            names = listed([step.title for step in locked])
            summary = f"Waiting for an input: another step is fetching the same version as {names}."
            words = Explanation(Reason.INPUTS, Verdict.CLEARS, summary, "Clears when that get ends.")
            waits.append(Wait(words, len(locked), since=locked[0].locked_since))
        self.diagnosis = diagnosis
        yield from self.queue(tuple(waits), time)

    def allocation(self, placed: Placement, fleet: Fleet, now: float, *, sees_workers: bool) -> facts.Allocation:
        title, time, waiting = placed.step.title, placed.ended_at or placed.started_at or placed.moved_at, None
        self.unreachable.pop(placed.key, None)
        if placed.ended_at is None and (trouble := absence(placed.worker, fleet, sees_workers=sees_workers)):
            self.unreachable[placed.key], time = trouble, now
            advice = "Bring the worker back, or abort the build and remove the worker with fly prune-worker."
            waiting = usual(Reason.NODE_UNREACHABLE, f"{title} is on {placed.worker}, which {trouble}", advice)
        elif placed.ended_at is None and placed.started_at is None:
            waiting = usual(Reason.STARTING, f"on {placed.worker}, {title} {placed.doing}")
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

    def failure(self, fault: StepFailure, fleet: Fleet) -> Iterator[Fact]:
        name, events = fault.step.leaf.name, tuple(fault.step.events)
        cause = self.cause(fault, fleet)
        yield facts.Failure(self.work, fault.key, fault.time, cause, fault.worker, name, fault.exit_code, events=events)
        if self.steps.keep_logs:
            missing = "" if fault.log or fault.worker else "The step never ran on a worker, so it has no log."
            # A task has a terminal, so its two outputs come mixed.
            yield facts.LogTail(fault.key, name, "output", fault.log, missing)

    def cause(self, fault: StepFailure, fleet: Fleet) -> str:
        title, message = fault.step.title[0].upper() + fault.step.title[1:], " ".join(fault.message.split())
        if "no workers" in message:
            lack = fleet.lack(self.build.team_name, message)
            return f'{title} found no worker{f": {lack}" if lack else ""}. Concourse said "{message}".'
        if message == "timeout exceeded":
            return f"{title} was stopped: timeout exceeded."
        if fault.exit_code is not None:
            return f"{title} exited with status {fault.exit_code}."
        return f"{title} errored: {message.rstrip('.')}." if message else f"{title} failed."

    def stepless_failure(self, gap: str) -> Iterator[Fact]:
        """For a build that failed, though no step is known to have. `gap` says why its events are missing."""
        steps, key = self.steps, str(self.build.id)
        detail = f": {steps.error.rstrip('.')}." if steps.error else f". {gap}" if gap else ", in no known step."
        yield facts.Failure(self.work, key, steps.time, f"The build {steps.status}{detail}")
        if steps.keep_logs:
            yield facts.LogTail(key, "", "output", missing=gap or "No step is known to have failed.")


def absence(worker: str, fleet: Fleet, *, sees_workers: bool) -> str:
    """Another team's exposed build may run on workers that are not listed for this user."""
    if worker in fleet.workers:
        return "is stalled" if fleet.workers[worker].state == "stalled" else ""
    return "Concourse no longer lists" if sees_workers and worker in fleet.missing else ""
