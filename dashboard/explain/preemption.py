"""Says whether evicting work of a lower priority would make room for a need."""

from typing import NamedTuple

import numpy as np

from dashboard.explain import fit
from dashboard.explain.assessment import Assessment
from dashboard.explain.fit import Machine, ObstacleKind
from dashboard.explain.occupancy import Measure

NODES_TRIED = 5


class PreemptionNote(NamedTuple):
    advice: str = ""
    evidence: str = ""


def lowest_priority(machine: Machine) -> float:
    priorities = (allocation.claim.priority for allocation in machine.allocations.values())
    return min((priority for priority in priorities if priority is not None), default=np.inf)


LOWEST_PRIORITY = Measure(lowest_priority)


def preemption_note(assessment: Assessment) -> PreemptionNote:
    need, preemption, dialect = assessment.need, assessment.need.preemption, assessment.dialect
    if preemption is None or assessment.kind is not ObstacleKind.ROOM:
        return PreemptionNote()
    outranked = assessment.closest & (assessment.occupancy.column(LOWEST_PRIORITY) <= preemption.up_to)
    if not outranked.any():
        margin = " by enough" if preemption.up_to < (need.priority or 0) - 1 else ""
        return PreemptionNote(
            evidence=f"Preemption does not apply: at priority {need.priority} it outranks no holder{margin}."
        )
    closest = [row for row in assessment.nearest if outranked[row]] or outranked.nonzero()[0].tolist()
    for machine in map(assessment.occupancy.machine, closest[:NODES_TRIED]):
        priorities = {key: allocation.claim.priority for key, allocation in machine.allocations.items()}
        evicted = (key for key, priority in priorities.items() if priority is not None and priority <= preemption.up_to)
        if any(fit.capacity_obstacles(need, machine.without(*evicted), dialect)):
            continue
        outranks = f"At priority {need.priority} it outranks the holders on {machine.node.name}"
        lacks_cores = any(obstacle.subject == "cores" for obstacle in fit.capacity_obstacles(need, machine, dialect))
        if lacks_cores and preemption.cores_obstacle:
            return PreemptionNote(f"{outranks}, but {preemption.cores_obstacle}.")
        if preemption.obstacle:
            return PreemptionNote(f"{outranks}, but {preemption.obstacle}. {preemption.remedy}".strip())
        if any(allocation.claim.leaving for allocation in machine.allocations.values()):
            return PreemptionNote(evidence=f"{outranks}, where work is already being stopped.")
        return PreemptionNote(evidence=f"{outranks} and preemption is on, yet the scheduler has evicted none.")
    return PreemptionNote(evidence="Preemption would free too little on the nodes that come closest to fitting.")
