"""Explains a wait for a ResourceQuota from the quota's present figures, and from what holds it.

The refusal's own figures go stale: a condition keeps its first message, and a controller retries ever more seldom.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from dashboard.explain.fit import Lifetime, PlacedAllocation
from dashboard.explain.holders import largest_holders
from dashboard.explain.units import figure
from dashboard.facts import OTHER_WORK, SERVICE, Claim, Evidence, Explanation, OtherWork, Reason, Verdict
from dashboard.sources.kubernetes import wire
from dashboard.sources.kubernetes.owners import kind_of
from dashboard.sources.kubernetes.quantities import amount_of
from dashboard.sources.kubernetes.resources import limits_of, requests_of, room_of
from dashboard.sources.kubernetes.tracked import TrackedPod

EXCEEDED = re.compile(r"exceeded quota: ([^,\s]+), requested: (\S+), used: ")
ROOM_NAMES = {"cpu": "millicores", "memory": "memory_bytes", "ephemeral-storage": "disk_bytes"}
PODS_COUNTED = 2000  # This many of a namespace's pods are counted each second, at most.
WAITS_REFRESHED = 100  # This many of its waits for a quota get fresh figures each second, at most.
OUTLOOKS = {
    Lifetime.ENDS: (Verdict.CLEARS, "Clears when enough of its namespace's work has ended."),
    Lifetime.UNSURE: (Verdict.UNKNOWN, "It fits once the quota's holders end, but they may not."),
    Lifetime.STUCK: (Verdict.NEEDS_ACTION, "The quota's holders are stuck themselves: unblock or delete them."),
    Lifetime.STAYS: (Verdict.NEEDS_ACTION, "It would not fit even after all work that ends by itself has ended."),
}


def resource_of(name: str) -> str:
    """Returns the resource that a quota's entry limits, such as `cpu` for `requests.cpu`."""
    return name.removeprefix("requests.").removeprefix("limits.")


def figure_of(name: str, amount: int) -> str:
    in_bytes = name.endswith("storage") or resource_of(name).startswith("hugepages-")
    return figure("memory_bytes" if in_bytes else ROOM_NAMES.get(resource_of(name), ""), amount)


def amount_used(quota: wire.ResourceQuota, name: str) -> int:
    return amount_of(resource_of(name), quota.status.used.get(name, 0))


def usage_of(spec: wire.PodSpec) -> dict[str, int]:
    """Returns what a pod counts for, under each name by which a quota may limit it."""
    requests = requests_of(spec)
    usage = {f"requests.{name}": amount for name, amount in requests.items()}
    usage |= {name: amount for name, amount in requests.items() if name in ROOM_NAMES or name.startswith("hugepages-")}
    usage |= {f"limits.{name}": amount for name, amount in limits_of(spec).items() if name in ROOM_NAMES}
    return usage | {"pods": 1, "count/pods": 1}


def covers(quota: wire.ResourceQuota, spec: wire.PodSpec) -> bool:
    scopes = (*map(wire.QuotaScope, quota.spec.scopes), *quota.spec.scope_selector.match_expressions)
    return all(in_scope(scope, spec) for scope in scopes)


def in_scope(scope: wire.QuotaScope, spec: wire.PodSpec) -> bool:
    name = scope.scope_name
    if name == "PriorityClass":
        named = spec.priority_class_name
        found = named in scope.values if scope.operator in ("In", "NotIn") else bool(named)
        return found == (scope.operator in ("In", "Exists"))
    if name in ("Terminating", "NotTerminating"):
        return (spec.active_deadline_seconds is not None) == (name == "Terminating")
    if name in ("BestEffort", "NotBestEffort"):
        sized = any(amounts.get(each) for amounts in (requests_of(spec), limits_of(spec)) for each in ("cpu", "memory"))
        return sized == (name == "NotBestEffort")
    terms = (*spec.affinity.pod_affinity.required, *spec.affinity.pod_anti_affinity.required)
    return name == "CrossNamespacePodAffinity" and any(term.namespaces or term.namespace_selector for term in terms)


class QuotaHolders(NamedTuple):
    freed: dict[Lifetime, int]  # The holders of each lifetime have this much of one resource.
    others: dict[Lifetime, tuple[OtherWork, ...]]  # These are the ones to name, if that lifetime decides the verdict.


class Shortage(NamedTuple):
    quota: wire.ResourceQuota
    name: str
    wanted: int
    used: int
    hard: int


