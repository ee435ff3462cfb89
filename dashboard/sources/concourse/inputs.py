"""Explains why a pending build lacks an input, or waits for a check of one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dashboard.facts import Evidence, Explanation, Reason, Verdict
from dashboard.sources.concourse import fly, wire
from dashboard.sources.concourse.dependencies import RANKS, Condition
from dashboard.sources.concourse.pipeline_builds import CHECKING, PipelineBuilds, Preparation, input_errors, reasons_of
from dashboard.sources.concourse.pipelines import DEFAULT_CHECK_EVERY, CheckProgress, Input
from dashboard.sources.concourse.workers import NO_WORKERS, Fleet
from dashboard.wording import clipped, clock_time, listed

LONG_CHECK = 300
REPEATED_FAILURES = 3
FAILED = ("failed", "errored")


class PendingCause(NamedTuple):
    """A cause gives one reason why a build is pending, with the conditions on which its verdict depends."""

    explanation: Explanation
    needs: Sequence[Condition] = ()
    holders: Sequence[wire.Build] = ()


class InputCause(NamedTuple):
    """This is what holds up one input. `combined` joins those of a build into one `PendingCause`."""

    verdict: Verdict
    description: str
    advice: str
    needs: Sequence[Condition] = ()


@dataclass
class InputExplainer:
    """Explains the inputs of one pending build."""

    build: wire.Build
    preparation: Preparation
    builds: PipelineBuilds
    fleet: Fleet
    age: float  # The build has been pending for this many seconds.
    now: float
    sees_workers: bool

    def without_version(self) -> PendingCause | None:
        """Explains the inputs for which Concourse has found no version, if there are any."""
        errors = input_errors(self.build, self.preparation)
        causes = [self.about_input(name, text) for name, text in errors.items()]
        evidence = [Evidence("scheduler", f"Input {name}: {clipped(text, 300)}.") for name, text in errors.items()]
        if self.build.rerun_of:
            why = (
                "A rerun has its own versions, but Concourse gives a limited job no slot while its inputs are missing."
            )
            evidence.append(Evidence("inferred", why))
        return combined(causes, [*evidence, *self.failed_checks(list(errors))])

    def failed_checks(self, names: Sequence[str]) -> Iterator[Evidence]:
        for resource in filter(None, map(self.resource_of, names)):
            if (check := resource.build) and check.status in FAILED:
                error = self.progress_of(check).error.rstrip(".")
                ending = f"{check.status}: {error}" if error else check.status
                yield Evidence("scheduler", f"The latest check of {resource.name} {ending}.")

    def about_input(self, name: str, text: str) -> InputCause:
        if text.startswith("no satisfiable builds"):
            return self.about_upstream(name)
        resource, check = self.input_of(name).resource, self.check_of(name)
        subject = self.input_title(name)
        pin = text.removesuffix(" not found") if text.startswith("pinned version") else ""
        if not pin and text not in ("latest version of resource not found", "version of resource not found"):
            return InputCause(Verdict.UNKNOWN, f"{subject}: {clipped(text, 200)}", "Look at the resource's versions.")
        lacks = f"{subject} lacks its {clipped(pin, 200)}" if pin else f"{subject} has no version"
        if check and check.status in FAILED:
            advice = self.failed_check_advice(resource, check)
            return InputCause(Verdict.NEEDS_ACTION, f"{lacks}, and its check fails", advice)
        if pin:
            advice = f"Correct or remove the pin on {resource}, or check from that version."
            return InputCause(Verdict.NEEDS_ACTION, lacks, advice)
        if check and check.status == "started":
            return self.running_check(f"{lacks} yet, and its check", resource, check)
        if check and check.status == "succeeded":
            advice = "Publish a version, enable one, or mend its source."
            return InputCause(Verdict.NEEDS_ACTION, f"{lacks}: its check found none", advice)
        return InputCause(Verdict.UNKNOWN, lacks, f"Check it now: {fly.check(self.build, resource)}.")

    def failed_check_advice(self, resource: str, check: wire.Check) -> str:
        error = self.progress_of(check).error
        if NO_WORKERS.search(error):
            shortage = self.fleet.explain_no_workers(self.build.team_name, error)
            return (
                f"The check found no worker{f': {shortage}' if shortage else ''}. Add one, or correct its tags or type."
            )
        return f"Mend the source or the credentials of {resource}; {fly.check(self.build, resource)} shows the error."

    def about_upstream(self, name: str) -> InputCause:
        passed, builds = self.input_of(name).passed, self.builds
        upstream = (
            f"job{'s' if len(passed) > 1 else ''} {listed(passed, 6)}" if passed else "the jobs that it must pass"
        )
        description = f"{self.input_title(name)} has no version that passed {upstream}"
        jobs = list(dict.fromkeys(job for glob in passed for job in builds.jobs_matching(glob)))
        if not (busy := [job for job in jobs if job in builds.unfinished]):
            advice = f"Get a build of {upstream} to succeed with the same version."
            return InputCause(Verdict.NEEDS_ACTION, description, advice)
        needs = [builds.next_end(job) for job in busy]
        for job in jobs:
            latest = builds.finished(job)[:REPEATED_FAILURES]
            if job not in builds.unfinished and not (latest and latest[0].status == "succeeded"):
                trigger = fly.command("trigger-job", job=f"{self.build.pipeline}/{job}", team=self.build.team_name)
                description += f", and {job} has no build under way and no recent success"
                return InputCause(Verdict.UNKNOWN, description, f"Unless it triggers by itself, run {trigger}.", needs)
            if sum(build.failed for build in latest) == REPEATED_FAILURES:
                description += f", and the last {REPEATED_FAILURES} builds of {job} failed"
                return InputCause(Verdict.UNKNOWN, description, f"Find out why {latest[0].title} failed.", needs)
        titles = [builds.unfinished[job][0].title for job in busy]
        advice = f"Clears if {listed(titles)} {'succeeds' if len(titles) == 1 else 'succeed'}."
        return InputCause(Verdict.CLEARS, description, advice, needs)

    def running_check(self, subject: str, resource: str, check: wire.Check) -> InputCause:
        progress = self.progress_of(check)
        since = f" since {clock_time(check.start_time)}" if 0 < check.start_time < 10**11 else ""
        if progress.waits_for_worker:
            advice = "The workers that match are at their limit of containers or volumes: raise it, or add a worker."
            return InputCause(Verdict.UNKNOWN, f"{subject} has been waiting for a worker{since}", advice)
        description = f"{subject} has been running{since}{f' on {progress.worker}' if progress.worker else ''}"
        worker = self.fleet.workers.get(progress.worker)
        if worker and worker.state == "stalled":
            advice = f"Bring the worker back, or prune it: {fly.prune(worker.name)}."
            return InputCause(Verdict.NEEDS_ACTION, f"{description}, which is stalled", advice)
        if progress.worker and not worker and self.sees_workers:
            advice = f"Start another check: {fly.check(self.build, resource)}."
            return InputCause(Verdict.UNKNOWN, f"{description}, which Concourse no longer lists", advice)
        if is_long(check, self.now):
            advice = "The check may hang: look at its output, and at what it contacts."
            return InputCause(Verdict.UNKNOWN, description, advice)
        return InputCause(Verdict.CLEARS, description, "Clears when the check ends.")

    def being_checked(self, free_for: float, *, waits_for_checks: bool) -> PendingCause | None:
        """Explains the inputs that await a check. Nothing else has held the build for the last `free_for` seconds."""
        if self.build.rerun_of:
            return None
        # The preparation blames pinned and `passed` inputs too, though the scheduler does not wait for them.
        reasons = sorted(reasons_of(self.preparation).items())
        names = [name for name, text in reasons if text == CHECKING and self.takes_latest(name)]
        evidence = Evidence("scheduler", "A build triggered by hand waits for a new check of each input.")
        if not reasons and waits_for_checks and not self.build.created_by:
            names = list(self.overdue())
            why = "Its preparation shows nothing, but Concourse also waits for overdue checks of non-triggering inputs."
            evidence = Evidence("inferred", why)
        return combined([self.about_check(name, free_for) for name in names], [evidence, *self.failed_checks(names)])

    def about_check(self, name: str, free_for: float) -> InputCause:
        resource, check, title = self.input_of(name).resource, self.check_of(name), self.input_title(name)
        if check and check.status == "started":
            return self.running_check(f"the check of {title}", resource, check)
        due, command = f"{title} is due for a check", fly.check(self.build, resource)
        if self.sees_workers and not self.fleet.any_running:
            return InputCause(Verdict.NEEDS_ACTION, f"{due}, and no worker is running", "Start a worker.")
        if check and check.status in FAILED:
            advice = self.failed_check_advice(resource, check)
            return InputCause(Verdict.UNKNOWN, f"{due}, and its last one {check.status}", advice)
        if free_for > LONG_CHECK:
            return InputCause(Verdict.UNKNOWN, f"{due}, which Concourse has not begun", f"Run it now: {command}.")
        return InputCause(Verdict.CLEARS, due, f"Clears when the check has run. {command} runs it now.")

    def overdue(self) -> Iterator[str]:
        for name, wanted in self.builds.job(self.build.job_name).inputs.items():
            if wanted.trigger or not self.takes_latest(name) or not (resource := self.resource_of(name)):
                continue
            every = self.builds.pipeline.digest.check_every.get(resource.name, DEFAULT_CHECK_EVERY)
            # Only a check that was due before the build was created holds it.
            if not resource.last_checked or resource.last_checked + every < self.now - self.age:
                yield name

    def input_of(self, name: str) -> Input:
        return self.builds.job(self.build.job_name).inputs.get(name) or Input(name)

    def resource_of(self, name: str) -> wire.Resource | None:
        return self.builds.pipeline.resources.get(self.input_of(name).resource)

    def input_title(self, name: str) -> str:
        resource = self.input_of(name).resource
        return name if resource == name else f"{name} (resource {resource})"

    def takes_latest(self, name: str) -> bool:
        """Returns whether an input needs a check.

        A `version` on the get does not spare the check: only a pin on the resource does.
        """
        wanted, resource = self.input_of(name), self.resource_of(name)
        return not (wanted.passed or (resource and resource.pinned_version))

    def check_of(self, name: str) -> wire.Check | None:
        return resource.build if (resource := self.resource_of(name)) else None

    def progress_of(self, check: wire.Check) -> CheckProgress:
        return self.builds.pipeline.checks.get(check.id) or CheckProgress()


def is_long(check: wire.Check, now: float) -> bool:
    return 0 < check.start_time < now - LONG_CHECK


def combined(causes: list[InputCause], evidence: list[Evidence]) -> PendingCause | None:
    if not causes:
        return None
    causes = sorted(causes, key=lambda cause: RANKS[cause.verdict])
    more = f"; and {len(causes) - 4:,} more" if len(causes) > 4 else ""
    description = "; ".join(cause.description for cause in causes[:4]) + more
    summary = f"Waiting for {'an input' if len(causes) == 1 else 'inputs'}: {description}."
    explanation = Explanation(Reason.INPUTS, causes[0].verdict, summary, causes[0].advice, tuple(evidence[:50]))
    return PendingCause(explanation, [need for cause in causes for need in cause.needs])
