"""Reads the nodes and allocations of a past window, in the terms that a replay needs."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice
from math import inf
from statistics import median
from typing import Any, NamedTuple

import msgspec
from django.db.models import Max, Min, Q, QuerySet

from dashboard.delays import phases
from dashboard.delays.samples import horizon
from dashboard.estimates.scenes.capacity import Size, size_of
from dashboard.facts import RELIEVABLE, SERVICE, Claim, NodeSetup, Reason
from dashboard.ledger import node_history
from dashboard.ledger.models import AllocationRecord, HoldRecord, NodeRecord, WaitRecord
from dashboard.limits.models import Change, Ticket
from dashboard.whatif.questions import Question

BATCH = 10_000
LONGEST_LATENCY = 10  # A scheduler that leaves room unused for more seconds than this is waiting for something else.
CLOCK_SKEW = 2  # The gate and a scheduler may disagree about the time by this many seconds.
FOR_ROOM = (*RELIEVABLE, Reason.TOO_LARGE)
COLUMNS = (
    *("work_id", "node_id", "key", "wanted_at", "placed_at", "started_at", "ended_at", "held", "claim_json"),
    *("work__namespace", "work__job", "work__parent", "work__priority"),
)
NODE_COLUMNS = (
    *("id", "name", "pool", "shape_json", "earlier_json"),
    *("max_starting", "max_active", "stated_at", "first_seen_at"),
)


class PastNode(msgspec.Struct, gc=False):
    """Describes a node for as long as it kept one pool and size. After a change of either it is another of these."""

    pk: int
    name: str
    pool: str
    size: Size
    slots: int  # Its scheduler puts at most this many copies on it. It is 0 if no such number is known.
    max_starting: int | None
    max_active: int | None
    ready: list[phases.Span]


class PastJob(NamedTuple):
    """Holds what the copies of one job and size have in common."""

    namespace: str
    name: str  # A dispatch has its parent's name.
    size: Size
    priority: int
    service: bool
    gated: bool  # The job had begun to ask the gate by the time that these copies started.
    visible: bool


class PastCopy(msgspec.Struct, gc=False):
    job: PastJob
    work: int
    node: int  # This is a position in `Past.nodes`, once those have been read.
    wanted_at: float
    ready_at: float  # From this time it waited only for room or for a slot.
    placed_at: float
    ended_at: float  # This is infinite for a service that still runs.
    at_gate: float
    starting: float
    stalled: float  # It spent this long on its node neither starting nor at the gate.
    runs_for: float
    total: float
    counted: bool  # It started in the window, and the viewer may see it.
    carried: bool = False  # It only stands for the room that a copy kept when its node changed pool or size.

    @property
    def granted_at(self) -> float:
        """Returns the time at which it had got past both the queue and the gate."""
        return self.wanted_at + self.total - self.starting - self.stalled


def allocations_in(question: Question) -> list[QuerySet[AllocationRecord]]:
    """Selects the allocations that were wanted before the window's end, and had not ended by its start."""
    wanted = Q(placed_at__lt=question.until) | Q(wanted_at__lt=question.until)
    rows = AllocationRecord.objects.filter(wanted, source=question.source)
    return [rows.filter(ended_at=None), rows.filter(ended_at__gte=question.since)]


