"""Marks a node as busy in its scheduler while it has a lasting line at the gate, so that new work prefers others.

What a node should show is stored before the scheduler is told, so a crash between the two leaves no mark forgotten.
"""

import time

from django.db.models import Min, QuerySet

from dashboard.client.job_parts import BUSY_KEY, BUSY_VALUE
from dashboard.common import live
from dashboard.facts import GONE
from dashboard.ledger.bulk import Table
from dashboard.ledger.models import HoldRecord, NodeRecord
from dashboard.ledger.transactions import write_transaction
from dashboard.sources.base import Refused, Unreachable
from dashboard.steering.models import Line, Steering

MARK = f"meta.{BUSY_KEY}"
LEASE = 60  # A worker claims a source for this many seconds, so that only one steers it at a time.
PASS_FOR = 20  # After this many seconds, well within its lease, a pass leaves the remaining nodes to the next.
RETRY_AFTER = 15
COMPARE_EVERY = 60
SHOWS_WITHIN = 30  # A mark takes some seconds to reach Nomad's servers, and from them the ledger.


def steer_all(now: float) -> None:
    for steering in Steering.objects.filter(resume_at__lte=now).select_related("source"):
        source, row = steering.source, Steering.objects.filter(pk=steering.pk)
        if source.stale or not source.followed or not has_work(steering, now):
            continue
        if not row.filter(resume_at__lte=now).update(resume_at=now + LEASE):
            continue
        resume_at, problem = 0.0, ""
        try:
            decide_marks(steering, now)
            send_marks(steering, now)
        except Refused as error:
            resume_at, problem = now + RETRY_AFTER, str(error)
        finally:
            row.update(resume_at=resume_at, problem=problem)


def lines_of(steering: Steering) -> QuerySet[Line]:
    return Line.objects.filter(node__source=steering.source_id)


def holds_of(steering: Steering) -> QuerySet[HoldRecord]:
    return HoldRecord.objects.filter(source=steering.source_id, ended_at=None, node__isnull=False)


def has_work(steering: Steering, now: float) -> bool:
    if lines_of(steering).exists():
        return True
    return steering.enabled and (now >= steering.compared_at + COMPARE_EVERY or holds_of(steering).exists())


def decide_marks(steering: Steering, now: float) -> None:
    """Stores which nodes should be marked. Now and then it also compares that with the marks that nodes show."""
    lines_of(steering).filter(node__state=GONE).delete()
    table = Table(Line, fixed=("node_id",))
    lines = {line.node_id: line for line in table.track(lines_of(steering))}
    holds = holds_of(steering).exclude(node__state=GONE).values_list("node").annotate(Min("since"))
    oldest: dict[int, float] = dict(holds) if steering.enabled else {}
    comparing = steering.enabled and now >= steering.compared_at + COMPARE_EVERY
    shown = shown_busy(steering) if comparing else set()
    for node in (oldest.keys() | shown) - lines.keys():
        # A mark that whywait has no record of stays only if the node has a line.
        lines[node] = table.add(Line(node_id=node, busy=node in shown, emptied_at=0))
    for node, line in lines.items():
        if comparing and line.told and line.busy != (node in shown) and now > line.tried_at + SHOWS_WITHIN:
            line.told = False
        if node in oldest:
            line.since, line.emptied_at = line.since or oldest[node], None
        elif line.emptied_at is None:
            line.since, line.emptied_at = None, now
        if (busy := should_be_busy(steering, line, now)) != line.busy:
            line.busy, line.told, line.tried_at = busy, False, 0
    with write_transaction():
        table.save()
        lines_of(steering).filter(since=None, busy=False, told=True).delete()
        if comparing:
            Steering.objects.filter(pk=steering.pk).update(compared_at=now)


def should_be_busy(steering: Steering, line: Line, now: float) -> bool:
    if not steering.enabled:
        return False
    if line.since is not None:
        return line.busy or now - line.since >= steering.mark_after
    return line.busy and now - (line.emptied_at or 0) < steering.clear_after


def shown_busy(steering: Steering) -> set[int]:
    """Returns the ids of the nodes that carry the mark, as far as the ledger knows."""
    nodes = NodeRecord.objects.filter(source=steering.source_id, shape_json__contains=MARK).exclude(state=GONE)
    return {node.pk for node in nodes if node.shape.attributes.get(MARK) == BUSY_VALUE}


def send_marks(steering: Steering, now: float) -> None:
    """Sends the scheduler the changes of marks that it has not accepted yet."""
    source, deadline = steering.source, time.monotonic() + PASS_FOR
    mark_busy, token = source.connector.mark_busy, steering.token
    untold = lines_of(steering).filter(told=False, tried_at__lte=now - RETRY_AFTER)
    for pk, node_key, busy in untold.order_by("tried_at").values_list("pk", "node__key", "busy"):
        if mark_busy is None or time.monotonic() > deadline:
            return
        row = Line.objects.filter(pk=pk)
        try:
            mark_busy(source.settings, token, node_key, busy)
        except Unreachable as error:
            row.update(tried_at=now, problem=str(error))
        except Refused as error:
            row.update(problem=str(error))
            raise
        else:
            row.update(tried_at=now, told=True, problem="")
        finally:
            live.publish("limits")
