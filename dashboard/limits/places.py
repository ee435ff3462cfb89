from collections.abc import Iterable

from dashboard.ledger import reading
from dashboard.ledger.models import Wait


def explained(waits: Iterable[Wait]) -> list[Wait]:
    return reading.explained(waits)
