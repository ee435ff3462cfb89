"""Gives the fitting engine Nomad's operators, device names and words."""

from collections.abc import Callable

from dashboard.explain import rules
from dashboard.explain.assessment import Assessment
from dashboard.explain.dialect import Dialect
from dashboard.facts import Distinct, Explanation, Room, Rule
from dashboard.sources.nomad import constraints, sentences
from dashboard.wording import counted


class NomadDialect(Dialect):
    least = Room(cpu=1, memory=10, disk=101)  # Nomad refuses smaller requests. The disk must also hold the logs.
    lost_states = ("down", "disconnected")

    def explain(self, assessment: Assessment) -> Explanation:
        return sentences.WRITERS[assessment.kind](assessment)

    def compares(self, operator: str, left: str | None, right: str | None) -> bool:
        return constraints.compares(operator, left, right)

    def predicate_for(self, operator: str, right: str) -> Callable[[str | None], bool]:
        return constraints.predicate_for(operator, right)

    def special_values(self, operator: str, literal: str) -> tuple[str | None, ...] | None:
        return (None, "", literal) if operator in constraints.EQUALITIES else None

    def names_one_node(self, rule: Rule) -> bool:
        attributes = [name for side in (rule.left, rule.right) if (name := rules.attribute_of(side))]
        return rule.operator in ("=", "==", "is") and len(attributes) == 1 and ".unique." in attributes[0]

    def is_model_of(self, model: str, kind: str) -> bool:
        """A model is `vendor/type/name`, and a kind is `type`, `vendor/type` or a whole model."""
        return f"{model}/".startswith(f"{kind}/") if "/" in kind else kind in (model, *model.split("/")[1:2])

    def describe_devices(self, kind: str, sizes: tuple[int, ...]) -> str:
        noun = "identical device" if len(sizes) == 1 and sizes[0] > 1 and kind.count("/") < 2 else "device"
        return f"{counted(sum(sizes), noun)} of kind {kind}"

    def describe_distinct(self, distinct: Distinct) -> str:
        name = "distinct_property" if distinct.attribute else "distinct_hosts"
        return f"{super().describe_distinct(distinct)} ({name})"

    def describe_distinct_attribute(self, attribute: str) -> str:
        return f"{attribute} for distinct_property"


NOMAD_DIALECT = NomadDialect()
