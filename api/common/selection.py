"""Chooses the sources and the window for the routes that sum over sources rather than list rows."""

from collections.abc import Iterable
from typing import Any

from rest_framework import serializers
from rest_framework.request import Request

from api.common.authentication import viewer_of
from dashboard.ledger.models import Source
from dashboard.ledger.queries.sources import all_sources


class WindowQuery(serializers.Serializer[None]):
    """Refuses a window that ends before it begins. A subclass declares `since` and `until`."""

    def validate(self, asked: dict[str, Any]) -> dict[str, Any]:
        if "since" in asked and "until" in asked and asked["since"] > asked["until"]:
            raise serializers.ValidationError({"since": "It is later than until."})
        return asked


def name_parameter(help_text: str) -> serializers.CharField:
    return serializers.CharField(required=False, allow_blank=True, max_length=2000, help_text=help_text)


def sources_for(request: Request, named: str = "") -> list[Source]:
    """Returns the caller's sources. A mistyped name is an error, since an empty sum would pass for an answer."""
    sources = [s for s in all_sources(viewer_of(request)) if not s.deleting and named in ("", s.name)]
    if named and not sources:
        raise serializers.ValidationError({"source": [f"There is no source named {named} that you may read."]})
    return sources


def stale_header(sources: Iterable[Source]) -> dict[str, str]:
    """Names the stale sources, so that a caller can tell an empty answer from an idle cluster."""
    stale = ", ".join(source.name for source in sources if source.stale)
    return {"Whywait-Stale-Sources": stale} if stale else {}
