"""Returns the allocations and waits that have changed since `dashboard.delays` last measured them."""

from typing import Any

from dashboard.ledger import bulk
from dashboard.ledger.models import AllocationRecord, Source, WaitRecord

BATCH = 100  # Measuring a row writes about ten others, and the source's gate waits for the lock meanwhile.


def take(source: Source, model: type[AllocationRecord | WaitRecord], *fields: str) -> list[Any]:
    """Returns a batch and marks it as sampled. The caller holds the source's lock, so no change falls in between.

    The rows are named tuples of `id` and these fields, since making models would cost more than measuring them.
    """
    rows = model.objects.filter(source=source, sampled=False)
    taken = list(rows.values_list("id", *fields, named=True)[:BATCH])
    bulk.update(model, ["sampled"], [(True, row.id) for row in taken])
    return taken
