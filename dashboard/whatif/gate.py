"""Turns saved limits, the caps that nodes advertise, and a proposed limit into the simulator's limits."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache

from dashboard.limits.models import START_TIMEOUT, Limit, LimitKind, Mode, Order, Per, TicketLabels
from dashboard.limits.slot_usage import WIDEST_FIRST
from dashboard.simulate.model import Requirement, SlotLimit
from dashboard.whatif.cluster import ReplayedCluster
from dashboard.whatif.past import PastJob


class ReplayedGate:
    """Saved limits and advertised caps hold only the jobs that ask the gate. The proposed limit holds every job."""

    def __init__(self, cluster: ReplayedCluster, saved: Sequence[Limit], proposed: Limit | None = None) -> None:
        self.cluster, self.policy = cluster, cluster.past.source.gate
        self.proposed = proposed if proposed and proposed.mode == Mode.ENFORCE else None
        kept = [limit for limit in saved if not (proposed and limit.pk == proposed.pk)]
        limits = [*kept, self.proposed] if self.proposed else kept
        self.slot_limits: list[SlotLimit] = []
        self.by_pool: dict[str, list[tuple[int, Limit]]] = {pool: [] for pool in cluster.pools}
        self.hosts = list(cluster.hosts)
        # The simulator lets a later limit overrule the order of an earlier one, as a narrower one does at the gate.
        for limit in sorted(limits, key=lambda limit: WIDEST_FIRST.index(limit.per)):
            self.add(limit)
        self.advertised = self.add_advertised() if self.policy.enforces_node_limits else ()
        timeouts = [limit.start_timeout for limit in limits if limit.kind == LimitKind.STARTING]
        self.start_timeout = min(timeouts, default=START_TIMEOUT)
        self.requirement = cache(self.make_requirement)

    def add(self, limit: Limit) -> None:
        nodes = self.cluster.nodes
        hosts = frozenset(n for n, node in enumerate(nodes) if node.name == limit.node) if limit.node else None
        slot_limit = SlotLimit(
            most=limit.max,
            until_started=limit.kind == LimitKind.STARTING and self.policy.sees_starts,
            per_host=limit.per == Per.NODE,
            hosts=hosts,
            by_priority=limit.order == Order.PRIORITY,
            fair=limit.order == Order.FAIR,
            per_namespace=limit.per == Per.NAMESPACE,
            per_job=limit.per == Per.JOB,
        )
        self.slot_limits.append(slot_limit)
        for limits in self.by_pool.values():
            if limit.per == Per.POOL:
                self.slot_limits.append(slot_limit)
            limits.append((len(self.slot_limits) - 1, limit))
        if slot_limit.per_host and limit.kind == LimitKind.ACTIVE and not limit.selects_work:
            self.lower_slots(limit)

    def lower_slots(self, limit: Limit) -> None:
        """Where the gate chooses the node, a copy takes any that has a free slot, and waits for no particular one."""
        for number, (node, host) in enumerate(zip(self.cluster.nodes, self.hosts, strict=True)):
            covered = limit.pool in ("", node.pool) and limit.node in ("", node.name)
            if covered and node.pool in self.cluster.past.dispatched_pools:
                slots = min(limit.max, node.max_active or limit.max)
                self.hosts[number] = host._replace(room=(*host.room[:-1], slots))

    def add_advertised(self) -> tuple[int, ...]:
        hosts = defaultdict(set)
        for number, node in enumerate(self.cluster.nodes):
            for until_started, most in (True, node.max_starting), (False, node.max_active):
                if most:
                    hosts[most, until_started].add(number)
        first = len(self.slot_limits)
        self.slot_limits += [SlotLimit(*cap, per_host=True, hosts=frozenset(on)) for cap, on in hosts.items()]
        return tuple(range(first, len(self.slot_limits)))

    def may_propose_for(self, job: PastJob) -> bool:
        """A team's patterns match only its own work, or it could find other teams' names by trying them."""
        return job.visible or not (self.proposed and (self.proposed.namespace or self.proposed.job))

    def make_requirement(self, job: PastJob, pool: str, room: tuple[float, ...], gated: bool) -> Requirement:
        labels = TicketLabels(None, pool, job.namespace, job.name)
        limits = {
            number: limit
            for number, limit in self.by_pool[pool]
            if (self.may_propose_for(job) if limit is self.proposed else gated) and limit.covers_work(labels)
        }
        # Names are left out unless a limit reads them, so that more copies share a requirement.
        by_job = any(limit.per == Per.JOB for limit in limits.values())
        by_namespace = by_job or any(each.per == Per.NAMESPACE or each.order == Order.FAIR for each in limits.values())
        return Requirement(
            *(room, job.priority, self.cluster.pools[pool], (*limits, *(self.advertised if gated else ()))),
            namespace=job.namespace if by_namespace else "",
            job=job.name if by_job else "",
        )
