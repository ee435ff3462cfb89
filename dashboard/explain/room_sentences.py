"""Writes the summary and advice for a need that lacks room, in words that suit every scheduler."""

from dashboard.explain import fit
from dashboard.explain.assessment import Assessment
from dashboard.explain.fit import Lifetime, Machine, Obstacle, ObstacleKind, PlacedAllocation
from dashboard.explain.holders import largest_holders
from dashboard.explain.preemption import preemption_note
from dashboard.explain.resizing import resizing_advice
from dashboard.explain.table import Mask
from dashboard.explain.units import RESOURCES, in_units
from dashboard.facts import OTHER_WORK, Evidence, Explanation, Node, OtherWork, Reason, Verdict
from dashboard.wording import listed

HOLDER_NODES = 10
OUTLOOKS = {
    Lifetime.ENDS: "Clears when enough of the running work has ended.",
    Lifetime.UNSURE: "It fits once its holders end, but they may not: see whether they are making progress.",
    Lifetime.STUCK: "It fits once its holders end, but they are stuck themselves: unblock or stop them.",
    Lifetime.STAYS: "It would not fit even after all work that ends by itself has ended.",
}


def shortfall(short: list[Obstacle]) -> tuple[str, str]:
    """Returns what is wanted and what a node has. The CPU that whole cores imply is left out if the cores lack too."""
    if any(obstacle.subject == "cores" for obstacle in short):
        short = [obstacle for obstacle in short if obstacle.subject != "cpu" or "core" not in obstacle.wanted]
    wanted = listed([obstacle.wanted for obstacle in short], most=5)
    return wanted, listed([in_units(obstacle.subject, obstacle.amount) for obstacle in short], most=5)


def joined(*sentences: str) -> str:
    return " ".join(filter(None, sentences))


def outlook_sentence(assessment: Assessment) -> str:
    outlook, waiting = assessment.outlook, assessment.need.service_copies
    if outlook.lifetime is Lifetime.STAYS and outlook.copies:
        return f"Only {outlook.copies:,} of its {waiting:,} waiting copies would fit once all batch work has ended."
    if outlook.lifetime is Lifetime.ENDS and assessment.kind is not ObstacleKind.ROOM:
        in_the_way = allocations_in_the_way(assessment, decisive_node(assessment))
        if in_the_way and all(allocation.stopping for allocation in in_the_way):
            return "Clears when the copy in its way has stopped, which it has been told to do."
        return "Clears when the copy in its way ends."
    return OUTLOOKS[outlook.lifetime]


def allocations_in_the_way(assessment: Assessment, machine: Machine) -> list[PlacedAllocation]:
    need, kind, shape = assessment.need, assessment.kind, machine.node.shape
    return [
        each for each in machine.allocations.values() if fit.in_the_way(need, each, kind, shape, assessment.dialect)
    ]


def holders_on(assessment: Assessment, nodes: Mask) -> tuple[OtherWork, ...]:
    """Returns the work that is in a need's way on the first few of these nodes."""
    machines = map(assessment.occupancy.machine, assessment.table.by_name(nodes)[:HOLDER_NODES].tolist())
    found = (each for machine in machines for each in allocations_in_the_way(assessment, machine))
    return largest_holders(found, (), assessment.outlook.lifetime)


def count_advice(assessment: Assessment) -> str:
    """No waiting copy fits now, so a count above that of the placed copies also needs running work to end."""
    need, outlook = assessment.need, assessment.outlook
    placed = need.service_count - need.service_copies
    if outlook.nodes is not None or placed + outlook.copies <= 0:
        return ""
    lowering, later = f"Lowering its {assessment.dialect.count} to", placed + outlook.copies
    if not outlook.copies:
        return f"{lowering} {placed:,} ends the wait."
    if placed > 0:
        return f"{lowering} {placed:,} ends the wait now, and to {later:,} once running work ends."
    return f"{lowering} {later:,} ends the wait once running work ends."


def decisive_node(assessment: Assessment) -> Machine:
    """Returns the closest node on which the outlook rests, or else the closest of all."""
    rows, nodes = assessment.nearest, assessment.outlook.nodes
    if nodes is not None and (nodes := nodes & assessment.closest).any():
        rows = [next((row for row in rows if nodes[row]), int(nodes.argmax()))]
    return assessment.occupancy.machine(rows[0])


