"""Stores pushed `node.seen` events and works out each node's outages. The caller holds the source's lock."""

import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from operator import attrgetter

import msgspec
from django.db.models import OuterRef, Q, Subquery

from dashboard import facts
from dashboard.facts import WorkKey
from dashboard.ledger import bulk
from dashboard.ledger.models import AllocationRecord, Source
from dashboard.sources.pushed import nodes
from dashboard.sources.pushed.events import NodeSeen
from dashboard.sources.pushed.nodes import DOWN, NodeStatus, Outage
from dashboard.transitions.models import PushedNode, Sighting


def record_sightings(source: Source, sightings: Sequence[NodeSeen]) -> list[facts.Node]:
    """Updates each node's status, and returns a fact for each state that it passed through, the current one last."""
    table = bulk.Table(PushedNode, fixed=("source_id", "node"))
    stored = PushedNode.objects.filter(source=source, node__in={seen.node for seen in sightings})
    records = {record.node: record for record in table.track(stored)}
    by_node: dict[str, list[NodeSeen]] = defaultdict(list)
    for seen in sorted(sightings, key=attrgetter("time")):
        by_node[seen.node].append(seen)
    node_facts: list[facts.Node] = []
    for node, of_node in by_node.items():
        record = records.get(node) or table.add(PushedNode(source_id=source.pk, node=node, standing_json="{}"))
        status, by_time = msgspec.json.decode(record.standing_json, type=NodeStatus), {}
        for seen in of_node:
            status.update(seen)
            by_time[status.seen_at] = status.fact(node)
        node_facts += by_time.values()
        record.seen_at, record.standing_json = status.seen_at, bulk.encoded(status)
    table.save()
    return node_facts


def overrule_cap(source: Source, node: str, kind: str, most: int | None) -> list[facts.Node]:
    """Replaces one of a node's caps. Unlike a sighting, this does not count as news of the node."""
    record = PushedNode.objects.filter(source=source, node=node).first()
    if record is None:
        return []
    status = msgspec.json.decode(record.standing_json, type=NodeStatus)
    setattr(status, f"max_{kind}", (time.time(), most))
    record.standing_json = bulk.encoded(status)
    record.save(update_fields=["standing_json"])
    return [status.fact(node)]


def record_outages(source: Source, sightings: Sequence[NodeSeen]) -> set[WorkKey]:
    """Stores the sightings, and returns the works that had an allocation on a node whose outages have changed."""
    names = {seen.node for seen in sightings}
    before = outages(source, names)
    bulk.execute(
        f'INSERT INTO {Sighting._meta.db_table} (source_id, node, down, "time") VALUES (%s, %s, %s, %s) '
        "ON CONFLICT DO NOTHING",
        [(source.pk, seen.node, seen.state == DOWN, seen.time) for seen in sightings],
    )
    after = outages(source, names)
    differing = {node: set(before.get(node, ())) ^ set(spans) for node, spans in after.items()}
    changed = {node: min(spans).since for node, spans in differing.items() if spans}
    if not changed:
        return set()
    affected = AllocationRecord.objects.filter(node__source=source, node__key__in=changed)
    affected = affected.filter(Q(ended_at=None) | Q(ended_at__gte=min(changed.values())))
    return {WorkKey(*names) for names in affected.values_list("work__namespace", "work__job", "work__name")}


def outages(source: Source, names: Collection[str]) -> dict[str, list[Outage]]:
    if not names:
        return {}
    # `down=True` is written in SQL as the bare column, which SQLite does not look up in an index.
    seen = Sighting.objects.filter(source=source)
    later = seen.filter(node=OuterRef("node"), down__in=[False], time__gt=OuterRef("time")).order_by("time")
    downs = seen.filter(node__in=names, down__in=[True]).annotate(until=Subquery(later.values("time")[:1]))
    by_node = defaultdict(list)
    for node, since, until in downs.values_list("node", "time", "until"):
        by_node[node].append((since, until))
    return {node: nodes.outages(spans) for node, spans in by_node.items()}
