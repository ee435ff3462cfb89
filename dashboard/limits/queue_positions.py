"""Works out, when a waiting ticket is read, its position in line and which work is in its way."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import msgspec
from django.db.models import Aggregate, Min, TextField
from django.utils.functional import SimpleLazyObject

from dashboard.explain.reasons import usual
from dashboard.facts import Explanation, Reason, Verdict
from dashboard.ledger.models import Source, WaitRecord
from dashboard.ledger.models.waits import Holder
from dashboard.ledger.wait_details import MOST_HOLDERS
from dashboard.limits import dispatching, models
from dashboard.limits.caps import Cap, SlotScope, within
from dashboard.limits.models import GRANTED, LimitKind, Per, Stage, Ticket
from dashboard.limits.slot_usage import SlotUsage
from dashboard.limits.transaction import tickets
from dashboard.wording import counted

ANY_NODE = "any node"  # This scope is the line of a pool's tickets that wait to be given a node.


class QueuePosition(NamedTuple):
    position: int
    cap: Cap | None  # The ticket waits for this cap. It is None if no single cap is the cause.
    obstacle: str
    advice: str

    def explanation(self, copies: int = 1) -> Explanation:
        who = f"the first of {copies:,} copies is " if copies > 1 else ""
        return usual(Reason.LIMIT, f"{who}number {self.position:,} in line; {self.obstacle}", self.advice)


# This stands for a ticket that was granted while the line was being read.
JUST_GRANTED = QueuePosition(1, None, "its turn has come", "")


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


def line_length(source_id: int) -> int:
    return Ticket.objects.filter(source=source_id, stage=Stage.WAITING).count()


def position_when_full() -> QueuePosition:
    obstacle = f"the line is full at {models.LONGEST_LINE:,}, so it has no place yet"
    return QueuePosition(
        models.LONGEST_LINE + 1, None, obstacle, "It takes a place when it asks again and one is free."
    )


def positions_of(waiters: Sequence[Ticket]) -> dict[int, QueuePosition]:
    """Returns each waiting ticket's position, by the ticket's id."""
    positions: dict[int, QueuePosition] = {}
    unknown = {ticket.source_id for ticket in waiters if not Ticket.source.is_cached(ticket)}
    sources = Source.objects.in_bulk(unknown) | {t.source_id: t.source for t in waiters if t.source_id not in unknown}
    for source in sources.values():
        positions |= positions_in(source, [ticket for ticket in waiters if ticket.source_id == source.pk])
    return positions


def positions_in(source: Source, waiters: Sequence[Ticket]) -> dict[int, QueuePosition]:
    """Returns positions in one source. A ticket that waits for several caps is given its longest line."""
    usage = SlotUsage(source)
    usage.survey(waiters)
    full = {ticket.pk: usage.full(ticket.node, ticket.pool) for ticket in waiters}
    pools = {ticket.pool for ticket in waiters if not full[ticket.pk] and usage.wants_node(ticket)}
    ready = {pool: dispatching.describe_ready_nodes(source, pool, usage.limits) for pool in pools}
    scopes = {cap.scope for caps in full.values() for cap in caps} | {SlotScope(ANY_NODE, pool=pool) for pool in pools}
    lines = lines_of(source, scopes)
    positions = {}
    for ticket in waiters:
        options = [
            position_behind_cap(cap, ticket, usage, bisect_right(lines[cap.scope], ticket.pk))
            for cap in full[ticket.pk]
        ]
        if options:
            positions[ticket.pk] = max(options, key=lambda line: (line.position, -line.cap.max if line.cap else 0))
        elif usage.wants_node(ticket):
            position = bisect_right(lines[SlotScope(ANY_NODE, pool=ticket.pool)], ticket.pk)
            positions[ticket.pk] = position_awaiting_node(ticket.pool, ready[ticket.pool], max(position, 1))
        else:
            positions[ticket.pk] = JUST_GRANTED
    return positions


def lines_of(source: Source, scopes: set[SlotScope]) -> dict[SlotScope, list[int]]:
    """Returns the ids of the waiters in each scope, in order, with one query for each kind of scope."""
    lines: dict[SlotScope, list[int]] = {scope: [] for scope in scopes}
    waiting = Ticket.objects.filter(source=source, stage=Stage.WAITING)
    for per in {scope.per for scope in scopes}:
        if per == Per.NODE:
            on_nodes = waiting.filter(node__in=[scope.node for scope in scopes if scope.per == per])
            joined = {
                SlotScope(per, node): ids for node, ids in on_nodes.values_list("node").annotate(ids=JoinedIds("id"))
            }
        elif per == Per.SOURCE:
            joined = {SlotScope(per): waiting.aggregate(ids=JoinedIds("id"))["ids"]}
        else:
            rows = waiting.filter(pool__in=[scope.pool for scope in scopes if scope.per == per])
            rows = rows.filter(node=None) if per == ANY_NODE else rows
            joined = {
                SlotScope(per, pool=pool): ids for pool, ids in rows.values_list("pool").annotate(ids=JoinedIds("id"))
            }
        lines |= {scope: sorted(ids_in(ids)) for scope, ids in joined.items()}
    return lines


def position_behind_cap(cap: Cap, ticket: Ticket, usage: SlotUsage, position: int) -> QueuePosition:
    pool = f"pool {ticket.pool}" if ticket.pool else "work with no pool"
    where = {Per.NODE.value: f"node {ticket.node}", Per.POOL.value: pool}.get(cap.scope.per, usage.source.name)
    used = usage.used[cap.scope, cap.kind]
    event = "has started" if cap.kind == LimitKind.STARTING and usage.source.gate.sees_starts else "ends"
    advice = f"The line moves when one of the {counted(used, 'holder')} {event}."
    if used == 1:
        advice = f"The line moves when the holder {event}."
    if used > cap.max:
        advice = f"{counted(used, 'slot is', 'slots are')} taken. The line moves when fewer than {cap.max:,} are."
    if cap.max == 0:
        advice = "The node takes no work until it advertises a higher cap."
    names_node_or_pool = cap.limit and (cap.limit.node or (cap.limit.pool and cap.scope.per == Per.POOL))
    reached = f"its limit of {cap.max:,} {cap.kind}" if names_node_or_pool else cap
    return QueuePosition(max(position, 1), cap, f"{where} is at {reached}", advice)


def position_awaiting_node(pool: str, ready: dispatching.ReadyNodes, position: int) -> QueuePosition:
    if not ready.number:
        return QueuePosition(position, None, f"pool {pool} has no ready node", "Add a node to it, or bring one back.")
    if not ready.caps:
        return JUST_GRANTED
    nodes = "the only ready node" if ready.number == 1 else f"each of the {ready.number:,} ready nodes"
    obstacle = f"{nodes} in pool {pool} is at {min(ready.caps) if len(ready.caps) == 1 else 'its limit'}"
    return QueuePosition(position, None, obstacle, "The line moves when a slot is freed, or a node joins the pool.")


def holders_of(ticket: Ticket, queue_position: QueuePosition) -> list[Holder]:
    scope = queue_position.cap.scope if queue_position.cap else SlotScope(Per.POOL, pool=ticket.pool)
    stages = [Stage.STARTING.value] if queue_position.cap and queue_position.cap.kind == LimitKind.STARTING else GRANTED
    grants = list(tickets().filter(within([scope]), source=ticket.source_id, stage__in=stages).order_by("id")[:1000])
    copies = Counter((grant.work, grant.node.name if grant.node else "") for grant in grants)
    return [Holder(work, node, count) for (work, node), count in copies.most_common(MOST_HOLDERS)]


def explain_gated_waits(waits: Iterable[WaitRecord]) -> None:
    """Rewrites the summary and advice of each wait at the gate, to name its place in line and its limit."""
    by_source: dict[int, list[WaitRecord]] = defaultdict(list)
    for wait in waits:
        if wait.reason == Reason.LIMIT and wait.derived and wait.ended_at is None:
            by_source[wait.source_id].append(wait)
    for held in by_source.values():
        explain_held(held[0].source, held)


def explain_held(source: Source, waits: list[WaitRecord]) -> None:
    waiting = Ticket.objects.filter(work__in={wait.work_id for wait in waits}, stage=Stage.WAITING)
    firsts = {(work, node): pk for work, node, pk in waiting.values_list("work", "node").annotate(Min("id"))}
    found = tickets().in_bulk([pk for wait in waits if (pk := firsts.get((wait.work_id, wait.node_id)))])
    positions = positions_in(source, list(found.values()))
    for wait in waits:
        if ticket := found.get(firsts.get((wait.work_id, wait.node_id))):
            explanation = positions[ticket.pk].explanation(wait.count)
            wait.summary = explanation.summary
            # `stuck_lines` has stored the advice of a wait that does not clear.
            if wait.verdict == Verdict.CLEARS and not wait.own_verdict:
                wait.advice = explanation.advice
            # Lists do not show holders, so those are loaded only on first use.
            wait.holders = cast(list[Holder], SimpleLazyObject(partial(holders_of, ticket, positions[ticket.pk])))
