"""Writes the summary and advice for a need that other allocations keep out, according to whether those will end."""

from dashboard.explain import fit
from dashboard.explain.assessment import Assessment
from dashboard.explain.fit import DIMENSIONS, Lifetime, Machine, Obstacle, ObstacleKind
from dashboard.explain.holders import largest_holders
from dashboard.explain.preemption import preemption_note
from dashboard.explain.resizing import resizing_advice
from dashboard.facts import OTHER_WORK, Evidence, Explanation, Need, Reason, Verdict
from dashboard.wording import listed

PORT_NODES = 10  # A port's holders are named from this many nodes.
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
    return wanted, listed([fit.in_units(obstacle.subject, obstacle.amount) for obstacle in short], most=5)


def joined(*sentences: str) -> str:
    return " ".join(filter(None, sentences))


def outlook_sentence(assessment: Assessment) -> str:
    outlook, waiting = assessment.outlook, assessment.need.service_copies
    if outlook.lifetime is Lifetime.STAYS and outlook.copies:
        return f"Only {outlook.copies:,} of its {waiting:,} waiting copies would fit once all batch work has ended."
    if outlook.lifetime is Lifetime.ENDS and assessment.kind is not ObstacleKind.ROOM:
        machine = decisive_node(assessment)
        in_the_way = [a for a in machine.allocations.values() if fit.in_the_way(assessment.need, a, assessment.kind)]
        if in_the_way and all(allocation.stopping for allocation in in_the_way):
            return "Clears when the copy in its way has stopped, which it has been told to do."
        return "Clears when the copy in its way ends."
    return OUTLOOKS[outlook.lifetime]


def count_advice(assessment: Assessment) -> str:
    need, outlook = assessment.need, assessment.outlook
    count = need.service_count - need.service_copies + outlook.copies
    return f"Lowering its count to {count:,} ends the wait." if count > 0 and outlook.nodes is None else ""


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
    return f"{node.name} has room, but is {node.state}."


def more_nodes_advice(need: Need, *, clears: bool) -> str:
    if fit.is_pinned(need):
        return "" if need.node else "A constraint ties it to this node, so more nodes would not help."
    return "More nodes would also help." if clears else "More nodes would help."


def capacity(assessment: Assessment) -> Explanation:
    roomiest, short = assessment.best()
    wanted, free = shortfall(short)
    nodes, outlook = len(assessment.rows(ObstacleKind.ROOM)), assessment.outlook
    which = f"the roomiest of {nodes:,} nodes" if nodes > 1 else roomiest.node.name
    machine = decisive_node(assessment)
    subjects = {obstacle.subject for obstacle in fit.capacity_obstacles(assessment.need, machine)}
    lacking = [name for name in DIMENSIONS if name in subjects and not (name == "cpu" and "cores" in subjects)]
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
        count_advice(assessment),
        return_advice(assessment),
        more_nodes_advice(assessment.need, clears=clears),
        preemption.advice,
    )
    evidence = (Evidence("inferred", preemption.evidence),) if preemption.evidence else ()
    others = largest_holders(holders, lacking, outlook.lifetime)
    return Explanation(Reason.CAPACITY, outlook.verdict, summary, advice, evidence, others)


def distinct(assessment: Assessment) -> Explanation:
    wanted = listed([cause.wanted for cause in assessment.causes(ObstacleKind.DISTINCT)])
    summary = (
        f"No distinct place is left: needs {wanted}, which is used up on {assessment.names(ObstacleKind.DISTINCT)}."
    )
    advice = outlook_sentence(assessment)
    if assessment.outlook.lifetime is Lifetime.STAYS:
        lower = count_advice(assessment)
        advice = joined(lower, f"{'Or' if lower else 'Lower the count,'} loosen the rule, or add a node that differs.")
    return Explanation(Reason.DISTINCT, assessment.outlook.verdict, summary, joined(advice, return_advice(assessment)))


def port(assessment: Assessment) -> Explanation:
    need, closest, names = assessment.need, assessment.closest, assessment.names(ObstacleKind.PORT)
    where, outlook = names if need.node else f"every node that matches ({names})", assessment.outlook
    if assessment.port_is_reserved and outlook.nodes is None:
        ports = [
            f"port {port.number}" + ("" if port.network == "default" else f" on host network {port.network}")
            for port, reserved in zip(need.ports, assessment.matcher.reserved, strict=True)
            if (reserved.failing() & closest).any()
        ]
        summary = f"Its static port is reserved: the configuration of {where} reserves {listed(ports, joint='or')}."
        advice = "Use another port, or take this one out of the node's reserved_ports. Stopping work will not free it."
        return Explanation(Reason.PORT, Verdict.NEEDS_ACTION, summary, advice)
    holding = assessment.port_holding_nodes
    machines = map(assessment.occupancy.machine, assessment.table.by_name(holding)[:PORT_NODES].tolist())
    placed = (allocation for machine in machines for allocation in machine.allocations.values())
    others = largest_holders((a for a in placed if fit.in_the_way(need, a, ObstacleKind.PORT)), (), outlook.lifetime)
    wanted = listed([cause.wanted for cause in assessment.causes(ObstacleKind.PORT)], joint="or")
    state = "in use or reserved" if (holding != closest).any() else "in use"
    summary = f"Its static port is taken: {wanted} is {state} on {where}" + (
        f", held by {OTHER_WORK}." if others else "."
    )
    advice = outlook_sentence(assessment)
    if outlook.lifetime is Lifetime.STAYS:
        remedies = "or move the holder" if fit.is_pinned(need) else "move the holder, or add a node"
        advice = joined(f"Use a dynamic port, {remedies}.", count_advice(assessment))
    return Explanation(Reason.PORT, outlook.verdict, summary, joined(advice, return_advice(assessment)), (), others)