class NamespaceQuotas:
    """Holds one namespace's quotas and unfinished pods. The pods are counted only while work waits for a quota."""

    def __init__(self) -> None:
        self.quotas: dict[str, wire.ResourceQuota] = {}
        self.pods: dict[str, TrackedPod] = {}
        self.holders: dict[tuple[str, str], QuotaHolders] = {}
        self.recount_at = -math.inf
        self.asked = 0  # This many waits have been explained since the last count.

    def shortages(self, spec: wire.PodSpec | None, refusal: str) -> Iterator[Shortage]:
        """`refusal` gives the amounts that a template does not, such as a LimitRange's defaults or a claim's size."""
        found = EXCEEDED.search(refusal)
        pairs = (pair.partition("=") for pair in found[2].split(",")) if found else ()
        refused = {name: amount_of(resource_of(name), amount) for name, _, amount in pairs}
        usage = usage_of(spec) if spec and self.quotas else {}
        for _, quota in sorted(self.quotas.items()):
            named = found is not None and found[1] == quota.metadata.name
            wanted = usage if spec and (named or covers(quota, spec)) else {}
            if named:
                wanted = wanted | {name: max(amount, wanted.get(name, 0)) for name, amount in refused.items()}
            for name, limit in quota.status.hard.items():
                used, hard = amount_used(quota, name), amount_of(resource_of(name), limit)
                if wanted.get(name) and used + wanted[name] > hard:
                    yield Shortage(quota, name, wanted[name], used, hard)

    def schedule_recount(self, now: float) -> float:
        """Forgets the last count if it is due, and returns when the waits should be explained again."""
        if now >= self.recount_at:
            self.recount_at = now + max(1, len(self.pods) / PODS_COUNTED, self.asked / WAITS_REFRESHED)
            self.holders, self.asked = {}, 0
        self.asked += 1
        return self.recount_at

    def holders_of(self, quota: wire.ResourceQuota, name: str) -> QuotaHolders:
        key = quota.metadata.name, name
        if key not in self.holders:
            freed = dict.fromkeys(Lifetime, 0)
            holding: list[PlacedAllocation] = []
            counted = 0
            for pod in self.pods.values():
                spec = pod.latest.spec
                if covers(quota, spec) and (amount := usage_of(spec).get(name, 0)):
                    holding.append(pod.as_holder(pod.claim or Claim(room_of(requests_of(spec)), kind=kind_of(spec))))
                    counted += amount
                    # A pod that has ended still counts as an object, until it is deleted.
                    freed[holding[-1].lifetime] += amount if name != "count/pods" or pod.stopping else 0
            if name == "pods" or resource_of(name) in ROOM_NAMES:
                # The quota counts a pod a moment before whywait sees it, and for a moment after it has ended.
                freed[Lifetime.UNSURE] += max(amount_used(quota, name) - counted, 0)
            room_name = ROOM_NAMES.get(resource_of(name))
            lacking = [room_name] if room_name and not name.startswith("limits.") else []
            self.holders[key] = QuotaHolders(
                freed, {each: largest_holders(holding, lacking, each) for each in Lifetime}
            )
        return self.holders[key]

    def lifetime_of(self, shortage: Shortage, copies: int) -> Lifetime:
        """Returns the longest lifetime of the holders that must go before this many copies fit."""
        freed, left = self.holders_of(shortage.quota, shortage.name).freed, shortage.hard - shortage.used
        for lifetime in (Lifetime.ENDS, Lifetime.UNSURE, Lifetime.STUCK):
            left += freed[lifetime]
            if left >= shortage.wanted * copies:
                return lifetime
        return Lifetime.STAYS

    def explain(self, shortages: list[Shortage], spec: wire.PodSpec, count: int) -> Explanation:
        copies = count if kind_of(spec) == SERVICE else 1
        worst = max(shortages, key=lambda each: (self.lifetime_of(each, copies), each.wanted > each.hard))
        quota, name, wanted, used, hard = worst
        lifetime = self.lifetime_of(worst, copies)
        (verdict, outlook), others = OUTLOOKS[lifetime], self.holders_of(quota, name).others[lifetime]
        figures = (
            f"ResourceQuota {quota.metadata.name} limits {name} to {figure_of(name, hard)}, "
            f"each copy needs {figure_of(name, wanted)}"
        )
        summary = f"Its quota is used up: {figures}, and it has {figure_of(name, used)} in use"
        summary += f" by {OTHER_WORK}." if others else "."
        if wanted > hard:
            summary, outlook, others = f"Too large for its quota: {figures}.", "It would never fit.", ()
        elif name == "count/pods" and verdict is not Verdict.CLEARS:
            outlook = "Pods that have ended count too, until they are deleted."
        advice = f"{outlook} With the quota's {name} at {figure_of(name, used + wanted * count)} it all fits now."
        if len(shortages) == copies == 1 and resource_of(name) in ROOM_NAMES and hard > used:
            advice += f" One copy also fits if it asks for {figure_of(name, hard - used)} or less."
        evidence = tuple(
            Evidence(
                "known",
                f"ResourceQuota {other.quota.metadata.name} also lacks {other.name}: each copy needs "
                f"{figure_of(other.name, other.wanted)}, with {figure_of(other.name, other.used)} of "
                f"{figure_of(other.name, other.hard)} in use.",
            )
            for other in shortages
            if other is not worst
        )
        if evidence:
            advice = (
                f"{outlook} Raise the quota's {name} to {figure_of(name, used + wanted * count)}, and the other limits."
            )
        return Explanation(Reason.QUOTA, verdict, summary, advice, evidence, others)
