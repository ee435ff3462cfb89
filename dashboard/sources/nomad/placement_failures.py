"""Reads Nomad's own report of a failed placement, which gives each node's first obstacle at one past moment."""

from typing import NamedTuple

from dashboard.explain.reasons import usual
from dashboard.facts import Evidence, Explanation, Reason
from dashboard.sources.nomad import wire
from dashboard.wording import clipped, counted, listed

MEASURED = ("cpu", "memory", "disk", "cores")


class PlacementFailure(NamedTuple):
    metric: wire.AllocationMetric
    time: float
    quota: str = ""

    @property
    def summary(self) -> str:
        metric = self.metric
        parts = [f"quota {self.quota} is used up"] if self.quota else []
        parts += [f"quota: {text}" for text in metric.QuotaExhausted or ()]
        parts += [
            f"{key} exhausted on {counted(n, 'node')}" for key, n in sorted((metric.DimensionExhausted or {}).items())
        ]
        parts += [
            f'"{key}" ruled out {counted(n, "node")}' for key, n in sorted((metric.ConstraintFiltered or {}).items())
        ]
        return clipped(listed(parts, most=5), 600) or "no node was ready in its pool and datacenters"

    @property
    def evidence(self) -> Evidence:
        return Evidence("scheduler", f"Nomad's last word, which it does not update: {self.summary}.", self.time)

    @property
    def over_quota(self) -> bool:
        return bool(self.quota or self.metric.QuotaExhausted)

    @property
    def checkable(self) -> bool:
        """Says whether whywait can check for itself that each reported obstacle is still there."""
        plain = all(
            key.startswith(("${", "missing drivers", "computed class")) for key in self.metric.ConstraintFiltered or ()
        )
        return plain and all(key in MEASURED for key in self.metric.DimensionExhausted or ())

    @property
    def nodes_seen(self) -> int:
        return sum((self.metric.NodesAvailable or {}).values())

    def as_explanation(self) -> Explanation:
        """Returns Nomad's report as an explanation, for use when whywait cannot work out the reason."""
        exhausted, filtered = self.metric.DimensionExhausted or {}, self.metric.ConstraintFiltered or {}
        if self.over_quota:
            reason = Reason.QUOTA
        elif exhausted:
            reason = Reason.PORT if all("port collision" in key for key in exhausted) else Reason.CAPACITY
        elif any(key.startswith("distinct_") for key in filtered):
            reason = Reason.DISTINCT
        elif filtered:
            reason = Reason.DRIVER if "missing drivers" in filtered else Reason.CONSTRAINT
        else:
            reason = Reason.UNKNOWN
        return usual(reason, f"Nomad reported that {self.summary}")
