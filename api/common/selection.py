"""Chooses the sources for the routes that sum over sources rather than list rows."""

from rest_framework import serializers
from rest_framework.request import Request

from api.common.authentication import viewer_of
from dashboard.ledger.models import Source
from dashboard.ledger.queries.sources import all_sources


def name_parameter(help_text: str) -> serializers.CharField:
    return serializers.CharField(required=False, allow_blank=True, max_length=2000, help_text=help_text)


def sources_for(request: Request, named: str = "") -> list[Source]:
    """Returns the caller's sources. A mistyped name is an error, since an empty sum would pass for an answer."""
    sources = [s for s in all_sources(viewer_of(request)) if not s.deleting and named in ("", s.name)]
    if named and not sources:
        raise serializers.ValidationError({"source": [f"There is no source named {named} that you may read."]})
    return sources
