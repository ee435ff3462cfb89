"""Reads and caches what explanations need of a pipeline.

Its configuration may hold secrets, so only a summary is kept.
"""

import asyncio
import re
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from dashboard.sources.base import Unreachable
from dashboard.sources.concourse import wire
from dashboard.sources.concourse.api import END, ConcourseApi, instance, path_of
from dashboard.sources.concourse.steps import IMAGE, KINDS
from dashboard.sources.scrub import scrubbed
from dashboard.wording import clipped, printable

Tags = tuple[str, ...] | None  # This is None when the tags cannot be known.
NESTED = ("plan", "do", "in_parallel", "steps", "try", "on_success", "on_failure", "on_error", "on_abort", "ensure")
ACROSS_VARIABLE = re.compile(r"\(\(\.:[^()]*\)\)")
SECONDS = {"h": 3600, "m": 60, "s": 1, "ms": 0.001}
DEFAULT_CHECK_EVERY = 60
RESOURCES_LAST = 6
STATE_LASTS = 30


class StepConfig(NamedTuple):
    tags: Tags = None
    platform: str = ""
    image_tags: Tags = None


class Input(NamedTuple):
    resource: str
    passed: tuple[str, ...] = ()
    trigger: bool = False


@dataclass
class JobConfig:
    limit: int = 0
    serial_groups: tuple[str, ...] = ()
    inputs: dict[str, Input] = field(default_factory=dict)
    steps: dict[tuple[str, str], StepConfig] = field(default_factory=dict)  # The key is the step's kind and name.

    def step(self, kind: str, name: str) -> StepConfig | None:
        """Finds a step's configuration. `across` fills its variables into the names of its steps."""
        if (kind, name) in self.steps:
            return self.steps[kind, name]
        fitting = {
            config
            for (its_kind, template), config in self.steps.items()
            if its_kind == kind and fnmatchcase(name, ACROSS_VARIABLE.sub("*", template))
        }
        return fitting.pop() if len(fitting) == 1 else None


@dataclass
class PipelineSummary:
    jobs: dict[str, JobConfig] = field(default_factory=dict)
    check_every: dict[str, float] = field(default_factory=dict)
    # This maps each custom resource type to its own type and tags.
    types: dict[str, tuple[str, Tags]] = field(default_factory=dict)

    def base_type(self, name: str) -> str:
        """Follows custom types down to the base type.

        A custom type may take the name of the base type that it is made with.
        """
        seen = set()
        while name in self.types and name not in seen:
            seen.add(name)
            name = self.types[name][0]
        return name


def digest(config: dict[str, Any]) -> PipelineSummary:
    found = PipelineSummary()
    for kind in mappings(config.get("resource_types")):
        found.types[str(kind.get("name"))] = str(kind.get("type")), tags_of(kind, ())
    for resource in mappings(config.get("resources")):
        found.check_every[str(resource.get("name"))] = interval(str(resource.get("check_every") or ""))
    for job in mappings(config.get("jobs")):
        groups, most = strings(job.get("serial_groups")), job.get("max_in_flight")
        limit = 1 if groups or job.get("serial") else most if isinstance(most, int) else 0
        name = str(job.get("name"))
        # Concourse limits a job that has no group by one of the job's name, which other jobs may join.
        found.jobs[name] = entry = JobConfig(limit, groups or ((name,) if limit else ()))
        for step, tags in steps_of(job):
            add_step(entry, step, tags)
    return found


def add_step(job: JobConfig, step: dict[str, Any], tags: Tags) -> None:
    for kind in KINDS:
        if not isinstance(name := step.get(kind), str):
            continue
        task = next(mappings(step.get("config")), {})
        platform = str(task.get("platform") or "")
        image_tags = tags_of(next(mappings(task.get("image_resource")), {}), tags)
        config = StepConfig(tags, "" if "((" in platform else platform, image_tags)
        # Events give only the name, so nothing is known of steps that share one and differ.
        job.steps[kind, name] = config if job.steps.get((kind, name), config) == config else StepConfig()
        if kind == "get":
            resource = str(step.get("resource") or name)
            job.inputs[name] = Input(resource, strings(step.get("passed")), bool(step.get("trigger")))


def steps_of(job: dict[str, Any]) -> Iterator[tuple[dict[str, Any], Tags]]:
    unread: list[tuple[dict[str, Any], Tags]] = [(job, ())]
    while unread:
        node, inherited = unread.pop()
        tags = tags_of(node, inherited)
        yield node, tags
        passed_on = inherited if any(kind in node for kind in KINDS) else tags
        unread += ((child, passed_on) for key in NESTED for child in mappings(node.get(key)))


def tags_of(node: dict[str, Any], otherwise: Tags) -> Tags:
    """Returns the tags, or None if they hold a variable. Variables are filled in only when the build runs."""
    return (
        None if "((" in str(node.get("tags")) else tuple(sorted(filter(None, strings(node.get("tags"))))) or otherwise
    )


def mappings(value: Any) -> Iterator[dict[str, Any]]:
    return (item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict))


def strings(value: Any) -> tuple[str, ...]:
    return tuple(map(str, value)) if isinstance(value, list) else ()


