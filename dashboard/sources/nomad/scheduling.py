"""Adds Nomad's own rules of priority and preemption, and its commands, to what `dashboard.explain` works with."""

import shlex
from collections.abc import Mapping

from msgspec.structs import replace

from dashboard.explain.assessment import Assessment
from dashboard.explain.fit import ObstacleKind
from dashboard.facts import SERVICE, Diagnosis, Need, Preemption
from dashboard.sources.nomad.jobs import GroupState, JobState
from dashboard.sources.nomad.needs import KINDS

PRIORITY_MARGIN = 10  # Nomad evicts only allocations whose priority is at least this much lower.
RETURN_COMMANDS = {"ineligible": "nomad node eligibility -enable", "draining": "nomad node drain -disable"}


def queued_need(need: Need, job: JobState, group: GroupState, count: int, preemption: Mapping[str, bool]) -> Need:
    """Completes a group's need for `count` blocked copies. `preemption` has the job types whose setting is known."""
    if job.priority is not None:
        need = replace(need, preemption=preemption_of(job.type, job.priority, preemption.get(job.type)))
    if KINDS.get(job.type) != SERVICE or job.per_node or group.spec is None:
        return need
    # An update places its next copy only after the last, and a lower count would not end its wait.
    if need.replaces:
        return replace(need, service_copies=1)
    return replace(need, service_copies=count, service_count=0 if job.canaries(group) else group.spec.Count)


def preemption_of(job_type: str, priority: int, enabled: bool | None) -> Preemption:
    found = Preemption(priority - PRIORITY_MARGIN, cores_obstacle="Nomad does not preempt for cores")
    if enabled or (enabled is None and job_type == "system"):
        return found
    return replace(
        found,
        obstacle=f"preemption for {job_type} jobs is off" + (" by default" if enabled is None else ""),
        remedy="To turn it on, run `nomad operator scheduler set-config "
        f"-preempt-{job_type}-scheduler=true` and then `nomad job eval` on this job.",
    )


def with_commands(diagnosis: Diagnosis, assessment: Assessment) -> Diagnosis:
    """Adds the command that returns a node to service, if the need waits for one that an operator took out."""
    if assessment.kind is not ObstacleKind.STATE:
        return diagnosis
    idle = assessment.matcher.fitting(assessment.closest, assessment.matcher.current_occupancy())
    rows = assessment.table.by_name(assessment.closest if idle is None else idle)
    for node in assessment.nodes(rows[:20]):
        if command := RETURN_COMMANDS.get(node.state):
            advice = f"{diagnosis.explanation.advice} For {node.name}, run: {command} {shlex.quote(node.key[:8])}"
            return replace(diagnosis, explanation=replace(diagnosis.explanation, advice=advice))
    return diagnosis
