"""Explains the copies of a service that Nomad no longer tries to run. It counts none of them as queued."""

from collections.abc import Iterator

from dashboard.facts import Evidence, Explanation, Reason, Verdict, Wait
from dashboard.sources.nomad import failures, wire
from dashboard.sources.nomad.jobs import GroupState, JobState
from dashboard.sources.nomad.wire import NANO
from dashboard.wording import clipped


def evidence_of(group: GroupState, allocation: wire.NomadAllocation) -> Evidence:
    failure = failures.failure_of(group.work, allocation, None, allocation.ModifyTime * NANO)
    text = f"Allocation {allocation.ID[:8]} failed on {allocation.NodeName}: {clipped(failure.cause, 300)}"
    return Evidence("known", text, failure.time)


def may_reschedule(spec: wire.Group) -> bool:
    return spec.ReschedulePolicy is not None and (spec.ReschedulePolicy.Unlimited or spec.ReschedulePolicy.Attempts > 0)


def service_wait(job: JobState, group: GroupState, spec: wire.Group, count: int, pool: str) -> Wait:
    summary = f"Nomad has given up: {len(group.wanted)} of {spec.Count} copies run, and no attempt is left."
    spent = sorted(group.spent.values(), key=lambda allocation: allocation.ModifyTime)[-count:]
    if not spent:
        reasoning = "No evaluation is open, and Nomad no longer lists the copies that ended."
        advice = f"To have them placed again, run: {job.command('eval')}"
        explanation = Explanation(
            Reason.GAVE_UP, Verdict.NEEDS_ACTION, summary, advice, (Evidence("inferred", reasoning),)
        )
        return Wait(explanation, count, pool, at_least=True)
    if may_reschedule(spec):
        policy = "Nomad has no further attempt scheduled."
        remedy = f"run: {job.command('eval -force-reschedule')}"
    else:
        policy = "Its reschedule block allows no attempts."
        warning = ", which also stops its other copies" if job.unfinished else ""
        remedy = f"purge the job first{warning}: {job.command('stop -purge')}"
    advice = f"Running the same job file again does nothing. Mend the failure with a new version, or {remedy}"
    evidence = evidence_of(group, spent[-1]), Evidence("known", policy)
    explanation = Explanation(Reason.GAVE_UP, Verdict.NEEDS_ACTION, summary, advice, evidence)
    return Wait(explanation, count, pool, since=spent[0].ModifyTime * NANO, last_attempt_at=spent[-1].CreateTime * NANO)


def system_waits(job: JobState, group: GroupState, nodes: list[str], pool: str) -> Iterator[Wait]:
    """Yields a wait for each of these nodes, on which a system job's copy has failed."""
    for node in nodes:
        allocation = group.spent[node]
        summary = f"Nomad has given up: its copy on {allocation.NodeName} failed, and a system job is not rescheduled."
        advice = f"Mend the failure with a new version, or try again with: {job.command('eval')}"
        evidence = (evidence_of(group, allocation),)
        explanation = Explanation(Reason.GAVE_UP, Verdict.NEEDS_ACTION, summary, advice, evidence)
        yield Wait(explanation, 1, pool, node, since=allocation.ModifyTime * NANO)
