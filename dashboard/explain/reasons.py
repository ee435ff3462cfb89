"""Gives each reason a label, and the verdict and wording to use when nothing more specific is known."""

from typing import NamedTuple

from dashboard.facts import Explanation, Reason, Verdict


class ReasonDefaults(NamedTuple):
    label: str
    verdict: Verdict
    headline: str
    advice: str


CLEARS, ACT, UNSURE = Verdict.CLEARS, Verdict.NEEDS_ACTION, Verdict.UNKNOWN
USUAL = {
    Reason.CAPACITY: ReasonDefaults(
        "Capacity", CLEARS, "Waiting for worker capacity", "Clears when running work ends."
    ),
    Reason.TOO_LARGE: ReasonDefaults("Too large", ACT, "Too large for any node", "Ask for less, or add a larger node."),
    Reason.NO_NODES: ReasonDefaults("No nodes", ACT, "Nowhere to run", "Add a node to its pool, or correct the pool."),
    Reason.NODES_UNAVAILABLE: ReasonDefaults(
        "Nodes unavailable", ACT, "Every node that could hold it is unavailable", "Bring one back, or add a node."
    ),
    Reason.CONSTRAINT: ReasonDefaults("Constraint", ACT, "No node matches", "Correct it, or add a node that meets it."),
    Reason.DRIVER: ReasonDefaults(
        "Driver", ACT, "No node has its driver healthy", "Install or repair the driver on a node."
    ),
    Reason.PORT: ReasonDefaults("Port", ACT, "Its static port is taken", "Use a dynamic port, or move the holder."),
    Reason.DISTINCT: ReasonDefaults("Distinct", ACT, "No distinct place is left", "Lower the count, or add a node."),
    Reason.QUOTA: ReasonDefaults(
        "Quota", CLEARS, "Its quota is used up", "Clears when other work ends, or raise the quota."
    ),
    Reason.SCHEDULER: ReasonDefaults(
        "Scheduler", UNSURE, "The scheduler has not got to it", "Check the scheduler's health."
    ),
    Reason.RETRY_DELAY: ReasonDefaults(
        "Retry delay", CLEARS, "Waiting to try again", "Find out why the last try failed."
    ),
    Reason.ROLLOUT: ReasonDefaults("Rollout", CLEARS, "Held by its rollout", "Clears as the rollout goes on."),
    Reason.ROLLOUT_FAILED: ReasonDefaults(
        "Rollout failed", ACT, "Its rollout failed", "Mend the cause and deploy again."
    ),
    Reason.PAUSED: ReasonDefaults("Paused", ACT, "Paused", "Unpause it."),
    Reason.MAX_IN_FLIGHT: ReasonDefaults(
        "Max in flight", CLEARS, "Waiting for an earlier build", "Clears when that ends."
    ),
    Reason.INPUTS: ReasonDefaults("Inputs", UNSURE, "Waiting for an input", "Look at what produces the input."),
    Reason.LIMIT: ReasonDefaults("Limit", CLEARS, "Waiting for worker capacity", "Clears when a slot is freed."),
    Reason.STARTING: ReasonDefaults("Starting", CLEARS, "Starting", "Clears when it runs."),
    Reason.TEMPLATE: ReasonDefaults(
        "Template", ACT, "A template lacks a value", "Create the value, or mend the policy."
    ),
    Reason.PREDECESSOR: ReasonDefaults(
        "Predecessor", CLEARS, "Waiting for the copy it replaces", "Clears when that stops."
    ),
    Reason.NODE_UNREACHABLE: ReasonDefaults("Node unreachable", UNSURE, "Its node is unreachable", "Check the node."),
    Reason.UNHEALTHY: ReasonDefaults("Unhealthy", UNSURE, "Running, but not healthy", "See why its check fails."),
    Reason.GAVE_UP: ReasonDefaults("Gave up", ACT, "The scheduler has given up", "Mend the failure and run it again."),
    Reason.OVERLAP: ReasonDefaults(
        "Overlap", UNSURE, "Launches are skipped while an earlier one runs", "If that launch hangs, stop it."
    ),
    Reason.REJECTED: ReasonDefaults(
        "Rejected", ACT, "The scheduler refuses to create it", "Correct what it objects to."
    ),
    Reason.IMAGE: ReasonDefaults(
        "Image", ACT, "Its image cannot be pulled", "Correct the image's name, or the registry's credentials."
    ),
    Reason.CONFIG: ReasonDefaults(
        "Config", ACT, "A secret, config map or volume is missing", "Create it, or correct its name."
    ),
    Reason.UNKNOWN: ReasonDefaults(
        "Unknown", UNSURE, "Waiting, and no reason is known", "Look in the scheduler's logs."
    ),
}


def usual(reason: Reason, detail: str = "", advice: str = "") -> Explanation:
    """Returns the default explanation for a reason, with an optional detail and more specific advice."""
    defaults = USUAL[reason]
    summary = f"{defaults.headline}: {detail.rstrip('.')}." if detail else f"{defaults.headline}."
    return Explanation(reason, defaults.verdict, summary, advice or defaults.advice)
