"""Gives the fitting engine Kubernetes' operators, units and words."""

import re
from collections.abc import Collection
from functools import lru_cache

from dashboard.explain.assessment import Assessment
from dashboard.explain.dialect import Dialect
from dashboard.explain.rules import attribute_of
from dashboard.explain.units import EXACT_SCALE, MIB
from dashboard.facts import Explanation, LabelTest, PeerRelation, PeerRule, Port, Room, Rule, Shape
from dashboard.sources.kubernetes import sentences
from dashboard.sources.kubernetes.needs import ANY_ADDRESS
from dashboard.sources.kubernetes.nodes import NO_POD_SLOTS, UNREACHABLE
from dashboard.sources.kubernetes.resources import HUGE_PAGES
from dashboard.sources.kubernetes.selectors import NODE_NAME
from dashboard.wording import clipped, counted

INTEGER = re.compile(r"[+-]?\d{1,19}", re.A)


@lru_cache(maxsize=1024)
def members(values: str) -> frozenset[str]:
    return frozenset(values.split(","))


class KubernetesDialect(Dialect):
    scale = EXACT_SCALE
    least = Room(millicores=10, memory_bytes=10 * MIB, disk_bytes=10 * MIB)
    lost_states = (UNREACHABLE,)
    serves_by_priority = True
    allocation, task = "pod", "container"
    slot = "a pod slot"
    count = "replicas"

    def explain(self, assessment: Assessment) -> Explanation | None:
        write = sentences.WRITERS.get(assessment.kind)
        return write(assessment) if write else None

    def compares(self, operator: str, left: str | None, right: str | None) -> bool:
        if left is None or right is None:
            return operator in ("NotIn", "DoesNotExist")
        if operator in ("In", "NotIn"):
            return (left in members(right)) == (operator == "In")
        if operator in ("Gt", "Lt") and INTEGER.fullmatch(left) and INTEGER.fullmatch(right):
            return int(left) > int(right) if operator == "Gt" else int(left) < int(right)
        return operator == "Exists" or (operator == "=" and left == right)

    def special_values(self, operator: str, literal: str) -> tuple[str | None, ...] | None:
        return None if operator in ("Gt", "Lt") else (None, *members(literal))

    def names_one_node(self, rule: Rule) -> bool:
        return rule.operator in ("=", "In") and attribute_of(rule.left) in (NODE_NAME, "kubernetes.io/hostname")

    def takes_work(self, state: str) -> bool:
        return state != NO_POD_SLOTS

    def addresses_for(self, port: Port, shape: Shape) -> Collection[str]:
        return (port.network,)

    def addresses_overlap(self, wanted: str, held: str) -> bool:
        (protocol, _, address), (other_protocol, _, other) = wanted.partition("/"), held.partition("/")
        return protocol == other_protocol and (address == other or ANY_ADDRESS in (address, other))

    def describe_rule(self, rule: Rule) -> str:
        key, values = (attribute_of(rule.left) or "").removeprefix("field:"), clipped(rule.right, 120)
        forms = {
            "=": f"the label {key}={values}",
            "In": f"{key} in ({values})",
            "NotIn": f"{key} notin ({values})",
            "Exists": f"the label {key}",
            "DoesNotExist": f"no label {key}",
            "Gt": f"{key} > {values}",
            "Lt": f"{key} < {values}",
        }
        return forms.get(rule.operator, f"{key} {rule.operator} {values}")

    def describe_devices(self, kind: str, sizes: tuple[int, ...]) -> str:
        amount = counted(sum(sizes), "page") if kind.startswith(HUGE_PAGES) else f"{sum(sizes):,}"
        return f"{amount} of {kind}"

    def describe_port(self, port: Port) -> str:
        protocol, _, address = port.network.partition("/")
        return f"host port {port.number}/{protocol}" + ("" if address == ANY_ADDRESS else f" on {address}")

    def describe_peer_rule(self, rule: PeerRule) -> str:
        """Another pod's rule may be another team's, so its selector is not given. Nor is any namespace named."""
        key, pod = rule.attribute, describe_selection(rule.labels)
        if rule.relation is PeerRelation.NEAR:
            return f"a {key} that has a pod {pod} (pod affinity)"
        if rule.relation is PeerRelation.APART:
            return f"a {key} that has no pod {pod} (pod anti-affinity)"
        if rule.relation is PeerRelation.SPREAD:
            return f"a skew of at most {rule.max_skew:,} over {key} for pods {pod} (topology spread)"
        return f"a {key} from which no other pod's anti-affinity bars it"


def describe_selection(tests: tuple[LabelTest, ...] | None) -> str:
    if not tests:
        return "of any label" if tests == () else "that its missing labelSelector selects"
    return f"with {clipped(','.join(map(describe_label_test, tests)), 160)}"


def describe_label_test(test: LabelTest) -> str:
    key, values, negated = test
    if values is None:
        return f"!{key}" if negated else key
    if len(values) == 1:
        return f"{key}{'!=' if negated else '='}{values[0]}"
    return f"{key} {'notin' if negated else 'in'} ({','.join(values)})"


KUBERNETES_DIALECT = KubernetesDialect()
