"""For routes that sum over sources rather than list rows."""

from rest_framework import serializers
from rest_framework.request import Request

from api.common.authentication import rights_of
from dashboard.ledger.models import Source


def name(help_text: str) -> serializers.CharField:
    return serializers.CharField(required=False, allow_blank=True, max_length=2000, help_text=help_text)


def sources_for(request: Request, named: str = "") -> list[Source]:
    """Those that the caller may see. A mistyped name is an error, since an empty sum would pass for an answer."""
    bound = rights_of(request).source_id
    sources = [s for s in Source.objects.filter(deleting=False) if bound in (None, s.pk) and named in ("", s.name)]
    if named and not sources:
        raise serializers.ValidationError({"source": [f"There is no source named {named} that you may read."]})
    return sources
