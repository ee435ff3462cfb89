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
from django.db.models import Max, OuterRef, Q, QuerySet, Subquery

from dashboard.delays import phases
from dashboard.delays.samples import horizon
from dashboard.estimates.scenes.capacity import Size, size_of
from dashboard.facts import READY, RELIEVABLE, SERVICE, Claim, Reason, Room
from dashboard.ledger.models import AllocationRecord, HoldRecord, NodeChange, NodeRecord, WaitRecord
from dashboard.limits.models import Change, Ticket
from dashboard.whatif.questions import Question

BATCH = 10_000
LONGEST_LATENCY = 10  # A scheduler that leaves room unused for more seconds than this is waiting for something else.
FOR_ROOM = (*RELIEVABLE, Reason.TOO_LARGE)
COLUMNS = (
    *("work_id", "node_id", "key", "wanted_at", "placed_at", "started_at", "ended_at", "held", "claim_json"),
    *("work__namespace", "work__job", "work__parent", "work__priority"),
)


class OfferedRoom(msgspec.Struct):
    """This is the part of a node's shape that a replay needs, which spares decoding every attribute."""

    room: Room = Room()
    devices: dict[str, int] = {}
    max_allocations: int = 0


class PastNode(msgspec.Struct, gc=False):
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
    gated: bool  # The job asks the gate.
    visible: bool


class PastCopy(msgspec.Struct, gc=False):
    job: PastJob
    work: int
    node: int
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
        self.nodes: dict[int, PastNode] = {}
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
        self.gated_jobs = {
            (namespace, parent or job)
            for rows in (holds, Ticket.objects.filter(source=self.source))
            for namespace, job, parent in rows.values_list(*names).distinct()
        }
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
                holds = phases.holds_of(self.source, batch)  # type: ignore[arg-type]
                self.copies += [self.copy_of(row, holds.get(row.key, ())) for row in batch]
                yield len(self.copies)
        self.copies.sort(key=lambda copy: (copy.ready_at, copy.placed_at))
        self.read_nodes()
        self.latency = self.usual_latency()

    def make_job(self, namespace: str, name: str, claim_json: str, priority: int | None) -> PastJob:
        claim = msgspec.json.decode(claim_json, type=Claim)
        return PastJob(
            *(namespace, name, size_of(claim.room, claim.devices)),
            priority=(priority if claim.priority is None else claim.priority) or 0,
            service=claim.kind == SERVICE,
            gated=(namespace, name) in self.gated_jobs,
            visible=self.question.viewer.sees(self.source.pk, namespace),
        )

    def copy_of(self, row: Any, holds: Sequence[phases.Span]) -> PastCopy:
        job = self.job(row.work__namespace, row.work__parent or row.work__job, row.claim_json, row.work__priority)
        placed, ran = row.placed_at, row.started_at is not None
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
        question, used = self.question, {copy.node for copy in self.copies}
        changes = defaultdict(list)
        states = NodeChange.objects.filter(node__source=self.source).exclude(state="restarted").order_by("time", "id")
        for node, time, state in states.values_list("node", "time", "state"):
            changes[node].append((time, state))
        first_use = AllocationRecord.objects.filter(node=OuterRef("pk")).order_by("placed_at").values("placed_at")[:1]
        rows = NodeRecord.objects.filter(source=self.source).annotate(first_use=Subquery(first_use)).order_by("id")
        columns = "id", "name", "pool", "shape_json", "max_starting", "max_active", "stated_at", "first_use"
        for row in rows.values_list(*columns, named=True).iterator():
            known = (row.stated_at, row.first_use, *(time for time, _ in changes[row.id][:1]))
            spans = ready_spans(min((time for time in known if time is not None), default=inf), changes[row.id])
            spans = [(since, until) for since, until in spans if since < question.until and until > question.since]
            shape = msgspec.json.decode(row.shape_json, type=OfferedRoom)
            size = size_of(shape.room, list(shape.devices.items()))
            # Elsewhere a node's own cap holds work at the gate, after it has been placed.
            slots = (row.max_active if self.source.pushed else shape.max_allocations) or 0
            if row.id in used or (spans and (any(size) or slots)):
                self.nodes[row.id] = PastNode(row.name, row.pool, size, slots, row.max_starting, row.max_active, spans)
        if any(not node.pool for node in self.nodes.values()):
            self.infer_pools()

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


def ready_spans(first_known: float, changes: Sequence[tuple[float, str]]) -> list[phases.Span]:
    spans, since = [], first_known
    for time, state in changes:
        if state != READY and since < time:
            spans.append((since, time))
        since = min(since, time) if state == READY else inf
    return [*spans, (since, inf)] if since < inf else spans