def return_advice(assessment: Assessment) -> str:
    """Names a node that is out of service and has room, since bringing it back is cheaper than adding one."""
    idle = assessment.groups.get(ObstacleKind.STATE)
    if idle is None or (nodes := assessment.matcher.fitting(idle, assessment.occupancy)) is None:
        return ""
    node = assessment.table.machines[int(nodes.argmax())].node
    return f"{node.name} has room, but is {assessment.matcher.state_of(node)}."


def more_nodes_advice(assessment: Assessment, *, clears: bool) -> str:
    if fit.is_pinned(assessment.need, assessment.dialect):
        return "" if assessment.need.node else "A constraint ties it to this node, so more nodes would not help."
    return "More nodes would also help." if clears else "More nodes would help."


def capacity(assessment: Assessment) -> Explanation:
    roomiest, short = assessment.best()
    wanted, free = shortfall(short)
    nodes, outlook = len(assessment.rows(ObstacleKind.ROOM)), assessment.outlook
    which = f"the roomiest of {nodes:,} nodes" if nodes > 1 else roomiest.node.name
    machine = decisive_node(assessment)
    subjects = {obstacle.subject for obstacle in fit.capacity_obstacles(assessment.need, machine, assessment.dialect)}
    lacking = [name for name in RESOURCES if name in subjects and not (name == "cpu" and "cores" in subjects)]
    holders = [each for each in machine.allocations.values() if fit.holds_any(each.claim, subjects, assessment.need)]
    held = "the rest" if machine.node is roomiest.node else f"the room on {machine.node.name}"
    summary = (
        f"Waiting for worker capacity: each copy needs {wanted}; {which} has {free} free, "
        f"and {held} is held by {OTHER_WORK}."
    )
    preemption, clears = preemption_note(assessment), outlook.verdict is Verdict.CLEARS
    advice = joined(
        outlook_sentence(assessment),
        resizing_advice(assessment, later=not clears),
        assessment.need.room_note,
        count_advice(assessment),
        return_advice(assessment),
        more_nodes_advice(assessment, clears=clears),
        preemption.advice,
    )
    evidence = (Evidence("inferred", preemption.evidence),) if preemption.evidence else ()
    others = largest_holders(holders, lacking, outlook.lifetime)
    return Explanation(Reason.CAPACITY, outlook.verdict, summary, advice, evidence, others)


def too_large(assessment: Assessment) -> Explanation:
    machine, short = assessment.best()
    wanted, has = shortfall(short)
    if assessment.need.node:
        summary = f"Too large for {machine.node.name}: needs {wanted}; the node has {has}."
    else:
        largest = "largest node" if len(assessment.groups) == 1 else "largest node that matches"
        summary = f"Too large for any node: needs {wanted}; the {largest} has {has}."
    resizing = resizing_advice(assessment, later=True)
    advice = joined("Ask for less, or add a larger node.", resizing, assessment.need.room_note)
    return Explanation(Reason.TOO_LARGE, Verdict.NEEDS_ACTION, summary, advice)


def unavailable(assessment: Assessment) -> Explanation:
    rows, state_of = assessment.rows(ObstacleKind.STATE), assessment.matcher.state_of
    # More nodes are read than are shown, because a node that registered again shares its name with the old one.
    states = listed(sorted(f"{node.name} is {state_of(node)}" for node in assessment.nodes(rows[:8])), total=len(rows))
    summary = f"Every node that could hold it is unavailable: {states}."
    advice = "Bring one back into service, or add a node."
    if fit.is_pinned(assessment.need, assessment.dialect):
        advice = "Bring that node back into service. No other node could take it."
    return Explanation(Reason.NODES_UNAVAILABLE, Verdict.NEEDS_ACTION, summary, advice)


def nodes_to_return(assessment: Assessment) -> list[Node]:
    """Returns the first of the nodes that are out of service and could hold a need, preferring those with room."""
    idle = assessment.matcher.fitting(assessment.closest, assessment.matcher.current_occupancy())
    return assessment.nodes(assessment.table.by_name(assessment.closest if idle is None else idle)[:20])
