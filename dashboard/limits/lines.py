"""Reads the waiters of each scope in the order in which `turns` would grant them as things stand.

The ids come as a few joined values and are sorted in NumPy, so a long line costs little more than a short one.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np
from django.db.models import Aggregate, Q, QuerySet, TextField, Value
from django.db.models.functions import Cast, Concat
from numpy.typing import NDArray

from dashboard.ledger.models import Source
from dashboard.limits.caps import SCOPE_COLUMNS, SlotScope, within
from dashboard.limits.models import Limit, Order, Per, Stage, Ticket, TicketLabels, WorkFilter
from dashboard.limits.slot_usage import SlotUsage

Ids = NDArray[np.int64]
ID_AND_PRIORITY = Concat(Cast("id", TextField()), Value(","), Cast("priority", TextField()), output_field=TextField())


class JoinedIds(Aggregate):
    """Returns many ids as one value. Python gives up the GIL for each row that it fetches, which is slow under load."""

    output_field = TextField()
    template = "string_agg(%(expressions)s::text, ',')"

    def as_sqlite(self, compiler: Any, connection: Any, **options: Any) -> Any:
        return self.as_sql(compiler, connection, template="group_concat(%(expressions)s)", **options)


def ids_in(joined: str | None) -> list[int]:
    return msgspec.json.decode(f"[{joined or ''}]", type=list[int])


def waiting_ids(source_ids: Collection[int]) -> set[int]:
    waiting = Ticket.objects.filter(source__in=source_ids, stage=Stage.WAITING)
    return set(ids_in(waiting.aggregate(ids=JoinedIds("id"))["ids"]))


class RankedGroup(NamedTuple):
    """Holds waiters that one limit orders by priority alone. Under `fair`, they are those of one namespace."""

    labels: TicketLabels
    joined: str


def position_in(line: Ids, ticket: Ticket) -> int:
    """Counts from 1. A ticket that has just left the line was at its front."""
    return int((line == ticket.pk).argmax()) + 1 if len(line) else 1


def lines_of(usage: SlotUsage, scopes: Collection[SlotScope]) -> dict[SlotScope, Ids]:
    """Returns the ids of the waiters in each scope. Each kind of scope costs a query, and so does each order."""
    lines = {scope: np.zeros(0, np.int64) for scope in scopes}
    by_division: dict[tuple[str, WorkFilter], list[SlotScope]] = defaultdict(list)
    for scope in scopes:
        by_division[scope.per, scope.only].append(scope)
    for (per, only), alike in by_division.items():
        waiting = Ticket.objects.filter(within(alike), source=usage.source, stage=Stage.WAITING)
        for labels, joined in grouped(waiting, SCOPE_COLUMNS[per], "id"):
            lines[SlotScope.of(per, labels, only)] = np.sort(np.array(ids_in(joined), np.int64))
        for limit in usage.ordered:
            covered = limit.condition()
            if limit.per == Per.NODE and not limit.node and usage.source.gate.chooses_node:
                covered |= Q(node=None, pool__gt="") & limit.work_filter.condition()
            columns = {*SCOPE_COLUMNS[per], *SCOPE_COLUMNS[limit.per]}
            columns |= {"pool"} if limit.per == Per.NODE else set()
            columns |= {"namespace"} if takes_turns(limit) else set()
            groups = defaultdict(list)
            for labels, joined in grouped(waiting.filter(covered), columns, ID_AND_PRIORITY):
                groups[SlotScope.of(per, labels, only)].append(RankedGroup(labels, joined))
            if takes_turns(limit):
                usage.count({usage.fair_scope(limit, group.labels) for some in groups.values() for group in some})
            for scope in groups.keys() & lines.keys():
                lines[scope] = reordered(lines[scope], groups[scope], limit, usage)
    return lines


def in_turn_order(waiters: QuerySet[Ticket], sources: Collection[Source]) -> list[int]:
    """Returns the waiters' ids, oldest first, except that those of each of these sources are in its limits' order."""
    ids = np.sort(np.array(ids_in(waiters.aggregate(ids=JoinedIds("id"))["ids"]), np.int64))
    for source in sources:
        line = whole_line(SlotUsage(source))
        ids[np.isin(ids, line)] = line[np.isin(line, ids)]
    return list(ids.tolist())


def whole_line(usage: SlotUsage) -> Ids:
    return lines_of(usage, [SlotScope(Per.SOURCE)])[SlotScope(Per.SOURCE)]


def takes_turns(limit: Limit) -> bool:
    """A limit with one slot is empty whenever it grants, so under `fair` only priority and age decide."""
    return limit.order == Order.FAIR and (limit.max > 1 or limit.per == Per.NODE)


def grouped(waiting: QuerySet[Ticket], columns: Collection[str], value: Any) -> Iterator[tuple[TicketLabels, str]]:
    for row in waiting.values("source", *sorted(columns)).annotate(joined=JoinedIds(value)):
        yield TicketLabels(**{column: row[column] for column in columns}), row["joined"]


def reordered(line: Ids, groups: list[RankedGroup], limit: Limit, usage: SlotUsage) -> Ids:
    """Applies one limit's order. A waiter keeps its turn until it is granted, and hands it to those ranked ahead."""
    ids, priority = np.array(ids_in(",".join(group.joined for group in groups)), np.int64).reshape(-1, 2).T
    member_of = np.repeat(np.arange(len(groups)), [(group.joined.count(",") + 1) // 2 for group in groups])
    numbers: dict[SlotScope, int] = {}
    scopes, held, rotates = [], [], []
    for labels, _ in groups:
        scopes.append(numbers.setdefault(usage.fair_scope(limit, labels), len(numbers)))
        rotates.append(takes_turns(limit) and (limit.max > 1 or not labels.node))
        held.append(usage.held_under(limit, labels).get(labels.namespace, 0))
    # The line was read a moment earlier, and may lack a newcomer.
    in_group_order = np.lexsort((ids, -priority, member_of))
    kept = in_group_order[np.isin(ids[in_group_order], line)]
    ids, priority, member_of = ids[kept], priority[kept], member_of[kept]
    ahead_in_group = np.arange(len(ids)) - np.searchsorted(member_of, member_of)
    slots_by_then = (np.take(held, member_of) + ahead_in_group) * np.take(rotates, member_of)
    scope = np.take(scopes, member_of)
    ranked = np.lexsort((ids, -priority, slots_by_then, scope))
    by_id = np.argsort(line)
    places = by_id[np.searchsorted(line, ids[ranked], sorter=by_id)]
    # Each takes the earliest place of any that is ranked behind it. The offsets keep the scopes apart.
    offsets = scope[ranked] * len(line)
    turn, rank = np.arange(len(line)), np.zeros(len(line), np.int64)
    turn[places] = np.minimum.accumulate((places + offsets)[::-1])[::-1] - offsets
    rank[places] = np.arange(len(places))
    return line[np.lexsort((rank, turn))]
