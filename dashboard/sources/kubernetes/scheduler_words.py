"""Repeats the scheduler's own message when it refuses a pod by a rule that whywait cannot evaluate."""

import re

from dashboard.explain.tracking import WaitingNeed
from dashboard.facts import Evidence, Explanation, Reason, Verdict
from dashboard.sources.kubernetes import wire
from dashboard.sources.scrub import scrubbed
from dashboard.wording import clipped, listed

OBSTACLES = re.compile(r"0/\d+ nodes are available: (.*?)(?:\.(?: |$)|$)", re.S)
# The scheduler uses these phrases for the rules that whywait evaluates itself.
EVALUATED = re.compile(
    r"Insufficient |Too many pods|untolerated taint|were unschedulable|node affinity|free ports|affinity rules"
    r"|topology spread|volume zone|available persistent volumes|unbound immediate|non-existent pv"
    r"|^persistentvolume(claim)? \"|ephemeral volume controller|\[NodeAffinity\]|pod affinity terms conflict"
    r"|no nodes available|requested node name"
)
ABOUT_CLAIMS = re.compile(r"claim|volume|device|disk|storage", re.I)


def unevaluated(message: str) -> list[str]:
    """Returns the obstacles in a message that whywait does not work out. One for a few nodes begins with a number."""
    found = OBSTACLES.match(message)
    obstacles = re.split(r", (?=\d+ )", found[1]) if found else [message]
    return [obstacle for obstacle in obstacles if not EVALUATED.search(obstacle)]


def overruled(pod: wire.Pod, waiting: WaitingNeed) -> Explanation | None:
    """Returns the scheduler's words in place of a diagnosis that would mislead, or None if the diagnosis stands."""
    refusal = wire.condition(pod.status.conditions, "PodScheduled", "False")
    own, unchecked = waiting.diagnosis.explanation, waiting.need.unchecked
    if not (refusal and refusal.message) or own.reason not in (Reason.SCHEDULER, Reason.CAPACITY):
        return None
    obstacles = unevaluated(refusal.message)
    if own.reason is Reason.CAPACITY:
        obstacles = [obstacle for obstacle in obstacles if not obstacle[:1].isdigit()]
    if not obstacles:
        return None
    words = clipped(scrubbed(", ".join(obstacles)), 400)
    if refusal.reason == "SchedulerError":
        reason, what = Reason.SCHEDULER, "that error"
    else:
        reason, what = Reason.CONSTRAINT if ABOUT_CLAIMS.search(words) else Reason.UNKNOWN, listed(unchecked)
    summary = f'whywait cannot evaluate {what or "this rule"}, and repeats the scheduler\'s words: "{words}".'
    note = Evidence("inferred", "The rules that whywait evaluates would let it start, now or when there is room.")
    return Explanation(reason, Verdict.UNKNOWN, summary, "Look into what the scheduler names.", (note,))
