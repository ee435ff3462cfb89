"""Finds unplaced work that only the reservations of work at the gate keep off the nodes.

A scheduler that places work before it asks the gate keeps its room meanwhile. Its connector cannot tell that room from
any other, because to the scheduler the work is simply running.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import cache, cached_property
from itertools import chain
from typing import NamedTuple

import msgspec
import numpy as np

from dashboard.common.viewer import READER, Viewer
from dashboard.explain.checks import Matcher
from dashboard.explain.fit import PlacedAllocation
from dashboard.explain.table import NodeTable, Rows
from dashboard.facts import Claim, Need, Reason, Room, Verdict, WorkKey
from dashboard.ledger import verdicts
from dashboard.ledger.models import AllocationRecord, DiagnosisRecord, NodeRecord, Source, WaitRecord
from dashboard.ledger.querysets import waiting_copies
from dashboard.ledger.spreads import machine_of
from dashboard.limits.caps import Cap
from dashboard.limits.models import FAMILY, Stage, Ticket, TicketLabels
from dashboard.limits.slot_usage import SlotUsage

ABOUT_ROOM = (Reason.CAPACITY, Reason.PORT)
NOBODY = WorkKey("", "", "")
AlikeWaits = tuple[str, str, str]  # These are the pool, the reason and the diagnosis's key.


class HeldCopy(NamedTuple):
    """Holds a few columns of a waiting ticket. A line may have thousands, which would be slow to load as models."""

    allocation: str
    work: int
    node: int
    pool: str
    namespace: str
    job: str

    @property
    def labels(self) -> TicketLabels:
        return TicketLabels(self.node, self.pool, self.namespace, self.job)


class DiagnosedNeed(msgspec.Struct, gc=False):
    need: Need
    relievable: bool = False


class HeldRoom:
    """Shows the nodes that have a line as they would be if the work in it reserved nothing."""

    def __init__(self, source: Source) -> None:
        self.source, self.usage = source, SlotUsage(source)
        self.line = Ticket.objects.filter(source=source, stage=Stage.WAITING, placed=True, node__isnull=False)

    @cached_property
    def nodes(self) -> dict[int, NodeRecord]:
        return NodeRecord.objects.filter(pk__in=self.line.values("node")).in_bulk() if places_first(self.source) else {}

    @cached_property
    def copies(self) -> dict[str, list[HeldCopy]]:
        """Returns the waiters on each node, by its key."""
        found = defaultdict(list)
        for copy in map(HeldCopy._make, self.line.values_list(*HeldCopy._fields).order_by("id") if self.nodes else ()):
            if node := self.nodes.get(copy.node):  # The line may have moved between the reads.
                found[node.key].append(copy)
        return dict(found)

    @cached_property
    def table(self) -> NodeTable:
        machines = {pk: machine_of(node) for pk, node in self.nodes.items()}
        claim_of = cache(msgspec.json.Decoder(Claim).decode)
        placed = AllocationRecord.objects.filter(node__in=self.line.values("node"), ended_at=None)
        columns = "node", "key", "claim_json", "work__namespace", "work__job", "work__name"
        for node, key, claim, *work in placed.exclude(key__in=self.line.values("allocation")).values_list(*columns):
            if node in machines:
                machines[node].add(key, PlacedAllocation(WorkKey(*work), claim_of(claim)))
        return NodeTable(self.source.dialect, machines.values())

    @cached_property
    def copies_by_job(self) -> dict[tuple[str, str], list[tuple[int, str, str]]]:
        """Returns the node, the allocation and the work's name of each waiter, by its namespace and exact job."""
        found = defaultdict(list)
        columns = "namespace", "work__job", "node", "allocation", "work__name"
        for namespace, job, node, key, name in self.line.values_list(*columns):
            if node in self.nodes:
                found[namespace, job].append((node, key, name))
        return dict(found)

    def matcher_for(self, need: Need) -> Matcher:
        # A distinct rule counts a held copy wherever it waits, so that job's copies return to their nodes unclaimed.
        for job in {(rule.namespace, rule.job) for rule in need.distinct}:
            for node, key, name in self.copies_by_job.pop(job, ()):
                self.table.add(self.nodes[node].key, key, PlacedAllocation(WorkKey(*job, name), Claim()))
        return Matcher(need, self.table)

    def rows_fitting(self, matcher: Matcher) -> Rows:
        fitting = matcher.fitting(matcher.usable()[0], matcher.current_occupancy())
        return np.zeros(0, np.intp) if fitting is None or matcher.need.refusal else fitting.nonzero()[0]

    def in_the_way(self, need: Need) -> list[HeldCopy]:
        """Returns the waiters on the nodes that would have room for the need without them."""
        rows = self.rows_fitting(self.matcher_for(need)).tolist() if self.nodes else []
        return list(chain.from_iterable(self.copies.get(self.table.keys[row], ()) for row in rows))

    def take(self, need: Need, copies: int) -> int:
        """Gives the held room to as many of these copies as fit, and returns their number. No room is given twice."""
        if not self.nodes or copies <= 0:
            return 0
        matcher, left = self.matcher_for(need), copies
        for row in self.rows_fitting(matcher).tolist():
            fitting = min(left, matcher.copies_fitting(np.array([row]), matcher.current_occupancy()))
            fitting = min(fitting, 1) if need.ports or need.distinct else fitting
            room = Room(**{name: getattr(need.room, name) * fitting for name in self.source.dialect.scale.names})
            self.table.add(self.table.keys[row], f"taken {self.table.version}", PlacedAllocation(NOBODY, Claim(room)))
            if not (left := left - fitting):
                break
        return copies - left

    def full_caps(self, node: NodeRecord | None, labels: TicketLabels) -> list[Cap]:
        caps = self.usage.caps(node, labels)
        self.usage.count({cap.scope for cap in caps})
        return [cap for cap in caps if self.usage.used[cap.scope, cap.kind] >= cap.max]

    def cap_in_the_way(self, need: Need, viewer: Viewer) -> Cap | None:
        """A limit may name a namespace or a job, so it is named only to a reader who may see the work that it holds."""
        sees = cache(lambda namespace: viewer.sees(self.source.pk, namespace))
        held = (copy for copy in self.in_the_way(need) if sees(copy.namespace))
        return next((cap for copy in held for cap in self.full_caps(self.nodes[copy.node], copy.labels)), None)

    def wanting_nodes(self, viewer: Viewer) -> dict[AlikeWaits, int]:
        """Counts the unplaced copies that still want a new node once the held room is given out, which this does.

        It has no entry for waits that no node would relieve, and none at all if nothing is held.
        """
        if not self.nodes:
            return {}
        totals = waiting_copies(viewer, self.source, "pool", "reason", "diagnosis_key")
        totals = totals.filter(total__gt=0, reason__in=ABOUT_ROOM).order_by("pool", "diagnosis_key")
        if not (rows := list(totals.values_list("pool", "reason", "diagnosis_key", "total"))):
            return {}
        stored = DiagnosisRecord.objects.filter(source=self.source, key__in=totals.values("diagnosis_key"))
        decode = msgspec.json.Decoder(DiagnosedNeed).decode
        diagnoses = {key: decode(fact) for key, fact in stored.values_list("key", "fact_json")}
        bound, wanting = self.bound_for_the_line(viewer), {}
        for pool, reason, key, total in rows:
            if (diagnosis := diagnoses.get(key)) and diagnosis.relievable:
                copies = max(total - bound[pool, key], 0)
                wanting[pool, reason, key] = copies - self.take(diagnosis.need, copies)
        return wanting

    def wanting_no_node(self) -> set[AlikeWaits]:
        return {waits for waits, copies in self.wanting_nodes(READER).items() if not copies}

    def bound_for_the_line(self, viewer: Viewer) -> Counter[tuple[str, str]]:
        """Counts, by pool and diagnosis, the unplaced copies that would only join their job's line on a new node."""
        # With no node, these have only the caps to which a new node would add no slot.
        lines = [TicketLabels(None, *row) for row in self.line.values_list("pool", "namespace", "job").distinct()]
        self.usage.count({cap.scope for labels in lines for cap in self.usage.caps(None, labels)})
        jobs = {labels[1:] for labels in lines if self.full_caps(None, labels)}
        waits = WaitRecord.objects.filter(source=self.source, ended_at=None, derived=False, reason__in=ABOUT_ROOM)
        alike = viewer.visible(waits).alias(job=FAMILY).filter(job__in=self.line.values("job"))
        copies: Counter[tuple[str, str]] = Counter()
        columns = "pool", "namespace", FAMILY, "diagnosis_key", "count"
        for pool, namespace, job, diagnosis, count in alike.values_list(*columns) if jobs else ():
            if (pool, namespace, job) in jobs:
                copies[pool, diagnosis] += count
        return copies

    @cached_property
    def stuck(self) -> dict[tuple[int, int | None], Verdict]:
        """Returns the verdict of each work and node whose wait at the gate is not known to clear."""
        gated = WaitRecord.objects.filter(source=self.source, reason=Reason.LIMIT, ended_at=None, derived=True)
        rows = gated.exclude(verdict=Verdict.CLEARS).values_list("work", "node", "verdict")
        return {(work, node): Verdict(verdict) for work, node, verdict in rows}

    def is_stuck(self, copy: HeldCopy) -> bool:
        return (copy.work, copy.node) in self.stuck


