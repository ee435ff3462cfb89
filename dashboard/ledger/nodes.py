"""Writes nodes for the ledger's writer, which holds the source's lock."""

from collections.abc import Collection, Sequence

from dashboard import facts
from dashboard.ledger import bulk, node_history, tallies
from dashboard.ledger.models import AllocationRecord, NodeChange, NodeRecord, Source, WaitRecord

HEARD_WITHIN = 3600  # A report that changes nothing else rewrites the node's row only this often.


def ensure_nodes(source: Source, keys: Collection[str]) -> dict[str, tuple[int, str, str | None]]:
    """Returns each node's id, pool and `earlier_json` by key. An unknown node is created, and named by its key."""

    def find(wanted: Collection[str]) -> dict[str, tuple[int, str, str | None]]:
        rows = NodeRecord.objects.filter(source=source, key__in=wanted).values_list("key", "id", "pool", "earlier_json")
        return {row[0]: row[1:] for row in rows}

    found = find(keys) if keys else {}
    missing = sorted(set(keys) - found.keys())
    bulk.insert(NodeRecord, [NodeRecord(source_id=source.pk, key=key, name=key) for key in missing])
    return found | find(missing) if missing else found


def write_nodes(source: Source, node_facts: Sequence[facts.Node]) -> list[NodeRecord]:
    """Stores the facts, and returns the nodes that changed."""
    if not node_facts:
        return []
    keys = {fact.key for fact in node_facts}
    ensure_nodes(source, keys)
    table = bulk.Table(NodeRecord, fixed=("source_id", "key", "starting", "held", "running"))
    nodes = {node.key: node for node in table.track(NodeRecord.objects.filter(source=source, key__in=keys))}
    pools = {key: (node.pool, node.earlier_json) for key, node in nodes.items()}
    changes = []
    for fact in node_facts:
        node = nodes[fact.key]
        before = table.values(node)
        if node.state != fact.state:
            changes.append(NodeChange(node_id=node.pk, time=fact.time, state=fact.state))
        if fact.booted_at and node.stated_at is not None and fact.booted_at > (node.booted_at or node.stated_at):
            changes.append(NodeChange(node_id=node.pk, time=fact.booted_at, state=node_history.RESTARTED))
        node_history.note(node, fact)
        node.name, node.pool, node.state = fact.name, fact.pool, fact.state
        node.shape_json, node.notes_json = bulk.encoded(fact.shape), bulk.encoded(fact.notes)
        node.max_starting, node.max_active = fact.max_starting, fact.max_active
        node.booted_at = fact.booted_at or node.booted_at
        if node.stated_at is None or table.values(node) != before:
            node.stated_at = fact.time
        if source.pushed and fact.time > (node.heard_at or 0) + HEARD_WITHIN:
            node.heard_at = fact.time
    bulk.insert(NodeChange, changes)
    changed = table.save()
    move_to_pools(source, [node for node in changed if (node.pool, node.earlier_json) != pools[node.key]])
    return changed


def move_to_pools(source: Source, nodes: Sequence[NodeRecord]) -> None:
    """Gives the nodes' waits and samples the pool of their time, which may be reported after they were."""
    pools = {node.pk: (node_history.setups_in(node.earlier_json), node.pool) for node in nodes}
    table = bulk.Table(WaitRecord, fixed=("source_id", "work_id"))
    waits = table.track(WaitRecord.objects.filter(node__in=pools, derived=True))
    before = tallies.of_waits(waits)
    for wait in waits:
        pool = node_history.pool_of_wait(*pools[wait.node_id or 0], wait.ended_at)
        wait.pool, wait.sampled = pool, wait.sampled and pool == wait.pool
    table.save()
    tallies.adjust_waits(source, before, tallies.of_waits(waits))
    AllocationRecord.objects.filter(node__in=pools, sampled=True).update(sampled=False)
