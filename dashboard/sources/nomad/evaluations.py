"""Explains copies whose evaluation the scheduler has not processed, or has failed to."""

from collections.abc import Sequence

from msgspec.structs import replace

from dashboard.explain.reasons import usual
from dashboard.facts import Evidence, Explanation, Reason, Verdict
from dashboard.sources.nomad import wire
from dashboard.sources.nomad.wire import NANO
from dashboard.sources.scrub import scrubbed
from dashboard.wording import clipped, counted


def explain_pending(oldest: wire.Evaluation) -> Explanation:
    advice = (
        "Check that Nomad has a leader, and that its evaluation broker is neither paused nor backed up. "
        f"Then look for {oldest.ID[:8]} in the servers' log."
    )
    evidence = Evidence(
        "known", f"Evaluation {oldest.ID[:8]} ({oldest.TriggeredBy}) is pending.", oldest.CreateTime * NANO
    )
    return replace(usual(Reason.SCHEDULER, "its evaluation is still pending", advice), evidence=(evidence,))


def explain_failed(failed: Sequence[wire.Evaluation], static_sticky: str) -> Explanation:
    """Takes the evaluations that failed in a row, and the name of a static volume that is asked for as sticky."""
    last = failed[-1]
    times = "once" if len(failed) == 1 else counted(len(failed), "time")
    summary = f"The scheduler cannot process it: its evaluation has failed {times}, and Nomad does not say why."
    advice = f"Look for {last.ID[:8]} in the servers' log. Nomad tries again every few minutes."
    said = f"Evaluation {last.ID[:8]} failed: {clipped(scrubbed(last.StatusDescription), 200)}."
    evidence = [Evidence("scheduler", said, last.ModifyTime * NANO)]
    if static_sticky:
        evidence.append(
            Evidence("inferred", f"Only a dynamic host volume can be sticky, and {static_sticky} is static.")
        )
        advice = f"Remove sticky from the volume {static_sticky}. {advice}"
    verdict = Verdict.NEEDS_ACTION if len(failed) > 1 or static_sticky else Verdict.UNKNOWN
    return Explanation(Reason.SCHEDULER, verdict, summary, advice, tuple(evidence))