def places_first(source: Source) -> bool:
    """Says whether the source's work has its room on a node by the time that it asks the gate."""
    return source.gate.asks_per_allocation and not source.pushed


def changed_by_the_line(wait: WaitRecord) -> bool:
    """Says whether `work_behind` has overruled the verdict of a wait for room. An autoscaler only improves one."""
    return wait.own_verdict == Verdict.CLEARS


def expect_no_node(wait: WaitRecord) -> None:
    """Gives a wait in an autoscaled pool its own verdict back. An autoscaler is asked for no node on its account."""
    verdicts.set_verdict(wait, Verdict(wait.own_verdict or wait.verdict), None, 0)


def explain_blocked_waits(waits: Iterable[WaitRecord], reader: Callable[[WaitRecord], Viewer]) -> None:
    """Names whywait's own limit in each wait that would fit but for the room that work at the gate has reserved."""
    by_source: dict[int, list[WaitRecord]] = defaultdict(list)
    for wait in waits:
        if wait.diagnosis and wait.reason in ABOUT_ROOM:
            by_source[wait.source_id].append(wait)
    for blocked in by_source.values():
        room = HeldRoom(blocked[0].source)
        in_the_way, cap_in_the_way = cache(room.in_the_way), cache(room.cap_in_the_way)
        for wait in blocked:
            if wait.diagnosis and (held := in_the_way(wait.diagnosis.need)):
                stuck = changed_by_the_line(wait) or all(map(room.is_stuck, held))
                name_limit(wait, cap_in_the_way(wait.diagnosis.need, reader(wait)), stuck=stuck)
        # `work_behind` stores this too, but only after each time that the connector describes the wait.
        if expecting := [wait for wait in blocked if wait.node_expected_by]:
            unwanted = room.wanting_no_node()
            for wait in expecting:
                if (wait.pool, wait.reason, wait.diagnosis_key) in unwanted:
                    expect_no_node(wait)


def name_limit(wait: WaitRecord, cap: Cap | None, *, stuck: bool) -> None:
    limit = "whywait's own limit"
    if cap and cap.limit:
        limit += f" of {cap.limit.describe(with_patterns=False)}"
    elif cap:
        limit += f" of {cap.max:,} {cap.kind}, which the node advertises"
    wait.summary = f"{wait.summary.removesuffix('.')}; it would fit but for what is reserved by work held at {limit}."
    advice = (
        f"Work that waits at whywait's gate keeps its reservation{', and that line is stuck' if stuck else ''}: "
        "raise the limit, or stop the held work. whywait asks for no nodes on its account."
    )
    # The connector's advice would say that the wait clears.
    wait.advice = advice if changed_by_the_line(wait) else f"{advice} {wait.advice}"
