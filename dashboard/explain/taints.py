"""Finds the taints of a node that a need does not tolerate."""

from collections.abc import Iterable, Sequence

from dashboard.explain.dialect import Dialect
from dashboard.facts import Node, NodeTaint, TaintToleration
from dashboard.wording import listed

TAINT = "taint"  # This is the subject of an obstacle that a toleration would remove.
Service = tuple[str, tuple[NodeTaint, ...]]


def untolerated(taints: Iterable[NodeTaint], tolerations: Sequence[TaintToleration]) -> list[NodeTaint]:
    return [
        taint
        for taint in taints
        if not any(
            each.key in ("", taint.key) and each.value in (None, taint.value) and each.effect in ("", taint.effect)
            for each in tolerations
        )
    ]


def lasting_taints(node: Node) -> tuple[NodeTaint, ...]:
    return tuple(taint for taint in node.shape.taints if not taint.state)


def listed_taints(node: Node) -> tuple[NodeTaint, ...]:
    return tuple(taint for taint in node.shape.taints if not taint.implied)


def service_of(node: Node) -> Service:
    """Returns all that decides whether a node is in service."""
    return node.state, tuple(taint for taint in node.shape.taints if taint.state)


def state_keeping_out(service: Service, tolerations: Sequence[TaintToleration], dialect: Dialect) -> str | None:
    """Returns how a node is out of service for work with these tolerations, or None if it is in service."""
    state, taints = service
    if not dialect.takes_work(state):
        return state
    return next((taint.state for taint in untolerated(taints, tolerations)), None)


def describe_taints(taints: Sequence[NodeTaint]) -> str:
    names = [f"{taint.key}{'=' if taint.value else ''}{taint.value}:{taint.effect}" for taint in taints]
    return f"the {'taint' if len(names) == 1 else 'taints'} {listed(names)}"


def toleration_wanted(node: Node, tolerations: Sequence[TaintToleration]) -> str:
    found = untolerated(lasting_taints(node), tolerations)
    return f"a toleration for {describe_taints(found)}" if found else ""
