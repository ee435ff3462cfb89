"""Serves the list of nodes and the page of one node."""

from typing import NamedTuple

from dashboard.boosts.queries import boosts_on
from dashboard.explain.units import EXACT_SCALE, MIB, cpu_of, scale_of
from dashboard.ledger.queries import nodes as queries
from dashboard.limits.queries import gate_of, lowest_caps
from dashboard.steering.queries import busy_mark_of
from dashboard.web.formats import percent
from dashboard.web.node_chart import window_of
from dashboard.web.pages import Context, PageRequest, live_page


class Meter(NamedTuple):
    label: str
    amounts: str
    percent: str


def meter(label: str, unit: str, used: int, total: int) -> Meter:
    """The figures are formatted here because a page has a hundred meters, and a template takes far longer over each."""
    return Meter(label, f"{used:,} of {total:,} {unit}", percent(used, total))


def meters(reservation: queries.Reservation | None) -> list[Meter]:
    if reservation is None:
        return []
    reserved, capacity = reservation
    scale = scale_of(capacity)
    memory, disk = reserved.memory, reserved.disk
    if scale is EXACT_SCALE:
        memory, disk = round(reserved.memory_bytes / MIB), round(reserved.disk_bytes / MIB)
    return [
        meter("CPU", scale.cpu_unit, cpu_of(reserved), cpu_of(capacity)),
        meter("Memory", scale.memory_unit, memory, capacity.memory),
        *([meter("Disk", scale.memory_unit, disk, capacity.disk)] if capacity.disk else []),
    ]


@live_page("nodes", "ledger", "limits", filters=("source", "q", "pool"))
def nodes(request: PageRequest) -> Context:
    viewer = request.viewer
    found = queries.busiest_nodes(
        viewer, request.source_filter, request.text("pool"), request.text("q"), request.page()
    )
    reservations = queries.reservations(viewer, found.rows)
    links = {pool: pool_link(request, pool) for pool in {node.pool for node in found.rows}}
    return {
        "nodes": found,
        "rows": [(node, links[node.pool], meters(reservations.get(node.pk))[:2]) for node in found.rows],
        "caps": lowest_caps(viewer, found.rows),
    }


def pool_link(request: PageRequest, pool: str) -> str:
    query = request.query.copy()
    query["pool"] = pool
    query.pop("page", None)
    return f"?{query.urlencode()}"


@live_page("node", "ledger", "limits", "boosts")
def node(request: PageRequest, pk: int) -> Context:
    viewer = request.viewer
    node = queries.get_node(viewer, pk)
    return {
        "node": node,
        "time_window": window_of(request.query, node.source.now),
        "meters": meters(queries.reservations(viewer, [node]).get(node.pk)),
        "allocations": queries.allocations_on(viewer, node, request.page()),
        "other_teams": queries.other_teams_on(viewer, node),
        "changes": queries.state_changes(viewer, node),
        "mark": busy_mark_of(viewer, node),
        "gate": gate_of(viewer, node),
        "boosts": boosts_on(viewer, node),
        "taints": [taint for taint in node.shape.taints if not taint.implied],
        "attributes": sorted(node.shape.attributes.items()),
    }
