"""Names the allocations that hold one port on one address. While they do, Nomad places nothing on their node."""

from typing import NamedTuple

from dashboard.explain.fit import Lifetime, Machine, PlacedAllocation
from dashboard.explain.holders import largest_holders
from dashboard.explain.occupancy import Measure, Occupancy
from dashboard.explain.table import Mask, NodeTable
from dashboard.facts import OTHER_WORK, Explanation, OtherWork, Reason, Verdict


class Collision(NamedTuple):
    node: str
    port: int
    holders: tuple[OtherWork, ...]
    ending: bool  # At most one of the allocations is meant to keep running.


def collision_on(machine: Machine) -> Collision | None:
    """Returns a collision on this node, and one that will not end by itself if there is any."""
    holders: dict[tuple[str, int], list[PlacedAllocation]] = {}
    for allocation in machine.allocations.values():
        for port in dict.fromkeys(allocation.claim.ports):
            holders.setdefault(port, []).append(allocation)
    found = []
    for (_, number), sharing in holders.items():
        if len(sharing) > 1:
            staying = sum(each.lifetime is not Lifetime.ENDS for each in sharing)
            named = largest_holders(each._replace(stopping=False, stuck=None) for each in sharing)
            found.append(Collision(machine.node.name, number, named, staying < 2))
    return min(found, key=lambda collision: collision.ending, default=None)


COLLISIONS = Measure(collision_on, dtype=object, empty=None)


def explain_collision(table: NodeTable, among: Mask) -> Explanation | None:
    """Explains the collision on these nodes that is likeliest to end, or returns None if they have none."""
    column = Occupancy.of(table).column(COLLISIONS)
    found: list[Collision] = column.compress(among & column.astype(bool)).tolist()
    if not found:
        return None
    node, port, holders, ending = max(found, key=lambda collision: collision.ending)
    summary = (
        f"Other allocations collide on a port: Nomad places nothing on {node} "
        f"while port {port} is held by {OTHER_WORK}."
    )
    if ending:
        advice = "Clears when one of those copies has stopped or ended, as it is due to."
        return Explanation(Reason.PORT, Verdict.CLEARS, summary, advice, others=holders)
    advice = "Stop one of those copies. This job's own ports are not the cause."
    return Explanation(Reason.PORT, Verdict.NEEDS_ACTION, summary, advice, others=holders)
