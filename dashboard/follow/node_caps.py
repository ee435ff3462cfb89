"""Lets an operator change the cap that a pushed node has advertised."""

from dashboard import ingest
from dashboard.ledger import sources
from dashboard.ledger.models import NodeRecord
from dashboard.limits.operator_actions import record
from dashboard.transitions import nodes


def set_cap(node: NodeRecord, kind: str, most: int | None, author: str) -> None:
    """Sets the cap, or lifts it if `most` is None. It holds until the node reports a cap again."""
    with sources.locked(node.source_id) as source:
        ingest.store(source, nodes.overrule_cap(source, node.key, kind, most))
        text = f"removed node {node}'s own cap on {kind}"
        record(source.pk, author, text if most is None else f"set node {node}'s own cap to {most:,} {kind}")
