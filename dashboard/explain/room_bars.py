"""Measures a node's resources against one need, for drawing as bars."""

from typing import NamedTuple

from dashboard.explain import fit
from dashboard.explain.fit import Lifetime, Machine
from dashboard.explain.units import RESOURCES, in_units
from dashboard.facts import Need

LABELS = {"CPU": "CPU", "memory": "Memory", "disk": "Disk", "cores": "Cores", "ephemeral storage": "Disk"}


class RoomBar(NamedTuple):
    name: str
    total: int
    lasting: int  # Allocations that are not sure to end hold this much.
    ending: int
    wanted: int

    @property
    def free(self) -> int:
        return max(self.total - self.lasting - self.ending, 0)

    @property
    def short(self) -> int:
        return max(self.wanted - self.free, 0)

    @property
    def label(self) -> str:
        return LABELS[RESOURCES[self.name]]

    @property
    def amounts(self) -> str:
        if self.wanted > self.total:  # No room that is freed can help, so this counts from the whole node.
            return f"{in_units(self.name, self.wanted - self.total)} too small"
        short = f"{in_units(self.name, self.short)} short"
        return short if self.short else f"{in_units(self.name, self.free)} free"

    @property
    def segments(self) -> list[tuple[str, str, float]]:
        """Returns each part's name, amount and percentage of the bar. The shortfall lies past the node's end."""
        parts = {"lasting": self.lasting, "ending": self.ending, "wanted": self.wanted - self.short}
        parts |= {"spare": self.free - parts["wanted"], "short": self.short}
        whole = sum(parts.values())
        return [(part, in_units(self.name, size), 100 * size / whole) for part, size in parts.items() if size > 0]


def bars_of(need: Need, machine: Machine) -> list[RoomBar]:
    """Returns a bar for each resource that the node lacks, or else for its memory."""
    shape, used, lasting = machine.node.shape, machine.used, machine.after(Lifetime.ENDS).used
    bars = [
        RoomBar(name, getattr(shape.room, name), lasting[name], used[name] - lasting[name], amount)
        for name, amount in fit.requested_amounts(need, shape)
    ]
    return [bar for bar in bars if bar.short] or [bar for bar in bars if RESOURCES[bar.name] == "memory"]
