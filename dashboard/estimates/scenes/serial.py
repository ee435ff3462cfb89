"""Reads builds that wait for an earlier build of their job or serial group."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import Any

import msgspec
from django.db.models import Count, Max, Min, Q

from dashboard.estimates.queues import OpenQueue, QueueScene, job_of
from dashboard.estimates.scenes import plain
from dashboard.facts import WorkKey
from dashboard.forecast.record import Method
from dashboard.forecast.scene import JobKey, Scene, Stint, Waiter
from dashboard.ledger import querysets
from dashboard.ledger.models import WorkRecord
from dashboard.ledger.models.work import digest_of
from dashboard.simulate.model import Requirement, SlotLimit

MOST_BUILDS = 2000


def read(queue: OpenQueue, now: float) -> QueueScene:
    rows = queue.front("holders_json")
    named = {row.id: msgspec.json.decode(row.holders_json, type=list[WorkKey]) for row in rows}
    builds = latest_builds(queue, {row.work__job for row in rows}, {key for keys in named.values() for key in keys})
    pending = {row.work_id for row in rows}
    holding = {key for keys in named.values() for key in keys}
    running = {
        key: build
        for key, build in builds.items()
        if build.ended_at is None and (build.unfinished or (key in holding and build.id not in pending))
    }
    of_job: dict[tuple[str, str], list[WorkKey]] = defaultdict(list)
    for key in running:
        of_job[key[:2]].append(key)
    groups: dict[Hashable, Requirement] = {}
    limits: list[SlotLimit] = []
    stints, waiters, ahead, queued = [], [], list[int | None](), Counter[Hashable]()
    for row in rows:
        job = row.work__namespace, row.work__job
        holders = frozenset([key for key in named[row.id] if key in running] or of_job[job])
        if (group := holders or job) not in groups:
            # The limit is reached, so it is the number of builds that run.
            groups[group] = Requirement(limits=(len(limits),))
            limits.append(SlotLimit(len(holders) or 1))
            stints += [stint_of(running[key], groups[group], None) for key in holders]
        waiters.append(Waiter(row.id, job_of(row), groups[group], row.waiting_since, row.counted_at, row.count))
        ahead.append(queued[group])
        queued[group] += row.count
    ended = [build for key, build in builds.items() if build.began_at and key not in running and not build.unfinished]
    stints += [stint_of(build, plain.NOTHING, build.ended_at or build.last_end) for build in ended]
    scene = Scene(now, waiters, plain.past_spells(queue), stints, limits=limits)
    methods = [Method.SIMULATION, Method.SURVIVAL]
    return QueueScene(scene, methods, [row.id for row in rows], ahead, "the builds before it")


def latest_builds(queue: OpenQueue, jobs: set[str], holders: set[WorkKey]) -> dict[WorkKey, Any]:
    """Returns the holders, and the latest builds of their jobs and of these, with when each one's steps ran."""
    of_jobs = WorkRecord.objects.filter(job__in=jobs | {key.job for key in holders})
    of_source = of_jobs.alias(of=querysets.unindexed("source_id")).filter(of=queue.source.pk)
    ids = list(of_source.order_by("-id").values_list("id", flat=True)[:MOST_BUILDS])
    held = WorkRecord.objects.filter(source=queue.source, digest__in=[digest_of(key) for key in holders])
    ids += held.values_list("id", flat=True)
    builds = WorkRecord.objects.filter(pk__in=ids).annotate(
        began_at=Min("allocations__placed_at"),
        last_end=Max("allocations__ended_at"),
        unfinished=Count("allocations", filter=Q(allocations__ended_at=None)),
    )
    columns = "id", "namespace", "job", "name", "seen_at", "waited_until", "ended_at"
    rows = builds.values_list(*columns, "began_at", "last_end", "unfinished", named=True)
    return {WorkKey(row.namespace, row.job, row.name): row for row in rows}


def stint_of(build: Any, requirement: Requirement, ended_at: float | None) -> Stint:
    began_at = build.began_at or build.waited_until or build.seen_at
    return Stint(build.id, JobKey(build.namespace, build.job, build.name), requirement, None, began_at, ended_at)
