"""Carries out an operator's changes to limits and tickets, and logs each with its author."""

from dashboard.common import live
from dashboard.limits import dispatching
from dashboard.limits.models import GRANTED, Change, Limit, Stage, Ticket, TicketEnding
from dashboard.limits.slot_usage import SlotUsage
from dashboard.limits.transaction import GateTransaction, gate_transaction


def record(transaction: GateTransaction, author: str, text: str) -> None:
    Change.objects.create(source=transaction.source, time=transaction.now, author=author, text=text)
    live.publish("limits")


def described(limit: Limit, timeout: bool = False) -> str:
    return f"{limit} ({limit.mode}{f', start timeout {limit.start_timeout} s' if timeout else ''})"


def save_limit(limit: Limit, author: str) -> None:
    with gate_transaction(limit.source_id) as transaction:
        old = Limit.objects.filter(pk=limit.pk).first()
        limit.save()
        transaction.freed_everywhere = True
        if old is None:
            record(transaction, author, f"added the limit {described(limit)}")
        elif described(old, True) != described(limit, True):
            timeout = old.start_timeout != limit.start_timeout
            record(transaction, author, f"changed the limit {described(old, timeout)} to {described(limit, timeout)}")


def delete_limit(limit: Limit, author: str) -> None:
    with gate_transaction(limit.source_id) as transaction:
        limit.delete()
        transaction.freed_everywhere = True
        record(transaction, author, f"removed the limit {described(limit)}")


def free(seen: Ticket, author: str) -> bool:
    """Takes back a grant. The work itself is left alone."""
    with gate_transaction(seen.source_id) as transaction:
        ticket = transaction.open_tickets().filter(pk=seen.pk, stage__in=GRANTED).first()
        if ticket:
            transaction.close(ticket, TicketEnding.FREED)
            record(transaction, author, f"freed the slot of {ticket.work} ({ticket.allocation})")
        return ticket is not None


def let_through(seen: Ticket, author: str) -> bool:
    """Grants a waiter whatever the limits say. If the gate must choose its node, a ready one is still needed."""
    with gate_transaction(seen.source_id) as transaction:
        ticket = transaction.open_tickets().filter(pk=seen.pk, stage=Stage.WAITING).first()
        if ticket is None:
            return False
        usage, node = SlotUsage(transaction.source), ticket.node
        usage.survey([ticket])
        if usage.wants_node(ticket) and not dispatching.is_only_a_name(transaction.source, ticket.pool, usage.limits):
            node = next(iter(dispatching.least_busy(dispatching.ready_nodes(transaction.source, ticket.pool), 1)), None)
            if node is None:
                return False
        transaction.admit(ticket, node, usage)
        record(transaction, author, f"let {ticket.work} ({ticket.allocation}) through")
        return True
