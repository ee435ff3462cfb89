"""Finds builds. Concourse has no feed of changes and no filter by status, only pages bounded by build id.

Pages are sorted by the id of a rerun's original but filtered by a build's own, so only a page that was not cut short
can be trusted, and `Link` headers are never followed.
"""

from collections import deque
from collections.abc import Collection, Iterable, Iterator

from dashboard.sources.base import Unreachable
from dashboard.sources.concourse import wire
from dashboard.sources.concourse.api import ConcourseApi, instance, path_of

PAGE = 1000
LARGEST_PAGE = 64_000
# An id can be committed after a higher one, so each poll starts this many ids below the newest of some polls ago.
OVERLAP, OVERLAP_POLLS = 50, 5
NEIGHBOURS = 100  # Ids this close share a window.
Builds = dict[int, wire.Build]


class Discovery:
    def __init__(self, api: ConcourseApi) -> None:
        self.api = api
        self.floor = 1  # Every build from this id on is in the latest listing.
        self.newest: deque[int] = deque(maxlen=OVERLAP_POLLS)

    async def first(self, teams: Collection[str]) -> Builds:
        """Returns recent builds, and the unfinished ones from before them."""
        page = await self.api.get("builds", list[wire.Build], {"limit": PAGE})
        found = {build.id: build for build in page}
        if len(page) >= PAGE:
            self.floor = min(build.scheduling_order[0] for build in page) + 1
            found |= await self.since("builds", self.floor)
            old = await self.of_jobs() | await self.among(await self.in_containers(teams))
            found = {pk: build for pk, build in old.items() if not build.finished} | found
        self.newest.append(max(found, default=0))
        return found

    async def next(self, unfinished: Collection[int]) -> Builds:
        """Returns new builds and the present state of unfinished ones. A build that is left out has gone."""
        self.floor = max(self.floor, self.newest[0] - OVERLAP)
        found = await self.since("builds", self.floor)
        self.newest.append(max([self.newest[-1], *found]))
        return found | await self.among(unfinished)

    async def since(self, path: str, low: int, query: dict[str, str] | None = None) -> Builds:
        limit = PAGE
        while limit <= LARGEST_PAGE:
            page = await self.api.get(path, list[wire.Build], {"from": low, "limit": limit, **(query or {})})
            if len(page) < limit:
                return {build.id: build for build in page}
            limit *= 4
        raise Unreachable(f"More than {LARGEST_PAGE:,} builds came at once.")

    async def among(self, ids: Collection[int]) -> Builds:
        """Reads the builds with these ids that lie below the floor."""
        found: Builds = {}
        for low, high in windows(pk for pk in ids if pk < self.floor):
            page = await self.api.get("builds", list[wire.Build], {"from": low, "to": high, "limit": high - low + 1})
            found |= {build.id: build for build in page if build.id in ids}
        return found

    async def of_jobs(self) -> Builds:
        """Finds old unfinished builds through their jobs. A job names only the oldest of its unfinished builds."""
        ids = set()
        for job in await self.jobs():
            if job.next_build and job.next_build.id < self.floor:
                path = path_of("teams", job.team_name, "pipelines", job.pipeline_name, "jobs", job.name, "builds")
                low, high = job.next_build.id, self.floor
                query = {"from": low, "to": high, "limit": high - low + 1, **instance(job.pipeline_instance_vars)}
                page = await self.api.find(path, list[wire.Build], query) or ()
                ids |= {low, *(build.id for build in page if not build.finished)}
        return await self.among(ids)

    async def jobs(self) -> list[wire.PipelineJob]:
        """Lists the jobs, by pipeline if it must. Operators throttle the list of all jobs, or turn it off."""
        jobs = await self.api.find("jobs", list[wire.PipelineJob])
        if jobs is None:
            jobs = []
            for pipeline in await self.api.get("pipelines", list[wire.Pipeline]):
                path = path_of("teams", pipeline.team_name, "pipelines", pipeline.name, "jobs")
                jobs += await self.api.find(path, list[wire.PipelineJob], instance(pipeline.instance_vars)) or ()
        return jobs

    async def in_containers(self, teams: Collection[str]) -> set[int]:
        """Returns ids found in containers.

        No job names a one-off build or the rerun of an old one, but their containers do.
        """
        ids = set()
        for team in teams:
            for held in await self.api.find(path_of("teams", team, "containers"), list[wire.Container]) or ():
                if held.build_id and held.type != "check" and (not held.job_name or "." in held.build_name):
                    ids.add(held.build_id)
        return ids


def windows(ids: Iterable[int]) -> Iterator[tuple[int, int]]:
    low = high = 0
    for pk in sorted(ids):
        if low and (pk - high > NEIGHBOURS or pk - low >= PAGE):
            yield low, high
            low = 0
        low, high = low or pk, pk
    if low:
        yield low, high
