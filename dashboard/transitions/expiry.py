"""Selects expired pushed events. An event is kept for as long as the ledger keeps something derived from it.

Quiet nodes are chosen here and not by the ledger, because only a node's record knows when it was last heard of.
"""

from collections.abc import Iterator
from typing import Any

from django.db.models import Exists, F, OuterRef, Q, QuerySet, Subquery, Window
from django.db.models.functions import Coalesce, RowNumber

from dashboard.facts import GONE
from dashboard.ledger.expiry import KEEP_HISTORY, unused
from dashboard.ledger.models import AllocationRecord, NodeRecord, Source, WaitRecord
from dashboard.sources.pushed.nodes import DOWN
from dashboard.transitions.models import Bookmark, PushedNode, Sighting, Transition

DAY = 86_400
QUIET_NODES_PER_POOL, QUIET_NODES_PER_SOURCE = 100, 5000


def expired(now: float) -> Iterator[tuple[str, QuerySet[Any]]]:
    cutoff = now - KEEP_HISTORY
    kept = Q(ended_at=None) | Q(ended_at__gte=cutoff)
    of_work = WaitRecord.objects.filter(kept, work__source=OuterRef("source"), work__digest=OuterRef("work"))
    old = Transition.objects.filter(~Exists(of_work.filter(waiting_since__lte=OuterRef("time"))), time__lt=cutoff)
    # Queue events are deleted first. If they outlived the placements that emptied the queue, it would fill again.
    yield "pushed work events", old.filter(key="")
    allocation = AllocationRecord.objects.filter(kept, source=OuterRef("source"), key=OuterRef("key"))
    yield "pushed allocation events", old.filter(~Exists(allocation)).exclude(key="")
    events = Transition.objects.filter(source=OuterRef("source"), work=OuterRef("work"))
    yield "bookmarks of pushed work", Bookmark.objects.filter(~Exists(events), until__lt=cutoff)

    for source in Source.objects.all():
        if source.pushed:
            yield "nodes", surplus_quiet_nodes(source, cutoff)
    forgotten = ~Exists(NodeRecord.objects.filter(source=OuterRef("source"), key=OuterRef("node")))
    yield "repeated node sightings", repeated_sightings().filter(time__lt=now - DAY)
    later = Sighting.objects.filter(source=OuterRef("source"), node=OuterRef("node"), time__gt=OuterRef("time"))
    over = Exists(later.filter(down__in=[False], time__lt=cutoff))
    yield "node sightings", Sighting.objects.filter(over | forgotten, time__lt=cutoff)
    yield "records of pushed nodes", PushedNode.objects.filter(forgotten, seen_at__lt=cutoff)


def surplus_quiet_nodes(source: Source, cutoff: float) -> QuerySet[NodeRecord]:
    """Returns the nodes that have been neither heard of nor used since the cutoff, except the first few of each pool.

    A runner that has vanished looks just like a lasting node that was announced once, whose sender still relies on its
    pool and caps. Lasting nodes are few and come early, so keeping the earliest means that no later runner evicts one.
    """
    heard = PushedNode.objects.filter(source=source, node=OuterRef("key"), seen_at__gte=cutoff)
    silent = NodeRecord.objects.filter(~Exists(heard), source=source, stated_at__lt=cutoff).exclude(
        state__in=[DOWN, GONE]
    )
    quiet = unused(silent, cutoff)
    ranked = quiet.alias(uncapped=Q(max_starting=None, max_active=None)).order_by("uncapped", "pk")
    ranked = ranked.alias(place=Window(RowNumber(), partition_by="pool", order_by=["uncapped", "pk"]))
    kept = ranked.filter(place__lte=QUIET_NODES_PER_POOL).values_list("pk", flat=True)[:QUIET_NODES_PER_SOURCE]
    return quiet.exclude(pk__in=list(kept))


def repeated_sightings() -> QuerySet[Sighting]:
    """Selects the heartbeats that only repeat the state of the one before, except each node's last."""
    of_node = Sighting.objects.filter(source=OuterRef("source"), node=OuterRef("node"))

    def latest(**which: Any) -> Coalesce:
        return Coalesce(Subquery(of_node.filter(**which).order_by("-time").values("time")[:1]), 0.0)

    return Sighting.objects.alias(
        last_up=latest(down__in=[False], time__lt=OuterRef("time")),
        last_down=latest(down__in=[True], time__lt=OuterRef("time")),
    ).filter(
        Q(down=True, last_down__gte=F("last_up"), last_down__gt=0) | Q(down=False, last_up__gt=F("last_down")),
        Exists(of_node.filter(down__in=[False, True], time__gt=OuterRef("time"))),
    )
