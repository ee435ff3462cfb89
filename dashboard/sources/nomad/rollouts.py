"""Explains the copies that a deployment holds back. Nomad counts none of them as queued."""

from collections.abc import Iterator, Sequence

from dashboard.explain.reasons import USUAL
from dashboard.facts import Evidence, Explanation, Reason, Verdict, Wait
from dashboard.sources.nomad import wire
from dashboard.sources.nomad.jobs import GroupState, JobState
from dashboard.sources.nomad.wire import NANO
from dashboard.wording import counted

ENDED = ("successful", "cancelled", "failed")
RANKS = {verdict: rank for rank, verdict in enumerate(Verdict)}  # The worst verdict has the lowest rank.


def held_waits(
    job: JobState, deployment: wire.Deployment, group: GroupState, others: Sequence[Wait], pool: str, most: int
) -> Iterator[Wait]:
    """Yields the wait for the copies that a deployment holds back or has given up on.

    `others` are the group's waits for other reasons, and `most` is how many copies the deployment could still place.
    """
    state = job.rollout(group)
    if not (state and group.spec):
        return
    message = f"Deployment {deployment.ID[:8]}: {deployment.StatusDescription}."
    if deployment.Status == "failed" and not job.per_node:
        failed_at = deployment.ModifyTime * NANO or None
        yield from failed_rollout_waits(
            group, others, pool, "Its rollout failed", Evidence("scheduler", message, failed_at)
        )
    elif deployment.Status not in ENDED:
        unplaced = [wait for wait in others if wait.explanation.reason is not Reason.RETRY_DELAY]
        count = min(state.DesiredTotal - state.PlacedAllocs - sum(wait.count for wait in unplaced), most)
        if state.DesiredCanaries and not state.Promoted:
            count = count if unplaced else max(count, 1)
        elif state.UnhealthyAllocs and not job.per_node:
            # Each reschedule of a new copy counts as one more placed.
            count = len(job.outdated(group)) - sum(wait.count for wait in unplaced)
        if count > 0:
            verdict, summary, advice = describe_progress(deployment, state, group.spec, unplaced)
            obstacle = worst_obstacle(job, group, state, others)
            if obstacle and RANKS[obstacle.verdict] < RANKS[verdict]:
                verdict, advice = obstacle.verdict, "See the other wait of this job, which says why."
                summary += f" A new copy is held up ({USUAL[obstacle.reason].label.lower()})."
            explanation = Explanation(Reason.ROLLOUT, verdict, summary, advice, (Evidence("scheduler", message),))
            yield Wait(explanation, count, pool, since=deployment.CreateTime * NANO or None)


def worst_obstacle(
    job: JobState, group: GroupState, state: wire.GroupDeployment, others: Sequence[Wait]
) -> Explanation | None:
    """Returns the least hopeful wait among the new copies that must become healthy before the rollout can finish."""
    # Canaries are promoted together, once those of every group are healthy.
    groups = list(job.groups.values()) if state.DesiredCanaries and not state.Promoted else [group]
    found = [wait.explanation for wait in others]
    for each in groups:
        new = (key for key in each.stuck if key not in each.wanted or not job.is_outdated(each, each.wanted[key]))
        found += map(each.stuck.__getitem__, new)
        if each is not group:
            found += [wait.explanation for wait in each.reported if wait.explanation.reason is not Reason.ROLLOUT]
    return min(found, key=lambda explanation: RANKS[explanation.verdict], default=None)


def abandoned_waits(job: JobState, group: GroupState, others: Sequence[Wait], pool: str) -> Iterator[Wait]:
    """Yields the wait for a version whose failed deployment Nomad has garbage-collected."""
    if job.spec and group.spec and group.spec.Update and group.spec.Update.MaxParallel:
        reasoning = (
            f"Version {job.spec.Version} never became stable, no copy of it runs, and it has neither a deployment nor "
            "an open evaluation. That is what remains once Nomad has collected a failed deployment."
        )
        yield from failed_rollout_waits(
            group, others, pool, "Its rollout seems to have failed", Evidence("inferred", reasoning)
        )


def failed_rollout_waits(
    group: GroupState, others: Sequence[Wait], pool: str, headline: str, failure: Evidence
) -> Iterator[Wait]:
    assert group.spec
    if (count := group.spec.Count - len(group.wanted) - sum(wait.count for wait in others)) > 0:
        summary = (
            f"{headline}: {len(group.wanted)} of {group.spec.Count} copies are placed, "
            "and Nomad has stopped trying to place the rest."
        )
        advice = "Mend what stopped the deployment, then run the job again."
        evidence = (failure, *([group.placement_failure.evidence] if group.placement_failure else []))
        explanation = Explanation(Reason.ROLLOUT_FAILED, Verdict.NEEDS_ACTION, summary, advice, evidence)
        since = failure.time and max(failure.time, group.last_failure_at)
        yield Wait(explanation, count, pool, since=since, at_least=since is None)


def describe_progress(
    deployment: wire.Deployment, state: wire.GroupDeployment, group: wire.Group, unplaced: Sequence[Wait]
) -> tuple[Verdict, str, str]:
    short = deployment.ID[:8]
    if deployment.Status == "paused":
        return Verdict.NEEDS_ACTION, "Held by its rollout: it is paused.", f"Run: nomad deployment resume {short}"
    if deployment.Status in ("initializing", "pending"):
        summary = "Held by its rollout: it is a multiregion deployment, and this region's turn has not come."
        advice = f"It begins when the regions ahead of it allow. To see them, run: nomad deployment status {short}"
        return Verdict.UNKNOWN, summary, advice
    awaits_canaries = state.DesiredCanaries and not state.Promoted
    if unplaced and state.HealthyAllocs >= state.PlacedAllocs:
        first = "its canary" if awaits_canaries else "the new copy ahead of it"
        summary = f"Held by its rollout: {first} cannot be placed."
        return unplaced[0].explanation.verdict, summary, "See the other wait of this group, which says why."
    if awaits_canaries:
        canaries = counted(state.DesiredCanaries, "canary", "canaries")
        healthy = f"{min(state.HealthyAllocs, state.DesiredCanaries)} of {canaries} healthy"
        if all(each.AutoPromote for each in (deployment.TaskGroups or {}).values() if each.DesiredCanaries):
            return (
                Verdict.CLEARS,
                f"Held by its rollout: {healthy}.",
                "Clears when all are healthy: it promotes itself.",
            )
        if state.HealthyAllocs < state.DesiredCanaries:
            summary = f"Held by its rollout: {healthy}, and promotion comes after that."
            return Verdict.NEEDS_ACTION, summary, f"When all are healthy, run: nomad deployment promote {short}"
        summary = f"Held by its rollout: awaiting promotion, with {healthy}."
        return Verdict.NEEDS_ACTION, summary, f"When you are content with it, run: nomad deployment promote {short}"
    pace = f"max_parallel is {group.Update.MaxParallel}, and " if group.Update else ""
    summary = f"Held by its rollout: {pace}{state.HealthyAllocs} of the {state.PlacedAllocs} placed so far are healthy."
    if state.UnhealthyAllocs:
        advice = f"{counted(state.UnhealthyAllocs, 'new copy', 'new copies')} proved unhealthy, so it may fail instead."
        return Verdict.UNKNOWN, summary, advice
    return Verdict.CLEARS, summary, "Clears as the new copies become healthy."
