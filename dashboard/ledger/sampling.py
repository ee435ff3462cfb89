"""Returns the allocations and waits that have changed since `dashboard.delays` last measured them."""

from typing import Any

from dashboard.facts import Reason
from dashboard.ledger import bulk
from dashboard.ledger.models import AllocationRecord, Source, Tally, WaitRecord

BATCH_BESIDE_GATE = 100


def batch_size() -> int:
    """Measuring a row writes about ten others under the lock, so batches are small while anybody waits at a gate."""
    return BATCH_BESIDE_GATE if Tally.objects.filter(reason=Reason.LIMIT).exists() else bulk.BATCH


def take(source: Source, model: type[AllocationRecord | WaitRecord], *fields: str) -> list[Any]:
    """Returns a batch and marks it as sampled. The caller holds the source's lock, so no change falls in between.

    The rows are named tuples of `id` and these fields, since making models would cost more than measuring them.
    """
    rows = model.objects.filter(source=source, sampled=False)
    taken = list(rows.values_list("id", *fields, named=True)[: batch_size()])
    bulk.update(model, ["sampled"], [(True, row.id) for row in taken])
    return taken
