"""Reads a pool's nodes, its allocations and the work that waits for room there."""

from collections import Counter
from collections.abc import Sequence
from functools import cache, cached_property
from math import inf
from statistics import median_low
from typing import Any, NamedTuple

import msgspec
import numpy as np
from django.db.models import QuerySet

from dashboard import facts
from dashboard.estimates.queues import JOB_COLUMNS, OpenQueue, QueueScene, job_of
from dashboard.estimates.scenes import plain
from dashboard.explain.checks import Matcher
from dashboard.explain.fit import Machine
from dashboard.explain.table import NodeTable, Rows
from dashboard.explain.units import MIB
from dashboard.facts import Claim, Need, Outcome, Room
from dashboard.forecast.record import Method
from dashboard.forecast.run_times import FEWEST_OF_A_JOB
from dashboard.forecast.scene import JobKey, Scene, Stint, Waiter, spells_of
from dashboard.forecast.survival import FEWEST_SPELLS
from dashboard.ledger import querysets
from dashboard.ledger.models import AllocationRecord, DiagnosisRecord, NodeRecord, WorkRecord
from dashboard.simulate.model import Host, Requirement

MOST_ENDED = 2000
# A pool is not simulated if it has more running copies, followed nodes, or pairs of a need and a node that matches it.
MOST_RUNNING, MOST_NODES, MOST_MATCHES = 10_000, 2000, 200_000
MOST_RARE_JOBS, RUNS_OF_A_RARE_JOB = 10, 30
UNLIMITED = 1e9
ALLOCATION_COLUMNS = (
    *("work_id", "node_id", "wanted_at", "placed_at", "ended_at", "outcome", "claim_json", "waiting_json"),
    *JOB_COLUMNS,
)
Size = tuple[int, float, float, int, int]  # These are CPU, memory and disk in MB, cores and devices.


class PendingWork(NamedTuple):
    """Describes a wait, or work that has not been submitted."""

    id: int
    job: JobKey
    need: Need
    since: float
    stalled_at: float
    copies: int
    diagnosed: bool = True  # The need says which nodes match.
    endless: bool = False
    has_room: bool = False  # It would start at once, so it is not counted as being ahead of others.


def size_of(room: Room, devices: Sequence[tuple[str, int]], core_speed: int = 0) -> Size:
    cpu, device_count = room.cpu + room.cores * core_speed + room.millicores, sum(n for _, n in devices)
    return cpu, room.memory_bytes / MIB or room.memory, room.disk_bytes / MIB or room.disk, room.cores, device_count


def read(queue: OpenQueue, now: float, newcomers: Sequence[PendingWork] = ()) -> QueueScene:
    pending = sorted([*pending_work(queue), *newcomers], key=lambda work: -(work.need.priority or 0))
    pool = PoolReader(queue, pending)
    stints = [pool.stint(row) for row in (*pool.ended, *pool.running)]
    matching = cache(pool.find_matching)
    matches = [matching(work.need) if work.diagnosed and pool.nodes else None for work in pending]
    simulated = bool(pool.nodes) and sum(bits.bit_count() for bits in set(matches) if bits) <= MOST_MATCHES
    waiters = [pool.waiter(work, bits if simulated else None) for work, bits in zip(pending, matches, strict=True)]
    spells = spells_of(stints)
    methods = [Method.SIMULATION, Method.SURVIVAL]
    if not simulated:
        methods = [Method.SURVIVAL]
    elif queue.source.pushed and pool.dimensions:
        methods.insert(1, Method.IN_ORDER)
    older = [pool.stint(row) for row in pool.runs_of_rare_jobs()]
    spells = spells if len(spells) >= FEWEST_SPELLS else plain.past_spells(queue)
    scene = Scene(now, waiters, spells, stints, pool.hosts(), (), older, unsized=not pool.dimensions)
    return QueueScene(scene, methods, [work.id for work in pending], copies_ahead(pending, matches), "its pool")


