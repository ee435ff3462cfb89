"""Defines what the fitting engine asks of a scheduler: its operators, units, names and sentences."""

from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING

from dashboard.explain import ports, rules
from dashboard.explain.units import CLOCK_SCALE
from dashboard.facts import READY, Distinct, Explanation, PeerRule, Port, Room, Rule, Shape
from dashboard.wording import clipped, counted

if TYPE_CHECKING:
    from dashboard.explain.assessment import Assessment


class Dialect:
    """A connector overrides whatever its scheduler does or says differently, and names an instance in its `Kind`."""

    scale = CLOCK_SCALE
    least = Room(cpu=1, memory=1, disk=1)  # Advice never suggests a smaller request.
    lost_states: tuple[str, ...] = ("down",)  # The allocations on a node in one of these states are out of reach.
    serves_by_priority = False  # Freed room is sure to be offered to the waiting work of the highest priority first.
    allocation, task = "allocation", "task"  # Pages call a placed copy, and each of its parts, by these names.
    slot = "an allocation slot"
    count = "count"  # This is the setting that says how many copies a service wants.

    def explain(self, assessment: "Assessment") -> Explanation | None:
        """Explains why the closest nodes do not take a need, or returns None to use the engine's own sentences."""
        return None

    def compares(self, operator: str, left: str | None, right: str | None) -> bool:
        """Evaluates a rule. A side is None if it is an attribute that is not set."""
        match operator:
            case "is_set":
                return left is not None
            case "is_not_set":
                return left is None
            case "!=":
                return (left or "") != (right or "")
        return operator == "=" and left is not None and left == right

    def holds(self, rule: Rule, attributes: Mapping[str, str]) -> bool:
        return self.compares(rule.operator, rules.resolve(rule.left, attributes), rules.resolve(rule.right, attributes))

    def predicate_for(self, operator: str, right: str) -> Callable[[str | None], bool]:
        """Returns a function that compares a left side with this right side, for use on many values."""
        return lambda left: self.compares(operator, left, right)

    def special_values(self, operator: str, literal: str) -> tuple[str | None, ...] | None:
        """Returns the few values that a comparison tells from all others, or None if it must see every value."""
        return (None, "", literal) if operator in ("=", "!=", "is_set", "is_not_set") else None

    def names_one_node(self, rule: Rule) -> bool:
        """Says whether a rule requires a value that no two nodes share, so that no new node could meet it."""
        return False

    def takes_work(self, state: str) -> bool:
        return state == READY

    def is_model_of(self, model: str, kind: str) -> bool:
        """Says whether a node's model of device meets a request for this kind."""
        return model == kind

    def addresses_for(self, port: Port, shape: Shape) -> Collection[str]:
        """Returns the addresses of a node on which a copy could take a port."""
        return ports.unreserved_addresses(port, shape)

    def addresses_overlap(self, wanted: str, held: str) -> bool:
        return wanted == held

    def describe_rule(self, rule: Rule) -> str:
        return " ".join(filter(None, (rule.left, rule.operator, clipped(rule.right, 120))))

    def describe_devices(self, kind: str, sizes: tuple[int, ...]) -> str:
        return f"{counted(sum(sizes), 'device')} of kind {kind}"

    def describe_port(self, port: Port) -> str:
        return f"port {port.number}"

    def describe_distinct(self, distinct: Distinct) -> str:
        return f"at most {distinct.allowed} for each {distinct.attribute}" if distinct.attribute else "a node to itself"

    def describe_distinct_attribute(self, attribute: str) -> str:
        return attribute

    def describe_peer_rule(self, rule: PeerRule) -> str:
        return f"a {rule.attribute} that its rule {rule.relation} allows"
