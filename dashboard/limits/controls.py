"""What an operator does. Each act takes effect in its own transaction, and is recorded with its author."""

from dashboard import live
from dashboard.limits import dispatching
from dashboard.limits.board import Board
from dashboard.limits.models import GRANTED, Change, Ending, Limit, Stage, Ticket
from dashboard.limits.turn import Turn, visiting


def record(turn: Turn, author: str, text: str) -> None:
    Change.objects.create(source=turn.source, time=turn.now, author=author, text=text)
    live.wake("limits")


def described(limit: Limit, timeout: bool = False) -> str:
    return f"{limit} ({limit.mode}{f', start timeout {limit.start_timeout} s' if timeout else ''})"


def save_limit(limit: Limit, author: str) -> None:
    with visiting(limit.source_id) as turn:
        old = Limit.objects.filter(pk=limit.pk).first()
        limit.save()
        turn.eased_everywhere = True
        if old is None:
            record(turn, author, f"added the limit {described(limit)}")
        elif described(old, True) != described(limit, True):
            timeout = old.start_timeout != limit.start_timeout
            record(turn, author, f"changed the limit {described(old, timeout)} to {described(limit, timeout)}")


def delete_limit(limit: Limit, author: str) -> None:
    with visiting(limit.source_id) as turn:
        limit.delete()
        turn.eased_everywhere = True
        record(turn, author, f"removed the limit {described(limit)}")


def free(seen: Ticket, author: str) -> bool:
    """Takes back a grant. The work itself is left alone."""
    with visiting(seen.source_id) as turn:
        ticket = turn.open_tickets().filter(pk=seen.pk, stage__in=GRANTED).first()
        if ticket:
            turn.close(ticket, Ending.FREED)
            record(turn, author, f"freed the slot of {ticket.work} ({ticket.allocation})")
        return ticket is not None


def let_through(seen: Ticket, author: str) -> bool:
    """Grants a waiter whatever the limits say. One that needs a node still needs a ready one."""
    with visiting(seen.source_id) as turn:
        ticket = turn.open_tickets().filter(pk=seen.pk, stage=Stage.WAITING).first()
        if ticket is None:
            return False
        board, node = Board(turn.source), ticket.node
        board.survey([ticket])
        if board.wants_node(ticket) and not dispatching.is_only_a_name(turn.source, ticket.pool, board.limits):
            node = next(iter(dispatching.least_busy(dispatching.ready_nodes(turn.source, ticket.pool), 1)), None)
            if node is None:
                return False
        turn.admit(ticket, node, board)
        record(turn, author, f"let {ticket.work} ({ticket.allocation}) through")
        return True
