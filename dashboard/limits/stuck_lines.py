"""Finds the waits at the gate that no holder's end will clear, and stores their verdicts.

This runs in the background, so that neither a request to the gate nor a page pays for it.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import msgspec
import numpy as np
from django.db.models import Max, Q, QuerySet

from dashboard.facts import SERVICE, Explanation, Reason, Verdict
from dashboard.ledger import autoscaling, verdicts
from dashboard.ledger.models import AllocationRecord, NodeRecord, Source, Tally, WaitRecord
from dashboard.ledger.timeline import AT_THE_GATE
from dashboard.limits import dispatching
from dashboard.limits.caps import Cap, SlotScope, scopes_of
from dashboard.limits.lines import Ids, lines_of
from dashboard.limits.models import ANY_WORK, GRANTED, Limit, LimitKind, Per, Stage, Ticket, TicketLabels
from dashboard.limits.slot_usage import SlotUsage
from dashboard.wording import counted

IS_SERVICE = Q(claim_json__contains=f'"kind":"{SERVICE}"')
IS_OVERDUE = Q(claim_json__contains='"overdue":true')


class Standstill(NamedTuple):
    """Says why the tickets in a line will not be granted."""

    verdict: Verdict
    advice: str
    only: frozenset[int] | None = None  # If this is set, it concerns only these tickets.
    relievable: bool = False  # A new node would end it.


MOVING = Standstill(Verdict.CLEARS, AT_THE_GATE.advice)


class LastingHolders:
    """Counts, for each scope, the slots that are held or wanted by work that is not sure to give them back."""

    def __init__(self, usage: SlotUsage) -> None:
        source = self.source = usage.source
        self.usage, self.lines = usage, dict[SlotScope, Ids]()
        divisions = {(Per.NODE.value, ANY_WORK), *((limit.per, limit.only) for limit in usage.limits)}
        self.services: Counter[SlotScope] = Counter()
        self.stuck: Counter[tuple[SlotScope, Verdict]] = Counter()
        self.waiting_services: dict[SlotScope, list[int]] = defaultdict(list)
        tickets = Ticket.objects.filter(source=source)
        grants = tickets.filter(stage__in=GRANTED)
        services = self.allocations(tickets.filter(stage__in=[Stage.WAITING, *GRANTED])).filter(IS_SERVICE)
        of_services = tickets.filter(closed_at=None, allocation__in=services.values("key")).order_by("id")
        for pk, stage, *labels in of_services.values_list("id", "stage", *TicketLabels._fields):
            for scope in scopes_of(TicketLabels(*labels), divisions):
                if stage == Stage.WAITING:
                    self.waiting_services[scope].append(pk)
                else:
                    self.services[scope] += 1
        for holder, verdict in self.stuck_grants(grants):
            self.stuck.update((scope, verdict) for scope in scopes_of(holder, divisions))

    def allocations(self, tickets: QuerySet[Ticket]) -> QuerySet[AllocationRecord]:
        return AllocationRecord.objects.filter(source=self.source, key__in=tickets.values("allocation"), ended_at=None)

    def stuck_grants(self, grants: QuerySet[Ticket]) -> Iterator[tuple[TicketLabels, Verdict]]:
        """Yields the labels and verdict of each holder that is no service, and is overdue or waits without clearing."""
        found: dict[object, Verdict]
        if self.source.gate.asks_per_allocation:
            doubtful = self.allocations(grants).exclude(IS_SERVICE).filter(IS_OVERDUE | ~Q(waiting_json=""))
            decode = msgspec.json.Decoder(Explanation).decode
            states = doubtful.values_list("key", "waiting_json")
            found = {key: decode(text).verdict if text else Verdict.UNKNOWN for key, text in states}
            column = "allocation"
        else:
            waits = WaitRecord.objects.filter(work__in=grants.values("work"), ended_at=None).order_by("-rank")
            found = {work: Verdict(verdict) for work, verdict in waits.values_list("work", "verdict")}
            column = "work"
        if found := {key: verdict for key, verdict in found.items() if verdict is not Verdict.CLEARS}:
            for key, *labels in grants.values_list(column, *TicketLabels._fields):
                if key in found:
                    yield TicketLabels(*labels), found[key]

    def behind_services(self, scope: SlotScope, services: int) -> frozenset[int]:
        """Returns the waiters of a scope that have at least this many services ahead of them."""
        if not self.lines:
            self.lines = lines_of(self.usage, self.waiting_services)
        line = self.lines[scope]
        is_service = np.isin(line, self.waiting_services[scope])
        return frozenset(line[np.cumsum(is_service) - is_service >= services].tolist())

    def standstills(self, cap: Cap) -> Iterator[Standstill]:
        if cap.max == 0:
            yield Standstill(Verdict.NEEDS_ACTION, "The node takes no work until it advertises a higher cap.")
        # A starting slot is given up at the latest after the start timeout.
        if cap.max == 0 or (cap.kind == LimitKind.STARTING and self.source.gate.sees_starts):
            return
        services, stuck = self.services[cap.scope], self.stuck[cap.scope, Verdict.NEEDS_ACTION]
        unsure, spare = self.stuck[cap.scope, Verdict.UNKNOWN], cap.max - services - stuck
        remedy = f"Raise the limit to {services + stuck + 1:,} or more"
        if services >= cap.max:
            advice = f"Services hold {counted(services, 'slot')}, and do not end by themselves. {remedy}, or stop one."
            yield Standstill(Verdict.NEEDS_ACTION, advice)
        elif spare <= 0:
            advice = f"{counted(stuck, 'holder is', 'holders are')} stuck, and no other will free a slot. {remedy}"
            yield Standstill(Verdict.NEEDS_ACTION, f"{advice}, or unblock or stop a holder.")
        elif len(self.waiting_services.get(cap.scope, ())) >= spare:
            advice = "Services in the line will take every slot that is freed, and keep it. Raise the limit."
            yield Standstill(Verdict.NEEDS_ACTION, advice, self.behind_services(cap.scope, spare))
        if 0 < spare <= unsure:
            advice = "Its holders wait themselves or have run for unusually long, so they are not sure to end."
            yield Standstill(Verdict.UNKNOWN, advice)


def pool_standstills(usage: SlotUsage, pool: str, limits: Collection[Limit]) -> Iterator[Standstill]:
    """Yields why the gate can choose no node of a pool, whatever ends there."""
    takers = dispatching.ready_nodes(usage.source, pool).exclude(max_active=0).exclude(max_starting=0)
    if not (takers.exists() or dispatching.is_only_a_name(usage.source, pool, limits)):
        advice = f"No node of pool {pool} takes work. Add a node to it, bring one back, or raise a cap of 0."
        yield Standstill(Verdict.NEEDS_ACTION, advice, relievable=True)


def stuck_waits(source: Source) -> dict[tuple[int, int | None], Standstill]:
    """Returns the standstill of each work and node whose last ticket has one."""
    usage = SlotUsage(source)
    holders = LastingHolders(usage)
    of_cap = cache(lambda cap: list(holders.standstills(cap)))
    of_pool = cache(lambda pool, limits: list(pool_standstills(usage, pool, limits)))
    line = Ticket.objects.filter(source=source, stage=Stage.WAITING)
    places = {TicketLabels(*labels) for labels in line.values_list(*usage.label_columns).distinct()}
    nodes = NodeRecord.objects.defer("shape_json", "notes_json").in_bulk({place.node for place in places if place.node})
    by_place: dict[TicketLabels, list[Standstill]] = {}
    for place in places:
        found = [each for cap in usage.caps(nodes.get(place.node), place) for each in of_cap(cap)]
        if source.gate.chooses_node and place.node is None and place.pool:
            found += of_pool(place.pool, usage.node_limits(place))
        if found:
            by_place[place] = sorted(found, key=lambda each: each.verdict is not Verdict.NEEDS_ACTION)
    stuck = {}
    for work, *labels, last in line.values_list("work", *usage.label_columns).annotate(Max("id")) if by_place else ():
        place = TicketLabels(*labels)
        if found := [each for each in by_place.get(place, ()) if each.only is None or last in each.only]:
            stuck[work, place.node] = found[0]
    return stuck


def review(source: Source) -> None:
    stuck = stuck_waits(source)
    within = autoscaling.pools_of(source) if stuck else {}

    def change(waits: list[WaitRecord]) -> None:
        for wait in waits:
            found = stuck.get((wait.work_id, wait.node_id), MOVING)
            verdicts.set_verdict(wait, found.verdict, within.get(wait.pool) if found.relievable else None, source.now)
            wait.advice = found.advice

    gated = WaitRecord.objects.filter(source=source, reason=Reason.LIMIT, ended_at=None, derived=True)
    marked = gated if stuck else gated.exclude(verdict=Verdict.CLEARS, own_verdict="")
    changing = []
    for pk, work, node, pool, since, *stored in marked.values_list(
        "id", "work", "node", "pool", "since", "verdict", "own_verdict", "advice"
    ):
        found = stuck.get((work, node), MOVING)
        expected = found.relievable and source.now < since + within.get(pool, 0)
        if stored != [*((Verdict.CLEARS, found.verdict) if expected else (found.verdict, "")), found.advice]:
            changing.append(pk)
    verdicts.restate(source, changing, change)


def review_all() -> None:
    for source in Source.objects.filter(pk__in=Tally.objects.filter(reason=Reason.LIMIT).values("source")):
        with suppress(Source.DoesNotExist):
            review(source)
