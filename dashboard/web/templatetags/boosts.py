"""Formats a CPU boost's factor and duration in templates."""

from django import template

from dashboard.wording import duration

register = template.Library()


@register.filter
def times(factor: float) -> str:
    return f"{factor:g}\N{MULTIPLICATION SIGN}"


@register.filter
def about(seconds: float) -> str:
    """Rounds to whole seconds, because a boost begins a moment after its task, so one of 30 s lasts 29.9."""
    return duration(round(seconds)) if seconds >= 0.5 else "< 1 s"
