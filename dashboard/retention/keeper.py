from collections.abc import Collection, Sequence

from dashboard.facts import Fact
from dashboard.ledger.models import Source


def unexpired(source: Source, facts: Sequence[Fact]) -> Sequence[Fact]:
    return facts


def keep(source: Source, facts: Sequence[Fact]) -> None:
    pass


def kept_logs(source: Source, allocations: Collection[str]) -> set[str]:
    return set()
