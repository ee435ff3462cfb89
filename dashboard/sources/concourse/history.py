"""Remembers each job's latest finished builds, to tell what is usual for it. It makes no requests of its own."""

from collections import OrderedDict

from dashboard.sources.concourse import wire

BUILDS_KEPT, JOBS_KEPT = 10, 10_000


class JobHistory:
    def __init__(self) -> None:
        self.jobs: OrderedDict[tuple[int, str], list[wire.Build]] = OrderedDict()

    def add(self, build: wire.Build) -> None:
        if build.job_name and build.finished:
            key = build.pipeline_id, build.job_name
            builds = [build, *(other for other in self.jobs.pop(key, ()) if other.id != build.id)]
            self.jobs[key] = sorted(builds, key=lambda other: -other.end_time)[:BUILDS_KEPT]
            if len(self.jobs) > JOBS_KEPT:
                self.jobs.popitem(last=False)

    def of(self, pipeline: int, job: str) -> list[wire.Build]:
        """Returns a job's finished builds, newest first."""
        return self.jobs.get((pipeline, job), [])

    def longest_success(self, build: wire.Build) -> int | None:
        builds = self.of(build.pipeline_id, build.job_name)
        return max(
            (b.end_time - b.start_time for b in builds if b.status == "succeeded" and b.start_time), default=None
        )