class Past:
    """Holds every copy of the window, whoever asks, since all of them took up room."""

    def __init__(self, question: Question) -> None:
        self.question, self.source, self.now = question, question.source, question.source.now
        self.copies: list[PastCopy] = []
        self.nodes: list[PastNode] = []
        self.shown_pools: set[str] = set()
        self.latency = 0.0
        self.job = cache(self.make_job)
        self.counted_from = max(question.since, horizon(self.source))
        in_window = Q(Q(ended_at=None) | Q(ended_at__gte=question.since), source=self.source)
        self.waits = WaitRecord.objects.filter(in_window, derived=False, since__lt=question.until)
        self.other_waits: defaultdict[int, list[phases.Span]] = defaultdict(list)
        others = self.waits.exclude(reason__in=FOR_ROOM).order_by("since")
        for work, since, until in others.values_list("work", "since", "ended_at"):
            self.other_waits[work].append((since, inf if until is None else until))
        holds = HoldRecord.objects.filter(in_window)
        names = "work__namespace", "work__job", "work__parent"
        self.first_asked: dict[tuple[str, str], float] = {}
        for rows, column in (holds, "since"), (Ticket.objects.filter(source=self.source), "asked_at"):
            for namespace, job, parent, time in rows.order_by().values_list(*names).annotate(Min(column)):
                key = namespace, parent or job
                self.first_asked[key] = min(time - CLOCK_SKEW, self.first_asked.get(key, inf))
        # In these pools the gate chooses the node.
        without_node = holds.filter(node=None) if self.source.gate.chooses_node else holds.none()
        self.dispatched_pools = set(without_node.values_list("pool", flat=True).distinct())
        edits = Change.objects.filter(source=self.source, text__regex="^(added|changed|removed) the limit ")
        self.limits_since: float = edits.aggregate(last=Max("time"))["last"] or -inf

    def read(self) -> Iterator[int]:
        """Reads the window, and yields how many allocations it has read so far."""
        for part in allocations_in(self.question):
            rows = part.values_list(*COLUMNS, named=True).iterator(BATCH)
            while batch := list(islice(rows, BATCH)):
                holds = phases.holds_of(self.source, batch)
                self.copies += [self.copy_of(row, holds.get(row.key, ())) for row in batch]
                yield len(self.copies)
        self.read_nodes()
        self.copies.sort(key=lambda copy: (copy.ready_at, copy.placed_at))
        self.latency = self.usual_latency()
        if self.question.pool is not None:
            for copy in self.copies:
                copy.counted &= self.nodes[copy.node].pool == self.question.pool

    def make_job(self, namespace: str, name: str, claim_json: str, priority: int | None, gated: bool) -> PastJob:
        claim = msgspec.json.decode(claim_json, type=Claim)
        return PastJob(
            *(namespace, name, size_of(claim.room, claim.devices)),
            priority=(priority if claim.priority is None else claim.priority) or 0,
            service=claim.kind == SERVICE,
            gated=gated,
            visible=self.question.viewer.sees(self.source.pk, namespace),
        )

    def copy_of(self, row: Any, holds: Sequence[phases.Span]) -> PastCopy:
        names = row.work__namespace, row.work__parent or row.work__job
        placed, ran = row.placed_at, row.started_at is not None
        gated = names in self.first_asked and (not ran or row.started_at >= self.first_asked[names])
        job = self.job(*names, row.claim_json, row.work__priority, gated)
        ended = max(row.ended_at if row.ended_at is not None else inf if job.service else self.now, placed)
        started = max(row.started_at if ran else min(ended, self.now), placed)
        _, held, starting, total = phases.split(row, holds, started)
        wanted = started - total
        at_gate = min(phases.overlap(holds, -inf, started), held) if holds else 0
        ready = wanted
        if others := self.other_waits.get(row.work_id):
            latest = bisect_right(others, (placed, -inf))
            ready = max(wanted, min(others[latest - 1][1], placed)) if latest else wanted
        counted = ran and job.visible and self.counted_from <= row.started_at < self.question.until
        return PastCopy(
            *(job, row.work_id, row.node_id, wanted, min(ready, placed), placed, ended),
            *(at_gate, starting, held - at_gate, max(ended - started, 0), total, counted),
        )

    def read_nodes(self) -> None:
        question, rows = self.question, NodeRecord.objects.filter(source=self.source)
        on_node, ready = defaultdict(list), defaultdict(list)
        for copy in self.copies:
            on_node[copy.node].append(copy)
        # A followed source lists its old nodes when whywait first connects, whereas a pushed node dates its own report.
        joins_after = 0 if self.source.pushed else node_history.joined_after(self.source.pk)
        for pk, start, end, _ in node_history.ready_spans(rows, question.since, question.until, joins_after):
            ready[pk].append((start, end))
        for row in rows.order_by("id").values_list(*NODE_COLUMNS, named=True).iterator():
            if copies := on_node.get(row.id, []):
                # A node was there by the time it took work, even if it reported later or never.
                first_use, spans = max(min(copy.placed_at for copy in copies), question.since), ready[row.id]
                if spans and (row.stated_at is None or first_use < spans[0][0] == row.first_seen_at):
                    spans[0] = first_use, spans[0][1]
            if copies or ready[row.id]:
                self.add_node(row, ready[row.id], copies)
        self.shown_pools = set(question.viewer.shared(rows).values_list("pool", flat=True).distinct())
        if any(not node.pool for node in self.nodes):
            self.infer_pools()
        self.shown_pools |= {self.nodes[copy.node].pool for copy in self.copies if copy.job.visible}

    def add_node(self, row: Any, ready: list[phases.Span], copies: list[PastCopy]) -> None:
        shape, since = msgspec.json.decode(row.shape_json, type=node_history.OfferedRoom), self.question.since
        size = size_of(shape.room, list(shape.devices.items()))
        # Elsewhere a node's own cap holds work at the gate, after it has been placed.
        slots = (row.max_active if self.source.pushed else shape.max_allocations) or 0
        if not (copies or slots or any(size)):
            return
        setups = [setup for setup in node_history.setups_in(row.earlier_json) if setup.until > since]
        first, ends = len(self.nodes), [setup.until for setup in setups]
        for start, setup in zip([-inf, *ends], [*setups, NodeSetup(inf, row.pool, 0, 0)], strict=True):
            spans = [(max(a, start), min(b, setup.until)) for a, b in ready if a < setup.until and b > start]
            its_size = setup.cpu or size[0], setup.memory or size[1], *size[2:]
            caps = slots, row.max_starting, row.max_active
            self.nodes.append(PastNode(row.id, row.name, setup.pool or row.pool, its_size, *caps, spans))
        for copy in copies:
            copy.node = first + bisect_right(ends, copy.placed_at)
            for number, moved_at in enumerate(ends, first + 1):
                if copy.placed_at < moved_at < copy.ended_at:
                    at = moved_at - 1e-3  # It takes the room before any waiting copy is offered it.
                    times = at, at, at, copy.ended_at, 0, 0, 0, copy.ended_at - at, 0
                    self.copies.append(PastCopy(copy.job, copy.work, number, *times, counted=False, carried=True))

    def infer_pools(self) -> None:
        """Puts a node that has no pool in the one that its work waited for, as `delays/` does."""
        wanted = dict(self.waits.exclude(pool="").values_list("work", "pool"))
        for copy in self.copies:
            node = self.nodes[copy.node]
            node.pool = node.pool or wanted.get(copy.work, "")

    def usual_latency(self) -> float:
        """Returns how long the scheduler usually took to place a copy once both it and its node's room were there."""
        ends = defaultdict(list)
        for copy in self.copies:
            ends[copy.node].append(copy.ended_at)
        for times in ends.values():
            times.sort()
        gaps = []
        for copy in self.copies:
            if copy.ready_at < copy.placed_at:
                before = bisect_right(ends[copy.node], copy.placed_at)
                gaps.append(copy.placed_at - max(copy.ready_at, ends[copy.node][before - 1] if before else -inf))
        usual = median(gaps) if gaps else 0
        return usual if usual <= LONGEST_LATENCY else 0
