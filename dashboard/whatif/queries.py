"""Reads what each pool has, who has reserved it, and what waits for it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache

import msgspec
from django.db.models import Case, Count, F, Q, When

from dashboard.common.viewer import Viewer
from dashboard.delays.queries.demand import Demand, demand_of
from dashboard.explain.units import cpu_of
from dashboard.facts import GONE, READY, Claim
from dashboard.ledger.models import AllocationRecord, NodeRecord, Source
from dashboard.ledger.queries.nodes import NodeSize
from dashboard.ledger.querysets import waiting_copies

MOST_JOBS = 5


@dataclass
class Reserved:
    namespace: str = ""
    job: str = ""
    copies: int = 0
    cpu: int = 0
    memory: int = 0

    def add(self, copies: int, cpu: int, memory: int) -> None:
        self.copies, self.cpu, self.memory = self.copies + copies, self.cpu + cpu, self.memory + memory


@dataclass
class PoolCapacity:
    """Capacity and reservations are those of the ready nodes, since the others take no work."""

    source: Source
    name: str
    ready: int = 0
    unready: int = 0
    cpu: int = 0  # This is in the source's own unit, as are the reservations.
    memory: int = 0
    reserved: Reserved = field(default_factory=Reserved)
    jobs: list[Reserved] = field(default_factory=list)
    other_jobs: Reserved = field(default_factory=Reserved)
    other_teams: Reserved | None = None  # This has only their room, and no count of their copies.
    waiting: int = 0
    demand: Demand | None = None


def pool_capacities(viewer: Viewer, sources: Sequence[Source]) -> list[PoolCapacity]:
    seen = [source for source in sources if viewer.sees_source(source.pk) and not source.deleting]
    return [pool for source in seen for pool in pools_of(viewer, source)]


def pools_of(viewer: Viewer, source: Source) -> list[PoolCapacity]:
    pools: dict[str, PoolCapacity] = {}

    def named(name: str) -> PoolCapacity:
        return pools.get(name) or pools.setdefault(name, PoolCapacity(source, name))

    nodes = viewer.shared(NodeRecord.objects.filter(source=source)).exclude(state=GONE)
    for name, state, shape in nodes.values_list("pool", "state", "shape_json"):
        pool, room = named(name), msgspec.json.decode(shape, type=NodeSize).room
        if state == READY:
            pool.ready, pool.cpu, pool.memory = pool.ready + 1, pool.cpu + cpu_of(room), pool.memory + room.memory
        else:
            pool.unready += 1

    room_of = cache(lambda claim: msgspec.json.decode(claim, type=Claim).room)
    jobs: defaultdict[str, dict[tuple[str, str], Reserved]] = defaultdict(dict)
    placed = viewer.shared(AllocationRecord.objects.filter(source=source, ended_at=None, node__state=READY))
    placed = placed.annotate(family=Case(When(Q(work__parent=""), then=F("work__job")), default=F("work__parent")))
    sums = placed.values_list("node__pool", "work__namespace", "family", "claim_json").annotate(Count("id"))
    for name, namespace, job, claim, copies in sums:
        pool, cpu, memory = named(name), cpu_of(room_of(claim)) * copies, room_of(claim).memory * copies
        if viewer.sees(source.pk, namespace):
            jobs[name].setdefault((namespace, job), Reserved(namespace, job)).add(copies, cpu, memory)
        else:
            copies, pool.other_teams = 0, pool.other_teams or Reserved()
            pool.other_teams.add(0, cpu, memory)
        pool.reserved.add(copies, cpu, memory)
    for name, of_pool in jobs.items():
        largest = sorted(of_pool.values(), key=lambda job: (-job.memory, -job.cpu, -job.copies, job.job))
        pools[name].jobs = largest[:MOST_JOBS]
        for job in largest[MOST_JOBS:]:
            pools[name].other_jobs.add(job.copies, job.cpu, job.memory)

    for name, copies in waiting_copies(viewer, source, "pool").filter(total__gt=0).values_list("pool", "total"):
        named(name).waiting = copies
    for demand in demand_of(viewer, source):
        named(demand.pool).demand = demand
    return [pools[name] for name in sorted(pools)]
