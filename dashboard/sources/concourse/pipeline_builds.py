"""Groups the unfinished builds of one pipeline by job and by serial group, once for all of its pending builds."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from dashboard.sources.concourse import wire
from dashboard.sources.concourse.dependencies import Condition, any_of
from dashboard.sources.concourse.history import JobHistory
from dashboard.sources.concourse.pipelines import CachedPipeline, JobConfig
from dashboard.sources.concourse.wire import BLOCKING

CHECKING = "checking for latest available versions"
UNRESOLVED = "input is not included in resolved candidates"
Preparation = wire.Preparation | None  # This is None when Concourse would not give it.


def reasons_of(preparation: Preparation) -> dict[str, str]:
    return preparation.missing_input_reasons or {} if preparation else {}


def is_paused(preparation: Preparation) -> bool:
    return bool(preparation and BLOCKING in (preparation.paused_pipeline, preparation.paused_job))


def input_errors(build: wire.Build, preparation: Preparation) -> dict[str, str]:
    """Returns the error of each input.

    A rerun takes its original's versions, while the preparation speaks of the job's next ones. Their errors hold it
    only under a limit, because Concourse gives no slot to a job whose next inputs are unresolved.
    """
    if build.rerun_of and not (preparation and preparation.max_running_builds == BLOCKING):
        return {}
    errors = {name: text for name, text in sorted(reasons_of(preparation).items()) if text != CHECKING}
    # An input is left unresolved when another one fails.
    return {name: text for name, text in errors.items() if text != UNRESOLVED} or errors


class Competitors(NamedTuple):
    """These builds share a job's limit. Each list has the oldest first."""

    jobs: int
    running: list[wire.Build]
    slot: Condition  # Enough of the running builds end for one more to start.
    first: list[wire.Build]
    granted: list[wire.Build]
    paused: list[wire.Build]
    last_end: float


class PipelineBuilds:
    def __init__(
        self,
        pipeline: CachedPipeline,
        builds: Iterable[tuple[wire.Build, Preparation]],
        ends: Mapping[int, Condition],
        history: JobHistory,
    ) -> None:
        """`ends` has the conditions of started builds. Those of pending builds are filled in as they are explained."""
        self.pipeline, self.history = pipeline, history
        self.pipeline_id = 0
        self.ends: dict[int, Condition] = {}
        self.unfinished: dict[str, list[wire.Build]] = {}
        self.first: dict[str, wire.Build] = {}  # This is each job's oldest pending build that is free to start.
        self.granted: dict[str, wire.Build] = {}  # A pending build keeps its slot while it waits for inputs.
        self.paused: dict[str, wire.Build] = {}  # It also keeps it if its job is then paused.
        for build, preparation in sorted(builds, key=lambda pair: pair[0].scheduling_order):
            self.pipeline_id = build.pipeline_id
            self.ends[build.id] = ends.get(build.id) or Condition(build=build)
            self.unfinished.setdefault(build.job_name, []).append(build)
            if not (build.pending and preparation):
                continue
            flagged = preparation.max_running_builds == BLOCKING
            if is_paused(preparation):
                if not flagged:
                    self.paused.setdefault(build.job_name, build)
                continue
            if not input_errors(build, preparation):
                self.first.setdefault(build.job_name, build)
            if not flagged and reasons_of(preparation):
                self.granted.setdefault(build.job_name, build)
        self.members: dict[str, list[str]] = {}
        for name, job in pipeline.digest.jobs.items():
            for group in job.serial_groups:
                self.members.setdefault(group, []).append(name)
        self.known_competitors: dict[tuple[tuple[str, ...] | str, int], Competitors] = {}
        self.known_ends: dict[str, Condition] = {}

    def job(self, name: str) -> JobConfig:
        return self.pipeline.digest.jobs.get(name) or JobConfig()

    def finished(self, job: str) -> list[wire.Build]:
        return self.history.of(self.pipeline_id, job)

    def jobs_matching(self, glob: str) -> list[str]:
        jobs = self.pipeline.digest.jobs
        return [glob] if glob in jobs else [name for name in jobs if fnmatchcase(name, glob)]

    def next_end(self, job: str) -> Condition:
        """Returns the condition that one of a job's unfinished builds ends."""
        if job not in self.known_ends:
            self.known_ends[job] = any_of(self.ends[build.id] for build in self.unfinished[job])
        return self.known_ends[job]

    def competitors(self, name: str) -> Competitors:
        job = self.job(name)
        key = job.serial_groups or name, job.limit
        if key not in self.known_competitors:
            names = {name, *(member for group in job.serial_groups for member in self.members[group])}
            running = [build for member in names for build in self.unfinished.get(member, ()) if not build.pending]
            running.sort(key=lambda build: build.id)
            spare = max(min(job.limit or len(running), len(running)) - 1, 0)
            first, granted, paused = (
                sorted((by_job[member] for member in names if member in by_job), key=lambda b: b.scheduling_order)
                for by_job in (self.first, self.granted, self.paused)
            )
            last_end = max((build.end_time for member in names for build in self.finished(member)[:1]), default=0)
            slot = Condition([self.ends[build.id] for build in running], spare)
            self.known_competitors[key] = Competitors(len(names), running, slot, first, granted, paused, last_end)
        return self.known_competitors[key]
