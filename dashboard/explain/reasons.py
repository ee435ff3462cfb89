"""What each reason is called and how it usually ends, for when nothing more specific is known."""

from typing import NamedTuple

from dashboard.facts import Explanation, Reason, Verdict


class Usual(NamedTuple):
    label: str
    verdict: Verdict
    headline: str
    advice: str


CLEARS, ACT, UNSURE = Verdict.CLEARS, Verdict.NEEDS_ACTION, Verdict.UNKNOWN
USUAL = {
    Reason.CAPACITY: Usual("Capacity", CLEARS, "Waiting for worker capacity", "Clears when running work ends."),
    Reason.TOO_LARGE: Usual("Too large", ACT, "Too large for any node", "Ask for less, or add a larger node."),
    Reason.NO_NODES: Usual("No nodes", ACT, "Nowhere to run", "Add a node to its pool, or correct the pool."),
    Reason.NODES_UNAVAILABLE: Usual(
        "Nodes unavailable", ACT, "Every node that could hold it is unavailable", "Bring one back, or add a node."
    ),
    Reason.CONSTRAINT: Usual("Constraint", ACT, "No node matches", "Correct it, or add a node that meets it."),
    Reason.DRIVER: Usual("Driver", ACT, "No node has its driver healthy", "Install or repair the driver on a node."),
    Reason.PORT: Usual("Port taken", ACT, "Its static port is taken", "Use a dynamic port, or move the holder."),
    Reason.DISTINCT: Usual("Distinct", ACT, "No distinct place is left", "Lower the count, or add a node."),
    Reason.QUOTA: Usual("Quota", CLEARS, "Its quota is used up", "Clears when other work ends, or raise the quota."),
    Reason.SCHEDULER: Usual("Scheduler", UNSURE, "The scheduler has not got to it", "Check the scheduler's health."),
    Reason.RETRY_DELAY: Usual("Retry delay", CLEARS, "Waiting to try again", "Find out why the last try failed."),
    Reason.ROLLOUT: Usual("Rollout", CLEARS, "Held by its rollout", "Clears as the rollout goes on."),
    Reason.ROLLOUT_FAILED: Usual("Rollout failed", ACT, "Its rollout failed", "Mend the cause and deploy again."),
    Reason.PAUSED: Usual("Paused", ACT, "Paused", "Unpause it."),
    Reason.MAX_IN_FLIGHT: Usual("Max in flight", CLEARS, "Waiting for an earlier build", "Clears when that ends."),
    Reason.INPUTS: Usual("Inputs", UNSURE, "Waiting for an input", "Look at what produces the input."),
    Reason.LIMIT: Usual("Limit", CLEARS, "Waiting for worker capacity", "Clears when a slot is freed."),
    Reason.STARTING: Usual("Starting", CLEARS, "Starting", "Clears when it runs."),
    Reason.TEMPLATE: Usual("Template", ACT, "A template lacks a value", "Create the value, or mend the policy."),
    Reason.PREDECESSOR: Usual("Predecessor", CLEARS, "Waiting for the copy it replaces", "Clears when that stops."),
    Reason.NODE_UNREACHABLE: Usual("Node unreachable", UNSURE, "Its node is unreachable", "Check the node."),
    Reason.UNKNOWN: Usual("Unknown", UNSURE, "Waiting, and no reason is known", "Look in the scheduler's logs."),
}


def usual(reason: Reason, detail: str = "", advice: str = "") -> Explanation:
    words = USUAL[reason]
    summary = f"{words.headline}: {detail.rstrip('.')}." if detail else f"{words.headline}."
    return Explanation(reason, words.verdict, summary, advice or words.advice)
