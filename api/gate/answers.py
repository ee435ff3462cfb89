"""Builds the answers that the gate gives a client about its ticket."""

import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from api.estimates import EstimateSerializer
from dashboard.estimates.queries import estimates_at_gate
from dashboard.estimates.queues import FRONT
from dashboard.ledger.models.waits import StartEstimate
from dashboard.limits import gate, queue_positions
from dashboard.limits.models import Stage, Ticket, TicketEnding
from dashboard.limits.queue_positions import QueuePosition


class Answer(NamedTuple):
    body: dict[str, Any]
    status: int


GIVEN_UP = Answer({"detail": "Its place in line was given up while it waited."}, 409)
JUST_JOINED = 0.5
ESTIMATE = EstimateSerializer()


def granted(ticket: Ticket) -> Answer:
    return Answer({"node": ticket.node.name if ticket.node else None}, 200)


def waiting(queue_position: QueuePosition, estimate: StartEstimate | None = None) -> Answer:
    body = {"position": queue_position.position, "summary": queue_position.explanation().summary}
    return Answer(body | {"estimate": ESTIMATE.to_representation(estimate)} if estimate else body, 202)


def busy(rough_position: int) -> Answer:
    summary = "Waiting for worker capacity: whywait is busy, and has not yet looked for a free slot."
    return Answer({"position": rough_position, "summary": summary}, 202)


def answers_for(tickets: Sequence[Ticket | None]) -> list[Answer]:
    waiters = [ticket for ticket in tickets if ticket and ticket.pk and ticket.stage == Stage.WAITING]
    found = queue_positions.positions_of(waiters)
    # A ticket that has only just joined the line, or is far back in it, has no estimate to look up.
    joined_by = time.time() - JUST_JOINED
    estimates = estimates_at_gate([t for t in waiters if t.asked_at < joined_by and found[t.pk].position <= FRONT])

    def answer(ticket: Ticket | None) -> Answer:
        if ticket is None or (
            ticket.granted_at is None and ticket.ending in (TicketEnding.RELEASED, TicketEnding.LAPSED)
        ):
            return GIVEN_UP
        if ticket.stage == Stage.WAITING:
            position = found[ticket.pk] if ticket.pk else queue_positions.position_when_full()
            return waiting(position, estimates.get(ticket.pk))
        return granted(ticket)

    return list(map(answer, tickets))


def acquire(source_id: int, asks: Sequence[gate.Ask]) -> list[tuple[Ticket, Answer]]:
    tickets = gate.acquire_all(source_id, asks)
    return list(zip(tickets, answers_for(tickets), strict=True))


def current_answers(ticket_ids: Sequence[int]) -> list[Answer]:
    """Reads the answers for requests that have been held open."""
    tickets = gate.collect(ticket_ids)
    return answers_for([tickets.get(pk) for pk in ticket_ids])


def interim_answers(source_id: int, asks: Sequence[gate.Ask]) -> list[tuple[Ticket | None, Answer]]:
    """Answers without writing, for asks that still wait for the write lock."""
    tickets = gate.open_tickets(source_id, [ask.allocation for ask in asks])
    # A grant that might lapse before its renewal is written is not confirmed, or two would be told of one slot.
    safe_after = time.time() + gate.RENEWAL_MARGIN
    sure = {name: t for name, t in tickets.items() if t.granted_at is None or (t.expires_at or math.inf) > safe_after}
    known = dict(zip(sure, answers_for(list(sure.values())), strict=True))
    unknown = busy(queue_positions.line_length(source_id) + 1)
    return [(tickets.get(ask.allocation), known.get(ask.allocation, unknown)) for ask in asks]
