"""Reads Nomad's own report of a failed placement, which gives each node's first obstacle at one past moment."""

from typing import NamedTuple

from msgspec.structs import replace

from dashboard.explain.reasons import usual
from dashboard.facts import Evidence, Explanation, Reason, Verdict
from dashboard.sources.nomad import wire
from dashboard.wording import clipped, counted, listed

MEASURED = ("cpu", "memory", "disk", "cores")
COLLISION = Explanation(
    Reason.PORT,
    Verdict.UNKNOWN,
    "Other allocations collide on a port, so their node takes nothing.",
    "This job's own ports are not the cause. It can be placed once one of those allocations has stopped.",
)
UNSEEN_HOLDERS = Explanation(
    Reason.CAPACITY,
    Verdict.UNKNOWN,
    "Waiting for worker capacity.",
    "whywait cannot see what holds the room, so it cannot say whether that will end. More nodes would help.",
)
# Nomad counts these as exhausted resources, though no room is lacking. Each key lists how its messages begin, and the
# causes whose nodes come closest to fitting are first.
EXHAUSTED: dict[tuple[str, ...], Explanation] = {
    ("network: port collision", "reserved alloc port collision"): COLLISION,
    ("network: reserved port collision",): Explanation(
        Reason.PORT,
        Verdict.NEEDS_ACTION,
        "Its static port is taken or reserved.",
        "Use a dynamic port, move the holder, or take the port out of the node's reserved_ports.",
    ),
    ("network: invalid node", "reserved node port collision"): Explanation(
        Reason.NODES_UNAVAILABLE,
        Verdict.NEEDS_ACTION,
        "A node's network settings are invalid, so it takes nothing.",
        "Correct reserved_ports in that client's configuration. The servers' log names the node.",
    ),
    (
        "network: no addresses available",
        "network: no networks available",
        "network: invalid port",
        "devices: no devices available",
        "devices: invalid request",
    ): usual(Reason.CONSTRAINT),
}
NOT_CAPACITY = tuple(beginning for beginnings in EXHAUSTED for beginning in beginnings)
FILTERED: dict[tuple[str, ...], Explanation] = {
    ("distinct_",): usual(Reason.DISTINCT),
    ("CSI volume ", "CSI plugin ", "missing CSI volume"): Explanation(
        Reason.CONSTRAINT,
        Verdict.NEEDS_ACTION,
        "No node can mount its volume.",
        "See the volume's claims and its plugin's health with: nomad volume status",
    ),
    ("missing drivers",): usual(Reason.DRIVER),
}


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

    @property
    def cause(self) -> Explanation:
        """Returns the wording for the obstacle of the nodes that came closest to fitting."""
        exhausted, filtered = self.metric.DimensionExhausted or {}, self.metric.ConstraintFiltered or {}
        if self.over_quota:
            return usual(Reason.QUOTA)
        if any(not key.startswith(NOT_CAPACITY) for key in exhausted):
            return UNSEEN_HOLDERS
        for keys, causes in ((exhausted, EXHAUSTED), (filtered, FILTERED)):
            for beginnings, cause in causes.items():
                if any(key.startswith(beginnings) for key in keys):
                    return cause
        return usual(Reason.CONSTRAINT if filtered else Reason.UNKNOWN)

    def as_explanation(self) -> Explanation:
        """Returns Nomad's report as an explanation, for use when whywait cannot work out the reason."""
        cause = self.cause
        return replace(cause, summary=f"{cause.summary.removesuffix('.')}: Nomad reported that {self.summary}.")
