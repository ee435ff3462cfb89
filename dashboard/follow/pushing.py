"""Takes the events of one request, in one transaction."""

import time
from collections import defaultdict

from dashboard import ingest, live
from dashboard.facts import WorkKey
from dashboard.ledger import sources
from dashboard.ledger.bulk import batches
from dashboard.ledger.models import Source
from dashboard.sources.pushed.events import Push, WorkEvent
from dashboard.transitions import nodes, works


def take(source_id: int, push: Push, *, heard: bool = True) -> None:
    """Events that whywait presumed were not `heard`, and do not keep the source live."""
    by_work: dict[WorkKey, list[WorkEvent]] = defaultdict(list)
    for event in push.works:
        by_work[event.work].append(event)
    with sources.locked(source_id) as source:
        upset: set[WorkKey] = set()
        if push.nodes:
            ingest.store(source, nodes.hear(source, push.nodes))
            upset = nodes.note_outages(source, push.nodes)
        logs = push.logs if source.keep_logs else {}
        for some in batches([*by_work, *sorted(upset - by_work.keys())]):
            if stated := works.hear(source, {work: by_work[work] for work in some}, logs, upset):
                ingest.store(source, stated)
        if heard:
            if source.stale or source.last_heard_at is None:
                live.wake("ledger")
            Source.objects.filter(pk=source_id).update(last_heard_at=time.time())