def pending_work(queue: OpenQueue) -> list[PendingWork]:
    rows = queue.front("diagnosis_key", "work__cpu", "work__memory", "work__priority")
    diagnoses = DiagnosisRecord.objects.filter(source=queue.source, key__in={row.diagnosis_key for row in rows})
    needs = {diagnosis.key: diagnosis.fact.need for diagnosis in diagnoses}
    pending = []
    for row in rows:
        stated = Need(room=Room(row.work__cpu or 0, row.work__memory or 0), priority=row.work__priority)
        need, diagnosed = needs.get(row.diagnosis_key, stated), row.diagnosis_key in needs
        times, endless = (row.waiting_since, row.counted_at), need.service_copies > 0
        pending.append(PendingWork(row.id, job_of(row), need, *times, row.count, diagnosed, endless))
    return pending


def copies_ahead(pending: Sequence[PendingWork], matches: Sequence[int | None]) -> list[int | None]:
    """Counts, for each wait, the copies before it that could take one of the nodes that it can use."""
    before: Counter[int] = Counter()
    ahead: list[int | None] = []
    for work, bits in zip(pending, matches, strict=True):
        own = -1 if bits is None else bits
        ahead.append(sum(copies for others, copies in before.items() if own & others))
        before[own] += 0 if work.has_room else work.copies
    return ahead


