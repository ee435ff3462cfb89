"""Explains pending builds from their preparation, their pipeline, and the other unfinished builds."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from dashboard.facts import Evidence, Explanation, Reason, Verdict, Wait
from dashboard.sources.concourse import wire
from dashboard.sources.concourse.pipelines import DEFAULT_CHECK_EVERY, CachedPipeline, Input, JobConfig
from dashboard.sources.concourse.wire import BLOCKING
from dashboard.wording import clipped, clock_time, listed

CHECKING = "checking for latest available versions"
UNRESOLVED = "input is not included in resolved candidates"
SCHEDULER_PASS = 12  # The scheduler visits a job every 10 s, so most healthy builds are pending for a moment.
LONG_CHECK = 300
MOST_HOLDERS = 100
Preparation = wire.Preparation | None  # This is None when Concourse would not give it.


class PendingCause(NamedTuple):
    verdict: Verdict
    description: str
    advice: str


def reasons_of(preparation: Preparation) -> dict[str, str]:
    return preparation.missing_input_reasons or {} if preparation else {}


def is_paused(preparation: Preparation) -> bool:
    return bool(preparation and BLOCKING in (preparation.paused_pipeline, preparation.paused_job))


def input_errors(build: wire.Build, preparation: Preparation) -> dict[str, str]:
    """Returns the error of each input.

    A rerun has none: it takes its original's versions, while the preparation speaks of the job's next ones.
    """
    errors = {name: text for name, text in sorted(reasons_of(preparation).items()) if text != CHECKING}
    # An input is left unresolved when another one fails.
    return {} if build.rerun_of else {name: text for name, text in errors.items() if text != UNRESOLVED} or errors


class PipelineBuilds:
    """The unfinished builds of one pipeline are grouped here by job."""

    def __init__(self, builds: Iterable[tuple[wire.Build, Preparation]]) -> None:
        self.running: dict[str, list[wire.Build]] = {}
        self.first: dict[str, wire.Build] = {}  # This is each job's oldest pending build that is free to start.
        self.granted: dict[str, wire.Build] = {}  # A pending build keeps its slot while it waits for inputs.
        self.stuck: set[int] = set()  # These builds lack the version of an input.
        for build, preparation in sorted(builds, key=lambda pair: pair[0].scheduling_order):
            if not build.pending:
                self.running.setdefault(build.job_name, []).append(build)
            elif preparation and not is_paused(preparation):
                if input_errors(build, preparation):
                    self.stuck.add(build.id)
                else:
                    self.first.setdefault(build.job_name, build)
                if preparation.max_running_builds != BLOCKING and reasons_of(preparation):
                    self.granted.setdefault(build.job_name, build)


@dataclass
class PendingExplainer:
    """The explainer tries each possible cause of one pending build in turn, and gives the first that applies."""

    build: wire.Build
    preparation: Preparation
    pipeline: CachedPipeline
    builds: PipelineBuilds
    age: float
    now: float
    waits_for_checks: bool  # From 8.2 a build waits for overdue checks, and its preparation does not say so.
    scheduler_paused: bool

    @property
    def job(self) -> JobConfig:
        return self.pipeline.digest.jobs.get(self.build.job_name) or JobConfig()

    def explain(self) -> Wait:
        if self.preparation is None:
            advice = "Open the build in Concourse. whywait keeps asking."
            return wait(Reason.UNKNOWN, Verdict.UNKNOWN, "Pending, and Concourse did not say why.", advice)
        found = self.paused(self.preparation) or self.without_version() or self.in_flight(self.preparation)
        return found or self.unscheduled() or self.being_checked() or self.unexplained(self.preparation)

    def paused(self, preparation: wire.Preparation) -> Wait | None:
        build = self.build
        if preparation.paused_pipeline == BLOCKING:
            what, advice = (
                f"pipeline {build.pipeline}",
                "Unpause the pipeline, on its page or with fly unpause-pipeline.",
            )
            if preparation.paused_job == BLOCKING:
                advice += f" Its job {build.job_name} is paused as well."
        elif preparation.paused_job == BLOCKING:
            what, advice = f"job {build.key.job}", "Unpause the job, on its page or with fly unpause-job."
        else:
            return None
        reported = Evidence("scheduler", f"The build's preparation says that {what} is paused.")
        return wait(Reason.PAUSED, Verdict.NEEDS_ACTION, f"Paused: {what} is paused.", advice, [reported])

    def without_version(self) -> Wait | None:
        errors = input_errors(self.build, self.preparation)
        causes = [self.about_input(name, text) for name, text in errors.items()]
        evidence = [Evidence("scheduler", f"Input {name}: {clipped(text, 300)}.") for name, text in errors.items()]
        for resource in filter(None, map(self.resource_of, errors)):
            if (check := resource.build) and check.status in ("failed", "errored"):
                error = self.pipeline.check_errors.get(check.id, "").rstrip(".")
                ending = f"{check.status}: {error}" if error else check.status
                evidence.append(Evidence("scheduler", f"The latest check of {resource.name} {ending}."))
        return inputs_wait(causes, evidence)

    def about_input(self, name: str, text: str) -> PendingCause:
        wanted, resource = self.input_of(name), self.resource_of(name)
        check = resource.build if resource else None
        subject, act = self.input_title(name), Verdict.NEEDS_ACTION
        if text.startswith("no satisfiable builds"):
            upstream = f"job{'s' if len(wanted.passed) > 1 else ''} {listed(wanted.passed, 6)}"
            upstream = upstream if wanted.passed else "the jobs that it must pass"
            description = f"{subject} has no version that passed {upstream}"
            jobs = [job for job in self.builds.running if any(fnmatchcase(job, glob) for glob in wanted.passed)]
            if busy := [build.title for job in jobs for build in self.builds.running[job]]:
                return PendingCause(
                    Verdict.CLEARS, description, f"Clears if {listed(busy, joint='or')}, now running, succeeds."
                )
            return PendingCause(act, description, f"Get a build of {upstream} to succeed with the same version.")
        pin = text.removesuffix(" not found") if text.startswith("pinned version") else ""
        if not pin and text not in ("latest version of resource not found", "version of resource not found"):
            return PendingCause(Verdict.UNKNOWN, f"{subject}: {clipped(text, 200)}", "Look at the resource's versions.")
        lacks = f"{subject} lacks its {clipped(pin, 200)}" if pin else f"{subject} has no version"
        if check and check.status in ("failed", "errored"):
            advice = f"Mend the source or the credentials of {wanted.resource}; fly check-resource shows the error."
            return PendingCause(act, f"{lacks}, and its check fails", advice)
        if pin:
            return PendingCause(
                act, lacks, f"Correct or remove the pin on {wanted.resource}, or check from that version."
            )
        if check and check.status == "started":
            running = self.running_check(name, check)
            return running._replace(description=f"{lacks} yet, and its check has been running{since(check)}")
        if check and check.status == "succeeded":
            return PendingCause(
                act, f"{lacks}: its check found none", "Publish a version, enable one, or mend its source."
            )
        return PendingCause(Verdict.UNKNOWN, lacks, f"Run fly check-resource on {wanted.resource}.")

    def running_check(self, name: str, check: wire.Check) -> PendingCause:
        description = f"the check of {self.input_title(name)} has been running{since(check)}"
        if 0 < check.start_time < self.now - LONG_CHECK:
            return PendingCause(
                Verdict.UNKNOWN, description, "The check may hang: look at its output, and at what it contacts."
            )
        return PendingCause(Verdict.CLEARS, description, "Clears when the check ends.")

    def in_flight(self, preparation: wire.Preparation) -> Wait | None:
        """Explains a wait for another build.

        The `max_running_builds` flag covers the whole job and can lag, so it is believed only when a build can be
        named.
        """
        build, job, builds = self.build, self.job, self.builds
        flagged, groups = preparation.max_running_builds == BLOCKING, set(job.serial_groups)
        others = self.pipeline.digest.jobs.items() if groups else ()
        competing_jobs = [
            build.job_name,
            *(n for n, o in others if n != build.job_name and groups & set(o.serial_groups)),
        ]
        holders = sorted(
            (held for name in competing_jobs for held in builds.running.get(name, ())), key=lambda held: held.id
        )
        full = 0 < job.limit <= len(holders) or (flagged and not job.limit and bool(holders))
        if full:
            verb = "is" if len(holders) == 1 else "are"
            state = f"{listed([held.title for held in holders[:MOST_HOLDERS]], 5)} {verb} running"
            advice = f"Clears when {'that build' if len(holders) == 1 else 'one of them'} ends or is aborted."
        elif flagged and (ahead := self.ahead(competing_jobs)):
            state, holders = f"{ahead.title}, also pending, comes first", [ahead, *holders]
            advice = f"See why {ahead.title} waits, or abort it."
        else:
            return None
        shared = [g for g in job.serial_groups if any(g in self.groups_of(held) for held in holders)]
        most = "one build" if job.limit == 1 else f"at most {job.limit:,} builds"
        if len(competing_jobs) > 1 or groups - {build.job_name}:
            rule = f"serial group {listed(shared or job.serial_groups)} runs {most} at a time"
        elif job.limit:
            rule = f"the job runs {most} at a time"
        else:
            rule = "the job limits its builds in flight"
        evidence = [Evidence("scheduler", "The job's max_running_builds is blocking.")] if flagged else []
        evidence.append(Evidence("inferred", "The holder is worked out from the configuration and the open builds."))
        if full and (ahead := self.ahead(competing_jobs)):
            evidence.append(Evidence("inferred", f"{ahead.title} is pending too, and is first in line."))
        summary = f"Waiting for another build: {rule}, and {state}."
        verdict = Verdict.UNKNOWN if holders[0].id in builds.stuck else Verdict.CLEARS
        return wait(Reason.MAX_IN_FLIGHT, verdict, summary, advice, evidence, holders)

    def ahead(self, competing_jobs: list[str]) -> wire.Build | None:
        granted = [self.builds.granted[name] for name in competing_jobs[1:] if name in self.builds.granted]
        firsts = [self.builds.first[name] for name in competing_jobs if name in self.builds.first]
        older = [first for first in firsts if first.scheduling_order < self.build.scheduling_order]
        return min(granted or older, key=lambda build: build.scheduling_order, default=None)

    def groups_of(self, build: wire.Build) -> tuple[str, ...]:
        return self.pipeline.digest.jobs.get(build.job_name, self.job).serial_groups

    def unscheduled(self) -> Wait | None:
        if not self.scheduler_paused:
            return None
        summary, advice = "Concourse's scheduler is paused, so no build starts.", "Have an admin unpause it."
        reported = Evidence("scheduler", "The scheduler component is paused.")
        return wait(Reason.SCHEDULER, Verdict.NEEDS_ACTION, summary, advice, [reported])

    def being_checked(self) -> Wait | None:
        if self.build.rerun_of:
            return None
        # The preparation blames pinned and `passed` inputs too, though the scheduler does not wait for them.
        names = [name for name in sorted(reasons_of(self.preparation)) if self.takes_latest(name)]
        evidence = Evidence("scheduler", "A build triggered by hand waits for a new check of each input.")
        if not names and self.waits_for_checks and not self.build.created_by:
            names = list(self.overdue())
            why = "Its preparation shows nothing, but Concourse also waits for overdue checks of non-triggering inputs."
            evidence = Evidence("inferred", why)
        checks = {name: resource.build for name in names if (resource := self.resource_of(name)) and resource.build}
        running = [self.running_check(name, check) for name, check in checks.items() if check.status == "started"]
        advice = "Clears when the check has run. fly check-resource runs it now."
        due = [PendingCause(Verdict.CLEARS, f"{self.input_title(name)} is due for a check", advice) for name in names]
        return inputs_wait(running or due, [evidence])

    def overdue(self) -> Iterator[str]:
        for name, wanted in self.job.inputs.items():
            if wanted.trigger or not self.takes_latest(name) or not (resource := self.resource_of(name)):
                continue
            every = self.pipeline.digest.check_every.get(resource.name, DEFAULT_CHECK_EVERY)
            # Only a check that was due before the build was created holds it.
            if not resource.last_checked or resource.last_checked + every < self.now - self.age:
                yield name

    def unexplained(self, preparation: wire.Preparation) -> Wait:
        build, first = self.build, self.builds.first.get(self.build.job_name)
        evidence = list(self.ruled_out(preparation))
        if first and first.scheduling_order < build.scheduling_order:
            summary = f"Pending with no reason reported, behind {first.title}, an older build of the job."
            advice = f"A job's builds start in order: see why {first.title} waits."
            return wait(Reason.UNKNOWN, Verdict.UNKNOWN, summary, advice, evidence, [first])
        if self.age < SCHEDULER_PASS:
            summary = "Pending with nothing in its way: Concourse's scheduler has yet to start it."
            return wait(Reason.UNKNOWN, Verdict.CLEARS, summary, "This usually takes a few seconds.", evidence)
        advice = "Have an admin check that the scheduler is not paused, and look at the web node and its database."
        if build.rerun_of:
            advice = f"If #{build.rerun_of.name} never got its inputs, a rerun cannot start: trigger a new build."
        summary = (
            "Pending, and Concourse reports no reason: it is not paused, and no build or input is seen to hold it."
        )
        return wait(Reason.UNKNOWN, Verdict.UNKNOWN, summary, advice, evidence)

    def ruled_out(self, preparation: wire.Preparation) -> Iterator[Evidence]:
        yield Evidence("scheduler", "Ruled out: neither the pipeline nor the job is paused.")
        if preparation.max_running_builds == BLOCKING:
            yield Evidence("inferred", "The job's max_running_builds is blocking, but no build is seen to fill it.")
        else:
            yield Evidence("scheduler", "Ruled out: max_in_flight and serial groups are not blocking.")
        if self.build.rerun_of:
            yield Evidence("known", "A rerun uses the inputs of its original, on which Concourse does not report.")
        elif preparation.inputs_satisfied == BLOCKING:
            yield Evidence(
                "inferred", "Inputs are reported as blocking, but none that the scheduler waits for is named."
            )
        else:
            yield Evidence("scheduler", "Ruled out: its inputs are satisfied.")
        yield Evidence("known", "Ruled out: workers, which Concourse looks for only after a build has started.")

    def input_of(self, name: str) -> Input:
        return self.job.inputs.get(name) or Input(name)

    def resource_of(self, name: str) -> wire.Resource | None:
        return self.pipeline.resources.get(self.input_of(name).resource)

    def input_title(self, name: str) -> str:
        resource = self.input_of(name).resource
        return name if resource == name else f"{name} (resource {resource})"

    def takes_latest(self, name: str) -> bool:
        """Returns whether an input needs a check.

        A `version` on the get does not spare the check: only a pin on the resource does.
        """
        wanted, resource = self.input_of(name), self.resource_of(name)
        return not (wanted.passed or (resource and resource.pinned_version))


def since(check: wire.Check) -> str:
    return f" since {clock_time(check.start_time)}" if 0 < check.start_time < 10**11 else ""


def inputs_wait(causes: list[PendingCause], evidence: list[Evidence]) -> Wait | None:
    if not causes:
        return None
    causes = sorted(causes, key=lambda cause: list(Verdict).index(cause.verdict))
    more = f"; and {len(causes) - 4:,} more" if len(causes) > 4 else ""
    description = "; ".join(cause.description for cause in causes[:4]) + more
    summary = f"Waiting for {'an input' if len(causes) == 1 else 'inputs'}: {description}."
    return wait(Reason.INPUTS, causes[0].verdict, summary, causes[0].advice, evidence[:50])


def wait(
    reason: Reason,
    verdict: Verdict,
    summary: str,
    advice: str,
    evidence: Iterable[Evidence] = (),
    holders: list[wire.Build] | None = None,
) -> Wait:
    """Builds a wait.

    Concourse gives no time of creation, so a pending build has always waited longer than whywait knows.
    """
    keys = tuple(build.key for build in (holders or [])[:MOST_HOLDERS])
    return Wait(Explanation(reason, verdict, summary, advice, tuple(evidence)), at_least=True, holders=keys)
