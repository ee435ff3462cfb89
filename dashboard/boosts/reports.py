"""Stores the CPU boosts that agents report."""

from collections.abc import Sequence

from dashboard.boosts.models import Boost
from dashboard.common import live
from dashboard.facts import WorkKey
from dashboard.ledger.models import NodeRecord, Source
from dashboard.ledger.models.work import digest_of
from dashboard.ledger.transactions import write_transaction


def source_of(node_key: str) -> int | None:
    """Returns the id of the followed source that has this node. An import of the same cluster is ignored."""
    current = Source.objects.filter(frozen_at=None)
    followed = [source for source in current if source.followed]
    return NodeRecord.objects.filter(source__in=followed, key=node_key).values_list("source", flat=True).first()


def record(source_id: int, node_key: str, boosts: Sequence[Boost]) -> None:
    """Stores the boosts. Repeats are harmless, and a late report that a boost is active never undoes its end."""
    if not boosts:
        return
    for boost in boosts:
        boost.source_id, boost.node_key = source_id, node_key
        boost.work_digest = digest_of(WorkKey(boost.namespace, boost.job, boost.name))
    ended = {boost.key: boost for boost in boosts if boost.ended_at is not None}
    with write_transaction():
        Boost.objects.bulk_create(
            ended.values(), update_conflicts=True, unique_fields=["source", "key"], update_fields=["ended_at", "ending"]
        )
        Boost.objects.bulk_create([boost for boost in boosts if boost.ended_at is None], ignore_conflicts=True)
        live.publish("boosts")