class PoolReader:
    """Reads one pool, and expresses its nodes and work in the dimensions that are known for all of them."""

    def __init__(self, queue: OpenQueue, pending: Sequence[PendingWork]) -> None:
        self.source, self.pending = queue.source, pending
        nodes = NodeRecord.objects.filter(source=self.source).exclude(state=facts.GONE)
        if queue.key.pool or (self.source.pushed and nodes.filter(pool="").exists()):
            nodes = nodes.filter(pool=queue.key.pool)
        allocations = AllocationRecord.objects.filter(source=self.source).alias(on=querysets.unindexed("node_id"))
        here = allocations.filter(on__in=nodes.values("pk"))
        self.running = self.rows(here.filter(ended_at=None), MOST_RUNNING + 1)
        searched = here.filter(ended_at__gt=plain.search_from(AllocationRecord, queue))
        self.ended = self.rows(searched.order_by("-ended_at"), MOST_ENDED)
        used = {row.node_id for row in (*self.running, *self.ended)}
        # A pushed source keeps its short-lived runners for weeks, and those that have no size or cap say nothing.
        described = nodes.order_by("id").only("key", "name", "pool", "state", "shape_json", "max_active")
        if len(self.running) > MOST_RUNNING or (not self.source.pushed and nodes.count() > MOST_NODES):
            described = described.none()
        self.nodes = [node for node in described if node.pk in used or node.max_active or node.shape_json != "{}"]
        self.positions = {node.pk: position for position, node in enumerate(self.nodes)}
        self.core_speed = max((node.shape.core_speed for node in self.nodes), default=0)
        self.claim = cache(lambda text: msgspec.json.decode(text, type=Claim))
        # A cached method would make a cycle, and keep all these rows until a full garbage collection.
        self.requirements: dict[tuple[Size, int | None, int | None], Requirement] = {}
        sizes = [size_of(work.need.room, work.need.devices, self.core_speed) for work in pending]
        sizes += [size_of(claim.room, claim.devices) for claim in (self.claim(row.claim_json) for row in self.running)]
        known = [size for size in sizes if any(size)]
        self.capacities = [size_of(node.shape.room, list(node.shape.devices.items())) for node in self.nodes]
        ready = [size for size, node in zip(self.capacities, self.nodes, strict=True) if node.state == facts.READY]
        self.ready = len(ready)
        # A pushed node that gives no size is not empty, whereas a followed one that lists no device has none.
        stated = all if self.source.pushed or not ready else any
        self.dimensions = [d for d in range(5) if any(s[d] for s in known) and stated(size[d] for size in ready)]
        if 2 * len(known) < len(sizes):
            self.dimensions = []
        self.usual_size = [median_low(column) for column in zip(*known, strict=True)]

    @staticmethod
    def rows(allocations: QuerySet[AllocationRecord], most: int) -> list[Any]:
        return list(allocations.values_list(*ALLOCATION_COLUMNS, named=True)[:most])

    def hosts(self) -> list[Host]:
        hosts = []
        for node, capacity in zip(self.nodes, self.capacities, strict=True):
            # Elsewhere a node's own cap holds work at the gate, after it has been placed.
            slots = (node.max_active if self.source.pushed else node.shape.max_allocations) or 0
            room = (*(capacity[d] for d in self.dimensions), slots or UNLIMITED) if self.dimensions else (slots,)
            hosts.append(Host(room, until=inf if node.state == facts.READY else -inf))
        return hosts

    def requirement(self, size: Size, priority: int | None, matches: int | None) -> Requirement:
        key = size, priority, matches
        return self.requirements.get(key) or self.requirements.setdefault(key, self.make_requirement(*key))

    def make_requirement(self, size: Size, priority: int | None, matches: int | None) -> Requirement:
        hosts = None if matches is None else frozenset(n for n in range(len(self.nodes)) if matches >> n & 1)
        amounts = size if any(size) else self.usual_size
        return Requirement((*(amounts[d] for d in self.dimensions), 1), priority or 0, hosts)

    def waiter(self, work: PendingWork, matches: int | None) -> Waiter:
        size = size_of(work.need.room, work.need.devices, self.core_speed)
        requirement = self.requirement(size, work.need.priority, matches)
        return Waiter(work.id, work.job, requirement, work.since, work.stalled_at, work.copies, work.endless)

    @cached_property
    def table(self) -> NodeTable:
        return NodeTable(
            self.source.dialect, (Machine(facts.Node(n.key, n.name, 0, n.pool, n.state, n.shape)) for n in self.nodes)
        )

    @cached_property
    def table_rows(self) -> Rows:
        return np.array([self.table.rows[node.key] for node in self.nodes])

    def find_matching(self, need: Need) -> int | None:
        """Returns a bit for each node that could hold the need if it were empty, or None if every ready node could."""
        usable = Matcher(need, self.table).usable()[0].take(self.table_rows)
        bits = int.from_bytes(np.packbits(usable, bitorder="little").tobytes(), "little")
        return None if bits.bit_count() == self.ready else bits

    def stint(self, row: Any) -> Stint:
        claim = self.claim(row.claim_json)
        requirement = self.requirement(size_of(claim.room, claim.devices), claim.priority, None)
        waiting = row.waiting_json and msgspec.json.decode(row.waiting_json, type=facts.Explanation)
        stuck = bool(waiting and waiting.verdict != facts.Verdict.CLEARS)
        return Stint(
            *(row.work_id, job_of(row), requirement, row.wanted_at, row.placed_at, row.ended_at),
            host=self.positions.get(row.node_id),
            endless=stuck or claim.kind == facts.SERVICE,
            typical=claim.kind != facts.SERVICE and row.outcome not in (Outcome.LOST, Outcome.GONE),
        )

    def runs_of_rare_jobs(self) -> list[Any]:
        """Returns earlier runs of some of the jobs that matter now and are not among the pool's latest."""
        if len(self.ended) < MOST_ENDED:
            return []
        runs = Counter(job_of(row)[:2] for row in self.ended)
        ending = [job_of(row) for row in self.running if self.claim(row.claim_json).kind != facts.SERVICE]
        present = Counter(job[:2] for job in (*ending, *(work.job for work in self.pending)))
        found = []
        for namespace, job in [job for job, _ in present.most_common() if runs[job] < FEWEST_OF_A_JOB][:MOST_RARE_JOBS]:
            works = WorkRecord.objects.filter(querysets.of_job(job)).alias(of=querysets.unindexed("source_id"))
            ids = works.filter(of=self.source.pk, namespace=namespace).order_by("-id").values_list("id", flat=True)
            earlier = AllocationRecord.objects.filter(work__in=list(ids[: 2 * RUNS_OF_A_RARE_JOB]))
            found += self.rows(earlier.filter(ended_at__lt=self.ended[-1].ended_at), RUNS_OF_A_RARE_JOB)
        return found