def interval(text: str) -> float:
    if text == "never":
        return float("inf")
    parts = re.findall(r"([0-9]+(?:\.[0-9]+)?)(ms|h|m|s)", text[:100])
    return sum(float(amount) * SECONDS[unit] for amount, unit in parts) or DEFAULT_CHECK_EVERY


@dataclass
class CheckProgress:
    """These fields hold what a check's events say, apart from its log."""

    worker: str = ""
    waits_for_worker: bool = False
    started: bool = False  # Its script runs, so its worker will not change.
    error: str = ""
    ended: bool = False
    read_at: float = float("-inf")

    @property
    def outdated(self) -> bool:
        return not self.started and time.monotonic() >= self.read_at + STATE_LASTS

    def apply(self, event: wire.BuildEvent) -> None:
        if event.event in ("selected-worker", "waiting-for-worker"):
            self.worker, self.waits_for_worker = event.data.selected_worker, event.event == "waiting-for-worker"
        elif event.event == "start":
            self.started = not IMAGE.search(event.data.origin.id)
        elif (event.event == "error" or event is END) and not self.ended:
            # The output of a failed script can follow the first line.
            self.error = clipped(printable(scrubbed(event.data.message.strip().partition("\n")[0])), 300)
            self.ended = True


@dataclass
class CachedPipeline:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    digest: PipelineSummary = field(default_factory=PipelineSummary)
    digest_at: float = float("-inf")
    resources: dict[str, wire.Resource] = field(default_factory=dict)
    resources_at: float = float("-inf")
    checks: dict[int, CheckProgress] = field(default_factory=dict)  # The key is the check's build id.
    archived: bool = False
    archived_read_at: float = float("-inf")


class Pipelines:
    """This cache reads a pipeline only while one of its builds waits, and once for all of them."""

    def __init__(self, api: ConcourseApi) -> None:
        self.api = api
        self.known: dict[int, CachedPipeline] = {}

    def of(self, build: wire.Build) -> CachedPipeline:
        return self.known.get(build.pipeline_id) or self.known.setdefault(build.pipeline_id, CachedPipeline())

    def keep_only(self, ids: Collection[int]) -> None:
        self.known = {pk: known for pk, known in self.known.items() if pk in ids}

    async def read_config(self, build: wire.Build, not_before: float) -> PipelineSummary:
        known = self.of(build)
        async with known.lock:
            if build.job_name and known.digest_at < not_before:
                reply = await self.api.find(route(build, "config"), wire.Config, instance(build.pipeline_instance_vars))
                known.digest, known.digest_at = digest(reply.config) if reply else known.digest, time.monotonic()
        return known.digest

    async def read_resources(self, build: wire.Build) -> None:
        known = self.of(build)
        async with known.lock:
            if time.monotonic() >= known.resources_at + RESOURCES_LAST:
                query = instance(build.pipeline_instance_vars)
                rows = await self.api.find(route(build, "resources"), list[wire.Resource], query)
                for row in rows or ():
                    # Concourse leaves `last_checked` out while a check runs.
                    if not row.last_checked and row.name in known.resources:
                        row.last_checked = known.resources[row.name].last_checked
                known.resources = known.resources if rows is None else {row.name: row for row in rows}
                known.resources_at = time.monotonic()
                latest = {row.build.id for row in known.resources.values() if row.build}
                known.checks = {pk: progress for pk, progress in known.checks.items() if pk in latest}

    async def read_archived(self, build: wire.Build) -> None:
        """Reads whether a pipeline is archived, which a build's preparation reports as paused."""
        known = self.of(build)
        async with known.lock:
            if time.monotonic() >= known.archived_read_at + STATE_LASTS:
                reply = await self.api.find(route(build), wire.Pipeline, instance(build.pipeline_instance_vars))
                known.archived, known.archived_read_at = reply.archived if reply else known.archived, time.monotonic()

    async def read_check(self, build: wire.Build, resource: str, *, may_hang: Callable[[wire.Check], bool]) -> None:
        """Reads the error of a resource's latest check, or its worker if it may hang, once for all builds."""
        known = self.of(build)
        async with known.lock:
            check = known.resources[resource].build if resource in known.resources else None
            if check is None:
                return
            before = known.checks.get(check.id, CheckProgress())
            if check.status == "errored" and not before.ended:
                known.checks[check.id] = await self.progress_of(check)
                known.checks[check.id].ended = True
            elif check.status == "started" and may_hang(check) and before.outdated:
                known.checks[check.id] = await self.progress_of(check)

    async def progress_of(self, check: wire.Check) -> CheckProgress:
        """Reads a check's events, but not what it printed, which not every reader of waits may see.

        The stream of a running check stays open, so only a pause shows that its past events have all been read.
        """
        progress, running = CheckProgress(), check.status == "started"
        with suppress(TimeoutError, Unreachable):  # The next check deletes this one.
            async with self.api.slots, asyncio.timeout(3) as timeout, aclosing(self.api.events(check.id)) as batches:
                async for events in batches:
                    for event in events:
                        progress.apply(event)
                    if progress.ended or (running and progress.started):
                        break
                    if running:
                        timeout.reschedule(min(timeout.when() or 0, asyncio.get_running_loop().time() + 0.3))
        progress.read_at = time.monotonic()
        return progress


def route(build: wire.Build, *leaf: str) -> str:
    return path_of("teams", build.team_name, "pipelines", build.pipeline_name, *leaf)
