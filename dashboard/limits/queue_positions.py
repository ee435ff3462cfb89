"""Works out, when a waiting ticket is read, its position in line and which work is in its way."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple, cast

from django.db.models import Min
from django.utils.functional import SimpleLazyObject

from dashboard.explain.reasons import usual
from dashboard.facts import Explanation, Reason, Verdict
from dashboard.ledger.models import Source, WaitRecord
from dashboard.ledger.models.waits import Holder
from dashboard.ledger.wait_details import MOST_HOLDERS
from dashboard.limits import dispatching, models
from dashboard.limits.caps import ANY_NODE, Cap, SlotScope, within
from dashboard.limits.lines import lines_of, position_in
from dashboard.limits.models import HOLDING, LimitKind, Order, Per, Stage, Ticket
from dashboard.limits.slot_usage import SlotUsage
from dashboard.limits.transaction import tickets
from dashboard.wording import clock_time, counted


class QueuePosition(NamedTuple):
    position: int
    cap: Cap | None  # The ticket waits for this cap. It is None if no single cap is the cause.
    obstacle: str
    advice: str
    order: str = ""  # This says who goes first, unless the oldest does.

    def explanation(self, copies: int = 1) -> Explanation:
        who = f"the first of {copies:,} copies is " if copies > 1 else ""
        order = f" ({self.order})" if self.order else ""
        return usual(Reason.LIMIT, f"{who}number {self.position:,} in line{order}; {self.obstacle}", self.advice)


# This stands for a ticket that was granted while the line was being read.
JUST_GRANTED = QueuePosition(1, None, "its turn has come", "")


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
    full = {ticket.pk: usage.full(ticket.node, ticket) for ticket in waiters}
    choices = {t.pk: (t.pool, usage.node_limits(t)) for t in waiters if not full[t.pk] and usage.wants_node(t)}
    ready = {choice: dispatching.describe_ready_nodes(source, *choice) for choice in set(choices.values())}
    scopes = {cap.scope for caps in full.values() for cap in caps}
    lines = lines_of(usage, scopes | {SlotScope(ANY_NODE, pool=pool) for pool, _ in ready})
    positions = {}
    for ticket in waiters:
        options = [
            position_behind_cap(cap, ticket, usage, position_in(lines[cap.scope], ticket)) for cap in full[ticket.pk]
        ]
        if options:
            found = max(options, key=lambda line: (line.position, -line.cap.max if line.cap else 0))
        elif ticket.pk in choices:
            position = position_in(lines[SlotScope(ANY_NODE, pool=ticket.pool)], ticket)
            found = position_awaiting_node(ticket.pool, ready[choices[ticket.pk]], position)
        else:
            found = JUST_GRANTED
        positions[ticket.pk] = found._replace(order=order_of(ticket, usage)) if usage.ordered else found
    return positions


def order_of(ticket: Ticket, usage: SlotUsage) -> str:
    """Names the order that has the last word on the ticket, unless that is `oldest`."""
    limits = [cap.limit for cap in usage.caps(ticket.node, ticket) if cap.limit]
    of_any_node = usage.node_limits(ticket) if usage.wants_node(ticket) else ()
    if any(limit.compares_namespaces for limit in limits) or any(limit.order == Order.FAIR for limit in of_any_node):
        return "the namespace with the fewest slots goes first"
    by_priority = any(limit.order != Order.OLDEST for limit in (*limits, *of_any_node))
    return f"the highest priority goes first, and it has {ticket.priority}" if by_priority else ""


def position_behind_cap(cap: Cap, ticket: Ticket, usage: SlotUsage, position: int) -> QueuePosition:
    used = usage.used[cap.scope, cap.kind]
    event = "started" if cap.kind == LimitKind.STARTING and usage.source.gate.sees_starts else "ended"
    one = "has started" if event == "started" else "ends"
    advice = f"The line moves when one of the {counted(used, 'holder')} {one}."
    if used == 1:
        advice = f"The line moves when the holder {one}."
    if used > cap.max:
        needed = "all" if cap.max == 1 else f"{used - cap.max + 1:,}"
        advice = f"{used:,} hold a slot, which is over the limit. The line moves when {needed} of them have {event}."
    if cap.max == 0:
        advice = "The node takes no work until it advertises a higher cap."
    return QueuePosition(position, cap, obstacle_of(cap, ticket, usage.source), advice)


def obstacle_of(cap: Cap, ticket: Ticket, source: Source) -> str:
    """Says which cap is reached. It names no namespace or job but the ticket's own."""
    limit, size = cap.limit, f"{cap.max:,} {cap.kind}"
    if limit is None:
        return f"node {ticket.node} is at {cap}"
    work = limit.describe_work(with_patterns=False)
    in_pool = f" in pool {limit.pool}" if limit.pool else ""
    if limit.per == Per.SOURCE:
        return f"work in {source.name} has reached whywait's limit of {size}{work or ' in all'}"
    if limit.per == Per.JOB:
        return f"job {ticket.job} is at its limit of {size}{in_pool}"
    if limit.per == Per.NAMESPACE:
        return f"namespace {ticket.namespace} is at its limit of {size}{in_pool}{work if limit.job else ''}"
    where = (
        f"node {ticket.node}"
        if limit.per == Per.NODE
        else f"pool {ticket.pool}"
        if ticket.pool
        else "work with no pool"
    )
    names_it = limit.node or (limit.pool and limit.per == Per.POOL)
    return f"{where} is at its limit of {size}{work}" if names_it else f"{where} is at {cap}"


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
    stages = HOLDING[queue_position.cap.kind if queue_position.cap else LimitKind.ACTIVE]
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
    # Copies may have asked with different priorities, and the highest is then read last.
    oldest = waiting.values_list("work", "node", "priority").annotate(Min("id")).order_by("priority")
    by_priority = defaultdict(list)
    for work, node, _, pk in oldest:
        by_priority[work, node].append(pk)
    firsts = {key: {min(ids), ids[-1]} for key, ids in by_priority.items()}
    found = tickets().in_bulk([pk for wait in waits for pk in firsts.get((wait.work_id, wait.node_id), ())])
    positions = positions_in(source, list(found.values()))
    for wait in waits:
        copies = [found[pk] for pk in sorted(firsts.get((wait.work_id, wait.node_id), ())) if pk in found]
        if ticket := min(copies, key=lambda ticket: positions[ticket.pk].position, default=None):
            explanation = positions[ticket.pk].explanation(wait.count)
            wait.summary = explanation.summary
            # `stuck_lines` has stored the advice of a wait that does not clear.
            if wait.verdict == Verdict.CLEARS and not wait.own_verdict:
                wait.advice = explanation.advice
            if ticket.gives_up_at:
                wait.advice += f" At {clock_time(ticket.gives_up_at)} it stops waiting, and starts without a slot."
            # Lists do not show holders, so those are loaded only on first use.
            wait.holders = cast(list[Holder], SimpleLazyObject(partial(holders_of, ticket, positions[ticket.pk])))
