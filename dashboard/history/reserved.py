"""Works out who held the room during a window, and how much room there was."""

from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import msgspec

from dashboard.delays.selection import Selection
from dashboard.explain.units import Scale, cpu_of
from dashboard.facts import Room
from dashboard.history.periods import Period, StepSums
from dashboard.history.rows import SourceRows, of_named_work, open_in
from dashboard.ledger import node_history
from dashboard.ledger.models import AllocationRecord, NodeRecord
from dashboard.ledger.queries.nodes import NodeSize

MEASURES = ("memory", "cpu", "millicores", "copies")
MOST_HOLDERS = 6
NEEDED = (
    *("node_id", "placed_at", "ended_at", "claim_json"),
    *("node__pool", "work__namespace", "work__job", "work__parent"),
)
PoolKey = tuple[str, str]  # The parts are the names of a source and a pool.


class HeldSpan(NamedTuple):
    """Work that the reader has not chosen, or may not see, has no names. The latter's copies are not counted."""

    start: float
    end: float
    namespace: str | None
    job: str | None
    memory: int
    cpu: int
    copies: int
    millicores: int


class MeanHeld(NamedTuple):
    name: str | None
    memory: float
    cpu: float
    copies: float
    millicores: float


class PoolUse(NamedTuple):
    source: str
    pool: str
    measure: str  # This is one of `MEASURES`.
    capacity: list[float] | None
    holders: list[tuple[str | None, list[float]]]  # The largest comes first, and None stands for all the rest.
    fullest: float  # In its fullest step this share of the capacity was reserved.
    means: list[MeanHeld]
    scale: Scale

    @property
    def unit(self) -> str:
        return {"memory": self.scale.memory_unit, "copies": "copies"}.get(self.measure, self.scale.cpu_unit)


@lru_cache(maxsize=1024)
def room_in(text: str) -> Room:
    return msgspec.json.decode(text, type=NodeSize).room


def allocations_in(selection: Selection, period: Period, most: int, *, others: bool) -> list[SourceRows]:
    """With `others`, this also selects the rest of the work on the same nodes."""
    viewer, rows = selection.viewer, AllocationRecord.objects.all()
    rows = viewer.shared(rows) if others else viewer.visible(rows.filter(of_named_work(selection)))
    return open_in(rows, selection, period, most, start="placed_at", pool="node__pool", noun="allocations")


def held_spans(selection: Selection, found: list[SourceRows]) -> dict[PoolKey, list[HeldSpan]]:
    spans: dict[PoolKey, list[HeldSpan]] = defaultdict(list)
    sees = lru_cache(maxsize=None)(selection.viewer.sees)
    for rows in found:
        since, until = rows.period
        for node, placed_at, ended_at, claim, present, namespace, job, parent in rows.read(*NEEDED):
            room, seen = room_in(claim), sees(rows.source.pk, namespace)
            chosen = (
                seen
                and selection.namespace in ("", namespace)
                and (not selection.job or selection.job in (job, parent))
            )
            namespace, job = (namespace, parent or job) if chosen else (None, None)
            first, last = max(placed_at, since), until if ended_at is None else min(ended_at, until)
            for start, end, pool in node_history.pools_during(rows.moved.get(node, ()), present, first, last):
                if start < end and selection.pool in ("", pool) and (seen or room.memory or cpu_of(room)):
                    spans[rows.source.name, pool].append(
                        HeldSpan(start, end, namespace, job, room.memory, room.cpu, int(seen), room.millicores)
                    )
    return spans


def means_by(grouping: str, spans: Iterable[HeldSpan], period: Period) -> list[MeanHeld]:
    """Returns what each namespace or job held on average, with the most memory first."""
    sums: defaultdict[str | None, list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0, 0.0])
    length = period.length
    for span in spans:
        total, share = sums[getattr(span, grouping)], (span.end - span.start) / length
        total[0] += span.memory * share
        total[1] += span.cpu * share
        total[2] += span.copies * share
        total[3] += span.millicores * share
    means = [MeanHeld(name, *(round(amount, 6) for amount in total)) for name, total in sums.items()]
    return sorted(means, key=lambda mean: (-mean.memory, -mean.cpu, -mean.millicores, -mean.copies, mean.name or ""))


def capacities(selection: Selection, period: Period, found: list[SourceRows]) -> dict[tuple[PoolKey, str], StepSums]:
    sums: dict[tuple[PoolKey, str], StepSums] = defaultdict(lambda: StepSums(period))
    for rows in found:
        nodes = selection.viewer.shared(NodeRecord.objects.filter(source=rows.source))
        nodes = nodes.filter(name=selection.node) if selection.node else nodes
        for _, start, end, setup in node_history.ready_spans(
            nodes, *rows.period, node_history.joined_after(rows.source.pk)
        ):
            for measure, amount in ("memory", setup.memory), (rows.source.dialect.scale.cpu, setup.cpu):
                if amount:
                    sums[(rows.source.name, setup.pool), measure].add(start, end, amount)
    return dict(sums)


def use_of(
    key: PoolKey,
    spans: list[HeldSpan],
    capacity: dict[str, list[float]],
    period: Period,
    grouping: str,
    measure: str,
    scale: Scale,
) -> PoolUse:
    """Unless a measure is given, this takes the one that the pool had least to spare of, or else counts copies."""
    means, fullness = means_by(grouping, spans, period), {}
    known = [each for each in MEASURES if any(getattr(mean, each) for mean in means)] or ["copies"]
    for each in capacity.keys() & known:
        total = StepSums(period)
        for span in spans:
            total.add(span.start, span.end, getattr(span, each))
        pairs = zip(total.means(), capacity[each], strict=True)
        fullness[each] = max((held / room for held, room in pairs if room), default=0)
    measure = scale.cpu if measure == "cpu" else measure
    measure = measure if measure in known else max(known, key=lambda each: fullness.get(each, 0))
    means.sort(key=lambda mean: -getattr(mean, measure))
    stacks: dict[str | None, StepSums] = {}
    stacks.update(
        (name, StepSums(period)) for name in [mean.name for mean in means if mean.name is not None][:MOST_HOLDERS]
    )
    rest = StepSums(period)
    for span in spans:
        stacks.get(getattr(span, grouping), rest).add(span.start, span.end, getattr(span, measure))
    holders = [(name, steps) for name, sums in (stacks | {None: rest}).items() if any(steps := sums.means())]
    return PoolUse(*key, measure, capacity.get(measure), holders, fullness.get(measure, 0), means, scale)


def pool_uses(
    selection: Selection, period: Period, found: list[SourceRows], grouping: str, measure: str
) -> list[PoolUse]:
    """Returns the pools in which anything was held, with the fullest first."""
    sums, uses = capacities(selection, period, found), []
    scales = {rows.source.name: rows.source.dialect.scale for rows in found}
    for key, spans in sorted(held_spans(selection, found).items()):
        capacity = {each: sums[key, each].means() for each in MEASURES if (key, each) in sums}
        uses.append(use_of(key, spans, capacity, period, grouping, measure, scales[key[0]]))
    return sorted(uses, key=lambda use: -use.fullest)
