"""Carries out an operator's changes to limits and tickets, and logs each with its author."""

import time
from collections.abc import Iterable

from dashboard.common import live
from dashboard.limits import dispatching
from dashboard.limits.models import GRANTED, Change, Limit, Order, Stage, Ticket, TicketEnding
from dashboard.limits.slot_usage import SlotUsage
from dashboard.limits.transaction import LEASE, gate_transaction


def record(source_id: int, author: str, text: str) -> None:
    Change.objects.create(source_id=source_id, time=time.time(), author=author, text=text)
    live.publish("limits")


def described(limit: Limit, timeout: bool = False) -> str:
    order = "" if limit.order == Order.OLDEST else f", order {limit.order}"
    return f"{limit} ({limit.mode}{order}{f', start timeout {limit.start_timeout} s' if timeout else ''})"


def save_limit(limit: Limit, author: str) -> None:
    with gate_transaction(limit.source_id) as transaction:
        write_limit(limit, author)
        transaction.follow_limits()


def delete_limit(limit: Limit, author: str) -> None:
    with gate_transaction(limit.source_id) as transaction:
        erase_limit(limit, author)
        transaction.follow_limits()


def write_limit(limit: Limit, author: str) -> None:
    """Saves a limit and grants nothing. After several changes, the caller calls `grant_under_new_limits` once."""
    old = Limit.objects.filter(pk=limit.pk).first()
    limit.save()
    if old is None:
        record(limit.source_id, author, f"added the limit {described(limit)}")
    elif described(old, True) != described(limit, True):
        timeout = old.start_timeout != limit.start_timeout
        record(limit.source_id, author, f"changed the limit {described(old, timeout)} to {described(limit, timeout)}")


def erase_limit(limit: Limit, author: str) -> None:
    """Deletes a limit and, like `write_limit`, grants nothing."""
    limit.delete()
    record(limit.source_id, author, f"removed the limit {described(limit)}")


def grant_under_new_limits(source_ids: Iterable[int]) -> None:
    for source_id in sorted(source_ids):
        with gate_transaction(source_id) as transaction:
            transaction.follow_limits()


def free(seen: Ticket, author: str) -> bool:
    """Takes back a grant. The work itself is left alone, and gets no slot by renewing."""
    with gate_transaction(seen.source_id) as transaction:
        ticket = transaction.open_tickets().filter(pk=seen.pk, stage__in=GRANTED).first()
        if ticket:
            transaction.close(ticket, TicketEnding.FREED)
            ticket.freed_until = transaction.now + (ticket.ttl or LEASE)
            record(seen.source_id, author, f"freed the slot of {ticket.work} ({ticket.allocation})")
        return ticket is not None


def remove_waiter(seen: Ticket, author: str) -> bool:
    """Gives up a waiter's place, as its own release would. A client that is still alive may ask for a new one."""
    with gate_transaction(seen.source_id) as transaction:
        ticket = transaction.open_tickets().filter(pk=seen.pk, stage=Stage.WAITING).first()
        if ticket:
            transaction.close(ticket, TicketEnding.RELEASED)
            record(seen.source_id, author, f"removed {ticket.work} ({ticket.allocation}) from the line")
        return ticket is not None


def let_through(seen: Ticket, author: str) -> bool:
    """Grants a waiter whatever the limits say. If the gate must choose its node, a ready one is still needed."""
    with gate_transaction(seen.source_id) as transaction:
        ticket = transaction.open_tickets().filter(pk=seen.pk, stage=Stage.WAITING).first()
        if ticket is None:
            return False
        usage, node = SlotUsage(transaction.source), ticket.node
        usage.survey([ticket])
        if usage.wants_node(ticket) and not dispatching.is_only_a_name(
            transaction.source, ticket.pool, usage.node_limits(ticket)
        ):
            node = next(iter(dispatching.least_busy(dispatching.ready_nodes(transaction.source, ticket.pool), 1)), None)
            if node is None:
                return False
        transaction.admit(ticket, node, usage)
        record(seen.source_id, author, f"let {ticket.work} ({ticket.allocation}) through")
        return True
