"""Explains pending builds from their preparation, their pipeline, and the other unfinished builds."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from dashboard.facts import Evidence, Explanation, Reason, Verdict, Wait
from dashboard.sources.concourse import fly, wire
from dashboard.sources.concourse.dependencies import Blocker, Condition
from dashboard.sources.concourse.inputs import InputExplainer, PendingCause
from dashboard.sources.concourse.pipeline_builds import Competitors, PipelineBuilds, Preparation
from dashboard.sources.concourse.pipelines import JobConfig
from dashboard.sources.concourse.wire import BLOCKING
from dashboard.sources.concourse.workers import Fleet
from dashboard.wording import listed

SCHEDULER_PASS = 12  # The scheduler visits a job every 10 s, so most healthy builds are pending for a moment.
FLAG_LAG = SCHEDULER_PASS + 4  # A preparation is read every 4 s.
MOST_HOLDERS = 100
FLAGGED = Evidence("scheduler", "The job's max_running_builds is blocking.")


@dataclass
class PendingExplainer:
    """The explainer finds every cause of one pending build. The first gives the words, and all must clear."""

    build: wire.Build
    preparation: Preparation
    builds: PipelineBuilds
    fleet: Fleet
    age: float
    now: float
    steady_since: float  # The preparation has not changed since this time.
    sees_workers: bool
    waits_for_checks: bool  # From 8.2 a build waits for overdue checks, and its preparation does not say so.
    scheduler_paused: bool

    @property
    def job(self) -> JobConfig:
        return self.builds.job(self.build.job_name)

    @property
    def competitors(self) -> Competitors:
        return self.builds.competitors(self.build.job_name)

    @property
    def changed_at(self) -> float:
        """Returns when the preparation last changed, or a build that shared the job's limit last ended."""
        return max(self.steady_since, self.competitors.last_end if self.job.limit else 0)

    @property
    def just_changed(self) -> bool:
        return self.now - self.changed_at < FLAG_LAG

    def explain(self) -> Wait:
        """Returns the wait with its own verdict, and adds all that it depends on to the build's condition."""
        causes, end = self.causes(), self.builds.ends[self.build.id]
        for found in causes:
            end.parts += found.needs
            if (said := found.explanation).verdict != Verdict.CLEARS:
                problem = f"{self.build.title} is held up: {said.summary.partition(': ')[2] or said.summary}"
                end.parts.append(Condition(blocker=Blocker(said.verdict, problem, said.advice, self.build.team_name)))
        holders = tuple(build.key for build in causes[0].holders[:MOST_HOLDERS])
        # Concourse gives no time of creation, so a pending build has always waited longer than whywait knows.
        return Wait(causes[0].explanation, at_least=True, holders=holders)

    def causes(self) -> list[PendingCause]:
        if (preparation := self.preparation) is None:
            advice = "Open the build in Concourse. whywait keeps asking."
            return [cause(Reason.UNKNOWN, Verdict.UNKNOWN, "Pending, and Concourse did not say why.", advice)]
        if paused := self.paused(preparation):
            return [paused]
        inputs = InputExplainer(self.build, preparation, self.builds, self.fleet, self.age, self.now, self.sees_workers)
        found = list(filter(None, (inputs.without_version(), self.in_flight(preparation), self.unscheduled())))
        if not found and (stuck := self.stuck_at_limit(preparation)):
            return [stuck]
        # Concourse begins a build's checks only once nothing else holds it.
        free_for = 0 if found else min(self.age, self.now - self.changed_at)
        if checked := inputs.being_checked(free_for, waits_for_checks=self.waits_for_checks):
            found.append(checked)
        return found or [self.unexplained(preparation)]

    def paused(self, preparation: wire.Preparation) -> PendingCause | None:
        build = self.build
        unpause_job = fly.command("unpause-job", job=build.key.job, team=build.team_name)
        if preparation.paused_pipeline == BLOCKING:
            what = f"pipeline {build.pipeline}"
            advice = f"Unpause it: {fly.command('unpause-pipeline', pipeline=build.pipeline, team=build.team_name)}."
            if preparation.paused_job == BLOCKING:
                advice += f" Its job {build.job_name} is paused as well: {unpause_job}."
        elif preparation.paused_job == BLOCKING:
            what, advice = f"job {build.key.job}", f"Unpause it: {unpause_job}."
        else:
            return None
        summary = f"Paused: {what} is paused."
        if preparation.paused_pipeline == BLOCKING and self.builds.pipeline.archived:
            summary = f"Paused: {what} is archived."
            advice = "An archived pipeline cannot be unpaused until it is set again with `fly set-pipeline`."
        reported = Evidence("scheduler", f"The build's preparation says that {what} is paused.")
        return cause(Reason.PAUSED, Verdict.NEEDS_ACTION, summary, advice, [reported])

    def in_flight(self, preparation: wire.Preparation) -> PendingCause | None:
        """Explains a wait for a build that can be named. The `max_running_builds` flag covers the job and can lag."""
        limit, flagged = self.job.limit, preparation.max_running_builds == BLOCKING
        holders, ahead = self.competitors.running, self.ahead()
        evidence = [FLAGGED] if flagged else []
        evidence.append(Evidence("inferred", "The holder is worked out from the configuration and the open builds."))
        if 0 < limit <= len(holders) or (flagged and not limit and holders):
            titles = listed([held.title for held in holders[:5]], 5, total=len(holders))
            state = f"{titles} {'is' if len(holders) == 1 else 'are'} running"
            advice = f"Clears when {'that build' if len(holders) == 1 else 'one of them'} ends or is aborted."
            needs = [self.competitors.slot]
            if ahead:
                evidence.append(Evidence("inferred", f"{ahead.title} is pending too, and is first in line."))
                if ahead.scheduling_order < self.build.scheduling_order:
                    needs.append(self.builds.ends[ahead.id])
        elif flagged and (ahead := ahead or self.paused_holder()):
            place = "may hold the slot" if ahead in self.competitors.paused[:1] else "comes first"
            state, holders = f"{ahead.title}, also pending, {place}", [ahead, *holders[:MOST_HOLDERS]]
            advice, needs = f"Clears after {ahead.title}.", [self.builds.ends[ahead.id]]
        else:
            return None
        summary = f"Waiting for another build: {self.rule(holders)}, and {state}."
        return cause(Reason.MAX_IN_FLIGHT, Verdict.CLEARS, summary, advice, evidence, holders)._replace(needs=needs)

    def ahead(self) -> wire.Build | None:
        granted = (build for build in self.competitors.granted if build.job_name != self.build.job_name)
        older = (build for build in self.competitors.first[:1] if build.scheduling_order < self.build.scheduling_order)
        return next(granted, None) or next(older, None)

    def paused_holder(self) -> wire.Build | None:
        return None if self.just_changed else next(iter(self.competitors.paused), None)

    def rule(self, holders: Sequence[wire.Build]) -> str:
        job = self.job
        most = "one build" if job.limit == 1 else f"at most {job.limit:,} builds"
        if self.competitors.jobs > 1 or set(job.serial_groups) - {self.build.job_name}:
            held = {group for build in holders for group in self.builds.job(build.job_name).serial_groups}
            shared = [group for group in job.serial_groups if group in held]
            return f"serial group {listed(shared or job.serial_groups)} runs {most} at a time"
        return f"the job runs {most} at a time" if job.limit else "the job limits its builds in flight"

    def stuck_at_limit(self, preparation: wire.Preparation) -> PendingCause | None:
        """Explains a limit that stays reached though no build fills it, as when a rerun and a build deadlock."""
        if preparation.max_running_builds != BLOCKING or not self.job.limit or self.just_changed:
            return None
        running = self.competitors.running
        count = f"only {len(running):,} {'is' if len(running) == 1 else 'are'}" if running else "none is"
        summary = (
            f"Stuck at its limit: {self.rule(running)}, and Concourse counts that as reached, though {count} running."
        )
        advice = (
            f"Abort {self.build.title} with {fly.abort(self.build)}, and trigger it again. "
            "If it stays pending, have an admin check the scheduler."
        )
        verdict = Verdict.UNKNOWN if running else Verdict.NEEDS_ACTION
        return cause(Reason.MAX_IN_FLIGHT, verdict, summary, advice, [FLAGGED], holders=running)

    def unscheduled(self) -> PendingCause | None:
        if not self.scheduler_paused:
            return None
        summary, advice = "Concourse's scheduler is paused, so no build starts.", "Have an admin unpause it."
        reported = Evidence("scheduler", "The scheduler component is paused.")
        return cause(Reason.SCHEDULER, Verdict.NEEDS_ACTION, summary, advice, [reported])

    def unexplained(self, preparation: wire.Preparation) -> PendingCause:
        build, first = self.build, self.builds.first.get(self.build.job_name)
        evidence = list(self.ruled_out(preparation))
        if first and first.scheduling_order < build.scheduling_order:
            summary = f"Pending with no reason reported, behind {first.title}, an older build of the job."
            advice = f"A job's builds start in order, so it clears when {first.title} has started."
            needs = [self.builds.ends[first.id]]
            return cause(Reason.UNKNOWN, Verdict.CLEARS, summary, advice, evidence, [first])._replace(needs=needs)
        if self.age < SCHEDULER_PASS or self.just_changed:
            summary = "Pending with nothing in its way: Concourse's scheduler has yet to start it."
            return cause(Reason.UNKNOWN, Verdict.CLEARS, summary, "This usually takes a few seconds.", evidence)
        advice = "Have an admin check that the scheduler is not paused, and look at the web node and its database."
        if build.rerun_of:
            advice = f"If #{build.rerun_of.name} never got its inputs, a rerun cannot start: trigger a new build."
        summary = (
            "Pending, and Concourse reports no reason: it is not paused, and no build or input is seen to hold it."
        )
        return cause(Reason.UNKNOWN, Verdict.UNKNOWN, summary, advice, evidence)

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


def cause(
    reason: Reason,
    verdict: Verdict,
    summary: str,
    advice: str,
    evidence: Iterable[Evidence] = (),
    holders: Sequence[wire.Build] = (),
) -> PendingCause:
    return PendingCause(Explanation(reason, verdict, summary, advice, tuple(evidence)), holders=holders)
