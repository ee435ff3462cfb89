"""Explains a running copy that its deployment has not found healthy."""

import re
from collections.abc import Iterable, Iterator
from urllib.parse import quote

from dashboard.facts import Evidence, Explanation, Reason, Verdict
from dashboard.sources.nomad import wire
from dashboard.sources.nomad.jobs import AllocationState
from dashboard.sources.nomad.lookups import Lookup
from dashboard.sources.nomad.wire import NANO
from dashboard.sources.scrub import scrubbed
from dashboard.wording import clipped, duration, listed

# A check first runs before its service listens, so an ordinary copy passes one interval later. It gets these seconds
# on top of that.
SLACK = 5
LONGEST_GRACE = 30  # A check that is seen to fail gets at most this many seconds for its second run.
UNNAMED = re.compile(r'service: (".*") check')  # Nomad gives this name to a check that has none.


def label_of(check: str) -> str:
    unnamed = UNNAMED.fullmatch(check)
    return f"on service {unnamed[1]}" if unnamed else f'"{check}"'


def checks_of(group: wire.Group) -> Iterator[tuple[wire.Service, wire.ServiceCheck]]:
    """Yields the checks that a deployment waits for."""
    for owner in (group, *(group.Tasks or ())):
        for service in owner.Services or ():
            yield from ((service, check) for check in service.Checks or () if check.OnUpdate != "ignore")


def awaited_by(placed: AllocationState) -> wire.Deployment | None:
    """Returns the deployment that waits for a copy to become healthy, or that failed without seeing it so."""
    job, allocation = placed.job, placed.latest
    deployment, healthy = job.deployment, allocation.DeploymentStatus and allocation.DeploymentStatus.Healthy
    if healthy or deployment is None or deployment.Status in ("successful", "cancelled"):
        return None
    placed_later = deployment.Status == "failed" and allocation.CreateIndex > deployment.ModifyIndex
    return (
        deployment
        if job.rollout(placed.group) and not (placed_later or job.is_outdated(placed.group, allocation))
        else None
    )


def explain_health(
    placed: AllocationState, deployment: wire.Deployment, results: object, now: float
) -> tuple[Explanation | None, float, float | None]:
    """Returns why a running copy is not healthy if that is overdue, since when, and when to check again.

    `results` is the answer to `check_lookups`, if there is one yet.
    """
    allocation, spec, job = placed.latest, placed.group.spec, placed.job.spec
    if not (job and spec and spec.Update):
        return None, now, None
    checks = list(checks_of(spec)) if spec.Update.HealthCheck == "checks" else []
    in_nomad = all(service.Provider == "nomad" for service, _ in checks)
    failing = failing_checks(spec, results.values()) if checks and isinstance(results, dict) and results else None
    passing = failing == () and in_nomad
    placed.passing, placed.passing_at = passing, now if placed.passing and not passing else placed.passing_at
    starts = (wire.seconds(state.StartedAt) or 0 for state in (allocation.TaskStates or {}).values())
    # An update in place leaves the tasks running, and has their health judged afresh.
    since = max(job.SubmitTime * NANO, allocation.CreateTime * NANO, placed.passing_at, *starts)
    marked = bool(allocation.DeploymentStatus and allocation.DeploymentStatus.Healthy is False)
    manual = spec.Update.HealthCheck == "manual"
    if not (marked or checks or manual) or (passing and (not marked or deployment.Status == "failed")):
        return None, since, None
    # Without the checks' results, a copy that passes them cannot be told from one that fails until min_healthy_time.
    longest = max((check.Interval for _, check in checks), default=0) * NANO
    due = (
        since
        + SLACK
        + (min(longest, LONGEST_GRACE) if failing or manual else longest + spec.Update.MinHealthyTime * NANO)
    )
    if now < due and not marked:
        return None, since, due
    where, short = f"{allocation.Name} ({allocation.ID[:8]}) on {allocation.NodeName}", deployment.ID[:8]
    evidence = [Evidence("scheduler", f"Deployment {short}: {deployment.StatusDescription}."), *events_of(allocation)]
    evidence += [Evidence("known", f"The check {label_of(name)} fails: {result}") for name, result in failing or ()]
    advice, show = "Read the task's log.", f"nomad alloc checks{placed.job.namespace_flag} {allocation.ID[:8]}"
    if failing:
        problem = "fails its check " + listed([label_of(name) for name, _ in failing])
        advice = f"See the check's output with: {show}"
    elif checks and not passing:
        names = list(dict.fromkeys(label_of(check.Name) for _, check in checks))
        problem = f"has not passed {'its check' if len(names) == 1 else 'all of its checks'} {listed(names)}"
        advice = f"See why {f'with: {show}' if in_nomad else 'in Consul.'}"
    elif manual:
        problem = 'must be marked healthy by hand, because health_check is "manual"'
        advice = f"Post its id as HealthyAllocationIDs to /v1/deployment/allocation-health/{deployment.ID}"
    else:
        problem = f"was not seen to be well for {duration(spec.Update.MinHealthyTime * NANO)} before its deadline"
    summary = f"Running, but not healthy: {where} {problem}."
    if deployment.Status == "failed":
        summary += " Its deployment failed."
        advice = f"Mend it, then run the job again. {advice}"
    elif marked:
        summary += " Nomad has marked it unhealthy, and does not look again."
        advice = f"Mend it, then run the job again. {advice}"
    verdict = Verdict.NEEDS_ACTION if marked or manual or deployment.Status == "failed" else Verdict.UNKNOWN
    return Explanation(Reason.UNHEALTHY, verdict, summary, advice, tuple(evidence)), since, None


def events_of(allocation: wire.NomadAllocation) -> Iterator[Evidence]:
    for task, state in (allocation.TaskStates or {}).items():
        for event in state.Events or ():
            if event.Type == "Alloc Unhealthy":
                yield Evidence("scheduler", f"{task}: {scrubbed(event.DisplayMessage)}", event.Time * NANO)


def check_lookups(placed: AllocationState) -> list[Lookup]:
    """Returns the request for a copy's check results, if Nomad runs any of its checks. Consul keeps the others'."""
    spec, allocation = placed.group.spec, placed.latest
    if not (spec and spec.Update and spec.Update.HealthCheck == "checks"):
        return []
    if not any(service.Provider == "nomad" for service, _ in checks_of(spec)):
        return []
    path = f"client/allocation/{quote(allocation.ID, safe='')}/checks"
    return [Lookup(path, dict[str, wire.CheckResult], allocation.Namespace)]


def failing_checks(spec: wire.Group, results: Iterable[wire.CheckResult]) -> tuple[tuple[str, str], ...]:
    """Returns the name and result of each check that holds up the deployment.

    An HTTP check's output is the service's own answer, which may hold anything, so only its status is kept.
    """
    awaited = {check.Name for _, check in checks_of(spec)}
    return tuple(
        sorted(
            (result.Check, f"HTTP {result.StatusCode}." if result.StatusCode else clipped(scrubbed(result.Output), 200))
            for result in results
            if result.Status != "success" and (result.Mode == "healthiness" or result.Check in awaited)
        )
    )
