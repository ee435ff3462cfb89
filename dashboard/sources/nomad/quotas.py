"""Says whether a wait for a quota will clear, from the limit in Nomad's message and the namespace's own work."""

import math
import re
from collections import Counter, defaultdict

from msgspec.structs import replace

from dashboard.explain.fit import Lifetime
from dashboard.explain.table import NodeTable
from dashboard.explain.units import CLOCK_SCALE, describe_amount
from dashboard.facts import Explanation, Need, Verdict
from dashboard.sources.nomad.placement_failures import PlacementFailure

EXHAUSTED = re.compile(r"(cpu|memory|cores) exhausted \(\d{1,12} needed > (\d{1,12}) limit\)", re.A)
RECOUNT_EVERY = 10.0


class NamespaceUse:
    """Sums each namespace's allocations. That reads them all, so it is done seldom, and only while a quota is hit."""

    def __init__(self, table: NodeTable) -> None:
        self.table, self.version, self.counted_at = table, -1, -math.inf
        self.ending: Counter[str] = Counter()  # This counts each namespace's allocations that end by themselves.
        self.lasting: dict[str, Counter[str]] = {}  # These are the resources that its other allocations hold.

    def refresh(self, now: float) -> None:
        if self.version == self.table.version or now < self.counted_at + RECOUNT_EVERY:
            return
        self.version, self.counted_at = self.table.version, now
        self.ending, self.lasting = Counter(), defaultdict(Counter)
        for machine in self.table.machines.values():
            for allocation in machine.allocations.values():
                if allocation.lifetime is Lifetime.ENDS:
                    self.ending[allocation.work.namespace] += 1
                else:
                    for name in CLOCK_SCALE.names:
                        self.lasting[allocation.work.namespace][name] += getattr(allocation.claim.room, name)


def explain_quota(failure: PlacementFailure, need: Need | None, namespace: str, use: NamespaceUse) -> Explanation:
    """Explains a used-up quota. Other namespaces may share it, and whywait cannot see which do."""
    explanation, lasting = failure.as_explanation(), use.lasting.get(namespace, Counter())
    limits = [found.groups() for text in failure.metric.QuotaExhausted or () if (found := EXHAUSTED.search(text))]
    for name, limit in limits:
        copies = max(need.service_copies, 1) if need else 1
        if need and not need.replaces and (left := (int(limit) - lasting[name]) // copies) < getattr(need.room, name):
            smaller = f", or ask for {describe_amount(name, left)} or less" if left > 0 else ""
            advice = f"It would exceed the quota even once all batch work has ended. Raise the quota{smaller}."
            return replace(explanation, verdict=Verdict.NEEDS_ACTION, advice=advice)
    if not use.ending[namespace]:
        advice = (
            "No work in its namespace ends by itself. Raise the quota, unless a namespace that shares it frees some."
        )
        return replace(explanation, verdict=Verdict.UNKNOWN, advice=advice)
    if not (need and limits):
        advice = "Work in its namespace will end, but Nomad does not say whether that frees enough. Or raise the quota."
        return replace(explanation, verdict=Verdict.UNKNOWN, advice=advice)
    return replace(explanation, advice="Clears when enough of its namespace's work has ended. Or raise the quota.")
