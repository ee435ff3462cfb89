"""Explains steps that wait for a worker. Concourse says only that they wait, so the workers named are inferred."""

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from dashboard.explain.assessment import NEAREST
from dashboard.explain.diagnose import key_of
from dashboard.facts import Diagnosis, Evidence, Explanation, Reason, Verdict
from dashboard.sources.concourse import wire
from dashboard.sources.concourse.dependencies import Blocker, blocked
from dashboard.sources.concourse.pipelines import JobConfig, PipelineSummary, StepConfig
from dashboard.sources.concourse.steps import Leaf, Step
from dashboard.sources.concourse.workers import Fleet, WorkerMatch, WorkerRequirements
from dashboard.wording import listed


def requirements_of(build: wire.Build, step: Step, part: Leaf | None, pipeline: PipelineSummary) -> WorkerRequirements:
    """Returns what a step asks of a worker. `part` is what waits: the step itself, or one of its image steps."""
    job = pipeline.jobs.get(build.job_name, JobConfig())
    kind, name, resource_type, _ = step.leaf
    # The get that follows a put is not in the configuration, and has the put's tags.
    config = job.step(kind, name) or (job.step("put", name) if kind == "get" else None) or StepConfig()
    # Without the configuration a custom type cannot be told from a base type.
    base_type = pipeline.base_type(part.type) if part and pipeline.jobs else ""
    if step.waiting_part != step.id:
        tags = config.image_tags if kind == "task" else pipeline.types.get(resource_type, ("", ()))[1] or config.tags
        return WorkerRequirements(build.team_name, tags, type=base_type)
    if kind == "task":
        return WorkerRequirements(build.team_name, config.tags, step.platform or config.platform, is_task=True)
    return WorkerRequirements(build.team_name, config.tags, type=base_type)


def diagnose(
    steps: Sequence[Step], requirements: Sequence[WorkerRequirements], fleet: Fleet, blocker: Blocker | None
) -> tuple[Diagnosis, str]:
    """Returns the diagnosis, which has no time yet, and the pool.

    The workers are those of the step that has waited longest.
    """
    required = requirements[0]
    match = fleet.match(required)
    alike = [step for step, other in zip(steps, requirements, strict=True) if other == required]
    names = [worker.name for worker in match.workers]
    if not names:
        where = "; whywait cannot tell which workers could take it"
    elif not match.sure:
        where = f", and all that match are full; whywait cannot tell which of {listed(names)} match"
    elif len(names) == 1:
        where = f", and {names[0]}, the only worker that matches, is full"
    else:
        where = f", and the {len(names):,} workers that match ({listed(names)}) are full"
    summary = f"Waiting for worker capacity: {titles(alike)} {'needs' if len(alike) == 1 else 'need'} a worker{where}"
    if others := [step for step, other in zip(steps, requirements, strict=True) if other != required]:
        summary += f"; also waiting, for other workers: {titles(others)}"
    verdict, advice = verdict_and_advice(required, match, fleet)
    explanation = Explanation(Reason.CAPACITY, verdict, summary + ".", advice, tuple(evidence(required, match, fleet)))
    explanation = blocked(explanation, blocker, required.team)
    key = key_of(replace(match.need, node=repr((required, titles(alike), titles(others), blocker))))
    return Diagnosis(key, 0, match.need, explanation, tuple(names[:NEAREST]), relievable=True), match.pool


def titles(steps: Sequence[Step]) -> str:
    counts = Counter(step.title if step.waiting_part == step.id else f"the image of {step.title}" for step in steps)
    return listed([title if count == 1 else f"{count:,} copies of {title}" for title, count in sorted(counts.items())])


def verdict_and_advice(required: WorkerRequirements, match: WorkerMatch, fleet: Fleet) -> tuple[Verdict, str]:
    unseen = [w.name for w in match.workers if 0 < w.active_tasks <= fleet.unaccounted.get(w.name, 0)]
    if required.is_task and unseen and len(unseen) == len(match.workers):
        if fleet.admin:
            advice = f"No task runs on {listed(unseen)}, yet Concourse counts a slot as taken."
            return Verdict.NEEDS_ACTION, f"{advice} Recreate the worker to reset its leaked active_tasks."
        return Verdict.CLEARS, (
            f"Clears when a task ends on {listed(unseen, joint='or')}, where whywait sees none: they may be another "
            "team's. If it lasts, have an admin look for a leaked slot."
        )
    if required.is_task:
        return Verdict.CLEARS, "Clears when a step ends on a matching worker. To wait less, add such a worker."
    return Verdict.CLEARS, "Clears when a matching worker frees containers or volumes. To wait less, add a worker."


def evidence(required: WorkerRequirements, match: WorkerMatch, fleet: Fleet) -> Iterator[Evidence]:
    asked = [f"platform {required.platform}"] if required.platform else []
    asked += [f"resource type {required.type}"] if required.type else []
    asked += ["no tags"] if required.tags == () else [f"tag {tag}" for tag in required.tags or ()]
    if asked:
        yield Evidence("inferred", f"Going by its plan and present configuration, it asks for {listed(asked, 8)}.")
    if required.unknown:
        yield Evidence(
            "inferred", f"Concourse does not show its {listed(required.unknown)}, so fewer workers may match."
        )
    if match.passed_over:
        shared = listed([worker.name for worker in match.passed_over])
        yield Evidence("inferred", f"Team {required.team} has workers of its own, so Concourse does not use {shared}.")
    if not (required.is_task and any(worker.active_tasks for worker in match.workers)):
        for worker in sorted(match.workers, key=lambda worker: worker.active_containers)[:3]:
            counts = f"containers: {worker.active_containers:,}, volumes: {worker.active_volumes:,}"
            yield Evidence("scheduler", f"At the last heartbeat of {worker.name}, {counts}.")
    yield Evidence("known", "Concourse keeps no line, so a newer step may get the next free worker.")
