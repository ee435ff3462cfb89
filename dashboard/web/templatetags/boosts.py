from typing import NamedTuple

from django import template

from dashboard.boosts import reading
from dashboard.boosts.models import Boost
from dashboard.ledger.models import Node, Work
from dashboard.wording import duration

register = template.Library()


class Bar(NamedTuple):
    boost: Boost
    offset: float
    length: float


@register.simple_tag
def boosts_of(node: Node) -> list[Boost]:
    return reading.of_node(node)


@register.simple_tag
def boost_bars(work: Work, start: float) -> list[Bar]:
    return [Bar(boost, boost.started_at - start, boost.length) for boost in reading.of_work(work, start)]


@register.filter
def times(factor: float) -> str:
    return f"{factor:g}\N{MULTIPLICATION SIGN}"


@register.filter
def about(seconds: float) -> str:
    """A boost begins a moment after its task, so one of 30 s lasts 29.9."""
    return duration(round(seconds)) if seconds >= 0.5 else "< 1 s"
