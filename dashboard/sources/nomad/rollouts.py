"""Copies that a deployment holds back. Nomad counts none of them as queued."""

from collections.abc import Iterator

from dashboard.facts import Evidence, Explanation, Reason, Verdict, Wait
from dashboard.sources.nomad import wire
from dashboard.sources.nomad.jobs import PER_NODE, Group
from dashboard.sources.nomad.wire import NANO
from dashboard.wording import counted

ENDED = ("successful", "cancelled", "failed")


def held(job: wire.Job, deployment: wire.Deployment, group: Group, told: int, pool: str) -> Iterator[Wait]:
    """`told` copies of the group already wait for other reasons."""
    state = (deployment.TaskGroups or {}).get(group.work.name)
    if not (state and group.spec) or (deployment.JobVersion, deployment.JobCreateIndex) != (
        job.Version,
        job.CreateIndex,
    ):
        return
    said = f"Deployment {deployment.ID[:8]}: {deployment.StatusDescription}."
    if deployment.Status == "failed" and job.Type not in PER_NODE:
        count = group.spec.Count - len(group.wanted) - told
        if count > 0:
            failed_at = deployment.ModifyTime * NANO or None
            summary = (
                f"Its rollout failed: {len(group.wanted)} of {group.spec.Count} copies are placed, "
                "and Nomad has stopped trying to place the rest."
            )
            advice = "Mend what stopped the deployment, then run the job again."
            evidence = (Evidence("scheduler", said, failed_at), *([group.refusal.evidence] if group.refusal else []))
            words = Explanation(Reason.ROLLOUT_FAILED, Verdict.NEEDS_ACTION, summary, advice, evidence)
            yield Wait(words, count, pool, since=failed_at)
    elif deployment.Status not in ENDED:
        count = state.DesiredTotal - state.PlacedAllocs - told
        if state.DesiredCanaries and not state.Promoted and not told:
            count = max(count, 1)
        if count > 0:
            verdict, summary, advice = progress(deployment, state, group.spec)
            words = Explanation(Reason.ROLLOUT, verdict, summary, advice, (Evidence("scheduler", said),))
            yield Wait(words, count, pool, since=deployment.CreateTime * NANO or None)


def progress(deployment: wire.Deployment, state: wire.GroupRollout, group: wire.Group) -> tuple[Verdict, str, str]:
    short = deployment.ID[:8]
    if deployment.Status == "paused":
        return Verdict.NEEDS_ACTION, "Held by its rollout: it is paused.", f"Run: nomad deployment resume {short}"
    if state.DesiredCanaries and not state.Promoted:
        canaries = counted(state.DesiredCanaries, "canary", "canaries")
        healthy = f"{min(state.HealthyAllocs, state.DesiredCanaries)} of {canaries} healthy"
        if state.AutoPromote:
            return (
                Verdict.CLEARS,
                f"Held by its rollout: {healthy}.",
                "Clears when all are healthy: it promotes itself.",
            )
        summary = f"Held by its rollout: awaiting promotion, with {healthy}."
        return Verdict.NEEDS_ACTION, summary, f"When you are content with it, run: nomad deployment promote {short}"
    pace = f"max_parallel is {group.Update.MaxParallel}, and " if group.Update else ""
    summary = f"Held by its rollout: {pace}{state.HealthyAllocs} of the {state.PlacedAllocs} placed so far are healthy."
    return Verdict.CLEARS, summary, "Clears as the new copies become healthy."
