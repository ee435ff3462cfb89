"""Explains the launches of a periodic job that `prohibit_overlap` skips. Nomad records a skip only in its debug log."""

from collections.abc import Collection
from datetime import datetime
from functools import lru_cache
from zoneinfo import ZoneInfo

import msgspec
from croniter import croniter

from dashboard.facts import Evidence, Explanation, Reason, Verdict, Wait
from dashboard.sources.nomad import wire
from dashboard.sources.nomad.jobs import JobState
from dashboard.sources.nomad.wire import NANO
from dashboard.wording import clock_time

LAUNCH = "/periodic-"
MOST_SCHEDULES = 100
LONGEST_SCHEDULE = 500


@lru_cache(4096)
def next_launch(schedule: str, zone: str, after: float) -> float | None:
    """Returns when a cron expression next matches, or None if it never does or cannot be read."""
    fields = schedule[:LONGEST_SCHEDULE].split()
    if len(fields) == 6:  # Nomad's sixth field is the year, and only a seventh adds seconds at the front.
        fields.insert(0, "0")
    try:
        start = datetime.fromtimestamp(after, ZoneInfo(zone or "UTC"))
        return float(croniter(" ".join(fields[:7]), start, second_at_beginning=True).get_next(float))
    except (ValueError, KeyError, OSError, OverflowError):
        return None


def launched_at(launch: JobState) -> float:
    """Returns the time of a launch, with which its id ends."""
    stamp = launch.key[1].rpartition(LAUNCH)[2]
    return float(stamp) if stamp.isascii() and stamp.isdigit() and len(stamp) < 12 else 0


def first_skip(spec: wire.Job, launch: JobState) -> float | None:
    """Returns when the first launch after an unfinished one is due, if Nomad would skip it."""
    try:
        periodic = msgspec.convert(spec.Periodic, wire.PeriodicSchedule)
    except msgspec.ValidationError:
        return None
    if not (periodic.Enabled and periodic.ProhibitOverlap):
        return None
    after = max(launched_at(launch), spec.SubmitTime * NANO)
    schedules = (periodic.Specs or [periodic.Spec])[:MOST_SCHEDULES]
    return min(filter(None, (next_launch(text, periodic.TimeZone, after) for text in schedules)), default=None)


def overlap_wait(job: JobState, launches: Collection[JobState], now: float) -> tuple[Wait | None, float | None]:
    """Returns the wait of a periodic job that has these unfinished launches, and when to check again."""
    launch = min(launches, key=launched_at, default=None)
    if job.stopped or job.spec is None or launch is None or (due := first_skip(job.spec, launch)) is None:
        return None, None
    if now < due:
        return None, due
    name = launch.key[1]
    reasons = [wait.explanation for group in launch.groups.values() for wait in group.reported]
    reasons += [explanation for group in launch.groups.values() for explanation in group.stuck.values()]
    summary = f"Launches are skipped while {name} runs: prohibit_overlap has held them since {clock_time(due)}."
    verdict, advice = Verdict.UNKNOWN, f"They resume when it ends. If it hangs, run: {launch.command('stop')}"
    if any(explanation.verdict is Verdict.NEEDS_ACTION for explanation in reasons):
        verdict, advice = Verdict.NEEDS_ACTION, f"That launch is stuck. See its wait, or run: {launch.command('stop')}"
    evidence = Evidence("inferred", "The job's schedule had a launch due, and an earlier one had not ended.", due)
    explanation = Explanation(Reason.OVERLAP, verdict, summary, advice, (evidence,))
    holders = tuple(group.work for group in launch.groups.values())
    return Wait(explanation, 1, job.spec.NodePool or "default", since=due, holders=holders), None
