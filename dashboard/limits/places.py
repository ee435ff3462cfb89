"""Where each waiter stands and who is in its way, worked out on reading."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple, cast

from django.db.models import Min
from django.utils.functional import SimpleLazyObject

from dashboard.explain.reasons import usual
from dashboard.facts import Explanation, Reason
from dashboard.ledger import reading
from dashboard.ledger.models import Source, Wait
from dashboard.ledger.models.waits import Holder
from dashboard.ledger.why import MOST_HOLDERS
from dashboard.limits.board import Board
from dashboard.limits.caps import Cap, Scope, within
from dashboard.limits.models import GRANTED, Kind, Per, Stage, Ticket
from dashboard.limits.turn import tickets
from dashboard.wording import counted

ANY_NODE = "any node"  # The line, in a pool, of those who wait to be given a node.


class Place(NamedTuple):
    position: int
    cap: Cap | None  # What it stands behind. None if that is no one cap.
    obstacle: str
    advice: str

    def words(self, copies: int = 1) -> Explanation:
        who = f"the first of {copies:,} copies is " if copies > 1 else ""
        return usual(Reason.LIMIT, f"{who}number {self.position:,} in line; {self.obstacle}", self.advice)


def places_of(source: Source, waiters: Sequence[Ticket]) -> dict[int, Place]:
    """A waiter that is behind several caps is given the longest of its lines."""
    board = Board(source)
    board.survey(waiters)
    full = {ticket.pk: board.full(ticket.node, ticket.pool) for ticket in waiters}
    scopes = {cap.scope for caps in full.values() for cap in caps}
    scopes |= {Scope(Per.POOL, pool=ticket.pool) for ticket in waiters if not full[ticket.pk]}
    lines = lines_of(source, scopes, max(full, default=0))
    places = {}
    for ticket in waiters:
        options = [behind(cap, ticket, board, bisect_right(lines[cap.scope], ticket.pk)) for cap in full[ticket.pk]]
        longest = max(options, key=lambda place: (place.position, -place.cap.max if place.cap else 0), default=None)
        position = bisect_right(lines[Scope(ANY_NODE, pool=ticket.pool)], ticket.pk)
        places[ticket.pk] = longest or for_a_node(ticket, board, position)
    return places


def lines_of(source: Source, scopes: set[Scope], last: int) -> dict[Scope, list[int]]:
    waiting = Ticket.objects.filter(within(scopes), source=source, stage=Stage.WAITING, pk__lte=last)
    lanes: dict[tuple[int | None, str], list[int]] = defaultdict(list)
    for pk, bound_for, pool in waiting.values_list("id", "node", "pool"):
        lanes[bound_for, pool].append(pk)
    lines: dict[Scope, list[int]] = defaultdict(list)
    for (node, pool), ids in lanes.items():
        for scope in scopes.intersection(Scope.of(per, node, pool) for per in Per):
            lines[scope] += ids
        if node is None:
            lines[Scope(ANY_NODE, pool=pool)] += ids
    for ids in lines.values():
        ids.sort()
    return lines


def behind(cap: Cap, ticket: Ticket, board: Board, position: int) -> Place:
    pool = f"pool {ticket.pool}" if ticket.pool else "work with no pool"
    where = {Per.NODE.value: f"node {ticket.node}", Per.POOL.value: pool}.get(cap.scope.per, board.source.name)
    used = board.used[cap.scope, cap.kind]
    event = "has started" if cap.kind == Kind.STARTING and board.source.traits.places_before_gate else "ends"
    advice = f"The line moves when one of the {counted(used, 'holder')} {event}."
    if used == 1:
        advice = f"The line moves when the holder {event}."
    if used > cap.max:
        advice = f"{counted(used, 'slot is', 'slots are')} taken. The line moves when fewer than {cap.max:,} are."
    if cap.max == 0:
        advice = "The node takes no work until it advertises a higher cap."
    names_the_place = cap.limit and (cap.limit.node or (cap.limit.pool and cap.scope.per == Per.POOL))
    reached = f"its limit of {cap.max:,} {cap.kind}" if names_the_place else cap
    return Place(max(position, 1), cap, f"{where} is at {reached}", advice)


def for_a_node(ticket: Ticket, board: Board, position: int) -> Place:
    position = max(position, 1)
    if not board.wants_node(ticket) or board.opening(ticket):
        return Place(position, None, "its turn has come", "")  # It was granted while this was being read.
    if ready := board.ready(ticket.pool):
        nodes = "the only ready node" if len(ready) == 1 else f"each of the {len(ready):,} ready nodes"
        caps = {str(cap) for node in ready for cap in board.full(node, ticket.pool)[:1]}
        obstacle = f"{nodes} in pool {ticket.pool} is at {caps.pop() if len(caps) == 1 else 'its limit'}"
        return Place(position, None, obstacle, "The line moves when a slot is freed, or a node joins the pool.")
    return Place(position, None, f"pool {ticket.pool} has no ready node", "Add a node to it, or bring one back.")


def holders_of(ticket: Ticket, place: Place) -> list[Holder]:
    scope = place.cap.scope if place.cap else Scope(Per.POOL, pool=ticket.pool)
    stages = [Stage.STARTING.value] if place.cap and place.cap.kind == Kind.STARTING else GRANTED
    grants = list(tickets().filter(within([scope]), source=ticket.source_id, stage__in=stages).order_by("id")[:1000])
    copies = Counter((grant.work, grant.node.name if grant.node else "") for grant in grants)
    return [Holder(work, node, count) for (work, node), count in copies.most_common(MOST_HOLDERS)]


def explained(waits: Iterable[Wait]) -> list[Wait]:
    """Gives waits their present words. For those at the gate, that is the place in line and the limit."""
    waits = reading.explained(waits)
    by_source: dict[int, list[Wait]] = defaultdict(list)
    for wait in waits:
        if wait.reason == Reason.LIMIT and wait.derived and wait.ended_at is None:
            by_source[wait.source_id].append(wait)
    for held in by_source.values():
        explain_held(held[0].source, held)
    return waits


def explain_held(source: Source, waits: list[Wait]) -> None:
    waiting = Ticket.objects.filter(work__in={wait.work_id for wait in waits}, stage=Stage.WAITING)
    firsts = {(work, node): pk for work, node, pk in waiting.values_list("work", "node").annotate(Min("id"))}
    found = tickets().in_bulk([pk for wait in waits if (pk := firsts.get((wait.work_id, wait.node_id)))])
    places = places_of(source, list(found.values()))
    for wait in waits:
        if ticket := found.get(firsts.get((wait.work_id, wait.node_id))):
            words = places[ticket.pk].words(wait.count)
            wait.summary, wait.advice = words.summary, words.advice
            # Lists do not show holders, and so never pay for them.
            wait.holders = cast(list[Holder], SimpleLazyObject(partial(holders_of, ticket, places[ticket.pk])))
