"""Adds Nomad's own rules of priority and preemption to what `dashboard.explain` works with."""

from collections.abc import Mapping

from msgspec.structs import replace

from dashboard.facts import SERVICE, Need, Preemption
from dashboard.sources.nomad.jobs import GroupState, JobState
from dashboard.sources.nomad.needs import KINDS

PRIORITY_MARGIN = 10  # Nomad evicts only allocations whose priority is at least this much lower.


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
