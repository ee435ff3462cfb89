"""Reads Kubernetes' quantities, such as `500m`, `1.5Gi`, `2G` and `1e3`."""

import re
from fractions import Fraction
from functools import lru_cache
from math import ceil

from dashboard.sources.kubernetes import wire

QUANTITY = re.compile(r"\+?(\d{1,40}\.?\d{0,40}|\.\d{1,40})(?:([KMGTPE]i|[numkMGTPE])|[eE]([+-]?\d{1,2}))?", re.A)
MULTIPLES = {
    **{f"{letter}i": Fraction(1024) ** power for power, letter in enumerate("KMGTPE", 1)},
    **{letter: Fraction(1000) ** power for power, letter in enumerate(("n", "u", "m", "", *"kMGTPE"), -3)},
}
LARGEST = 2**63 - 1  # Kubernetes caps every amount at this.


@lru_cache(maxsize=4096)
def thousandths(quantity: wire.Quantity) -> int | None:
    """Returns a quantity rounded up to thousandths, as the API server stores it, or None if it is not one."""
    found = QUANTITY.fullmatch(str(quantity).strip())
    if not found:
        return None
    return ceil(Fraction(found[1]) * MULTIPLES[found[2] or ""] * Fraction(10) ** int(found[3] or 0) * 1000)


def rounded_up(resource: str, amount: int) -> int:
    """Turns thousandths into the unit that the scheduler counts in: millicores for CPU, and otherwise whole units."""
    return min(amount if resource == "cpu" else -(-amount // 1000), LARGEST)


def amount_of(resource: str, quantity: wire.Quantity) -> int:
    return rounded_up(resource, thousandths(quantity) or 0)
