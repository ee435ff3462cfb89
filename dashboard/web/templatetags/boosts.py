from typing import NamedTuple

from django import template

from dashboard.boosts import queries
from dashboard.boosts.models import Boost
from dashboard.ledger.models import NodeRecord, WorkRecord
from dashboard.wording import duration

register = template.Library()


class BoostBar(NamedTuple):
    boost: Boost
    offset: float
    length: float


@register.simple_tag
def boosts_of(node: NodeRecord) -> list[Boost]:
    return queries.of_node(node)


@register.simple_tag
def boost_bars(work: WorkRecord, start: float) -> list[BoostBar]:
    return [BoostBar(boost, boost.started_at - start, boost.length) for boost in queries.of_work(work, start)]


@register.filter
def times(factor: float) -> str:
    return f"{factor:g}\N{MULTIPLICATION SIGN}"


@register.filter
def about(seconds: float) -> str:
    """A boost begins a moment after its task, so one of 30 s lasts 29.9."""
    return duration(round(seconds)) if seconds >= 0.5 else "< 1 s"
