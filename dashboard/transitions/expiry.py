"""An event is kept for as long as the ledger keeps something that was derived from it."""

from collections.abc import Iterator
from typing import Any

from django.db.models import Exists, F, OuterRef, Q, QuerySet, Subquery
from django.db.models.functions import Coalesce

from dashboard.ledger.expiry import KEEP_HISTORY
from dashboard.ledger.models import Allocation, Node, Wait
from dashboard.transitions.models import Bookmark, NodeRecord, Sighting, Transition

DAY = 86_400


def expired(now: float) -> Iterator[tuple[str, QuerySet[Any]]]:
    cutoff = now - KEEP_HISTORY
    kept = Q(ended_at=None) | Q(ended_at__gte=cutoff)
    of_work = Wait.objects.filter(kept, work__source=OuterRef("source"), work__digest=OuterRef("work"))
    old = Transition.objects.filter(~Exists(of_work.filter(waiting_since__lte=OuterRef("time"))), time__lt=cutoff)
    # Statements of a queue go first: without the placements that emptied it, it would fill again.
    yield "pushed work events", old.filter(key="")
    allocation = Allocation.objects.filter(kept, source=OuterRef("source"), key=OuterRef("key"))
    yield "pushed allocation events", old.filter(~Exists(allocation)).exclude(key="")
    events = Transition.objects.filter(source=OuterRef("source"), work=OuterRef("work"))
    yield "bookmarks of pushed work", Bookmark.objects.filter(~Exists(events), until__lt=cutoff)

    forgotten = ~Exists(Node.objects.filter(source=OuterRef("source"), key=OuterRef("node")))
    yield "repeated node sightings", repeated_sightings().filter(time__lt=now - DAY)
    later = Sighting.objects.filter(source=OuterRef("source"), node=OuterRef("node"), time__gt=OuterRef("time"))
    over = Exists(later.filter(down__in=[False], time__lt=cutoff))
    yield "node sightings", Sighting.objects.filter(over | forgotten, time__lt=cutoff)
    yield "records of pushed nodes", NodeRecord.objects.filter(forgotten, seen_at__lt=cutoff)


def repeated_sightings() -> QuerySet[Sighting]:
    """Heartbeats: those that say what the one before said, except each node's last."""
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
