"""Takes the events that a pushed source sends."""

import time
import zlib
from typing import Any

from django.urls import path
from drf_spectacular.utils import extend_schema
from rest_framework import exceptions, serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from api.common.authentication import BearerToken, viewer_of
from api.common.parsing import TooLarge
from dashboard.common.viewer import TokenScope
from dashboard.follow import pushing
from dashboard.ledger.models import Source
from dashboard.ledger.queries.sources import bound_source
from dashboard.sources.pushed import compression, parsing, wire


# msgspec cannot generate this schema: all six events are decoded by one lenient struct, `wire.RawEvent`, which does
# not say which fields each type requires, and msgspec writes JSON Schema 2020-12 where this document is OpenAPI 3.0.
def name(**options: Any) -> dict[str, Any]:
    return {"type": "string", "minLength": 1, "maxLength": wire.LONGEST_NAME, **options}


def event(kind: str, required: dict[str, Any], **optional: dict[str, Any]) -> dict[str, Any]:
    moment = {"oneOf": [{"type": "string", "format": "date-time"}, {"type": "number", "minimum": wire.EARLIEST}]}
    required = {"type": {"type": "string", "enum": [kind]}, "time": moment, **required}
    return {"title": kind, "type": "object", "required": list(required), "properties": required | optional}


TEXT = {"type": "string", "maxLength": wire.LONGEST_TEXT}
COUNT = {"type": "integer", "minimum": 0, "maximum": wire.LARGEST_COUNT}
CAP, NAMESPACE = COUNT | {"nullable": True}, name(default="default")
WORK = {"job": name(), "name": name()}
ALLOCATION = WORK | {"allocation": name(), "node": name()}
EVENTS = [
    event("node.seen", {"node": name()}, pool=name(), state=name(enum=wire.STATES), max_starting=CAP, max_active=CAP),
    event(
        "work.waiting",
        WORK,
        namespace=NAMESPACE,
        pool=name(),
        reason=name(enum=wire.REASONS, default="capacity"),
        detail=TEXT,
        count=COUNT | {"default": 1},
    ),
    event("allocation.placed", ALLOCATION, namespace=NAMESPACE),
    event("allocation.started", ALLOCATION, namespace=NAMESPACE),
    event(
        "allocation.ended",
        ALLOCATION | {"outcome": name(enum=wire.OUTCOMES)},
        namespace=NAMESPACE,
        exit_code={"type": "integer", "minimum": -(2**31), "maximum": wire.LARGEST_EXIT_CODE},
        message=TEXT,
        log={"type": "string"},
    ),
    event("work.ended", WORK, namespace=NAMESPACE),
]


class AcceptedSerializer(serializers.Serializer[Any]):
    accepted = serializers.IntegerField(help_text="The events in the request, repeats included.")


class BadEventSerializer(serializers.Serializer[Any]):
    detail = serializers.CharField()
    line = serializers.IntegerField(required=False, help_text="From 1. In an array, the event's position.")
    field = serializers.CharField(required=False, allow_null=True)


class Events(APIView):
    authentication_classes = [BearerToken]
    write_scope = TokenScope.INGEST
    per_source = True

    @extend_schema(
        request={
            "application/json": {"type": "array", "items": {"oneOf": EVENTS}, "maxItems": parsing.MOST_EVENTS},
            "application/x-ndjson": {"type": "string", "description": "The same events, one to a line."},
        },
        responses={200: AcceptedSerializer, 400: BadEventSerializer},
    )
    def post(self, request: Request) -> Response:
        """Stores events for the token's source: all of them, or none. Order and repeats make no difference."""
        source = bound_source(viewer_of(request))
        if source is None or not source.pushed:
            raise exceptions.PermissionDenied("This needs a token that is bound to a source of pushed events.")
        try:
            push = parsing.parse(body_of(request), time.time())
        except parsing.BodyOverLimit as error:
            raise TooLarge(str(error)) from None
        except parsing.BadEvent as error:
            return Response({"detail": str(error), "line": error.line, "field": error.field}, status=400)
        try:
            pushing.take(source, push)
        except Source.DoesNotExist:
            raise exceptions.PermissionDenied("The token's source has been deleted.") from None
        return Response({"accepted": len(push)})


def body_of(request: Request) -> bytes:
    """Reads the body, of any content type, from Django's request, because DRF's has no stream for a chunked one."""
    encoding = request.headers.get("Content-Encoding", "").strip().lower()
    if encoding not in ("", "identity", "gzip", "x-gzip"):
        raise exceptions.UnsupportedMediaType(encoding, "The only Content-Encoding that whywait reads is gzip.")
    body = request._request.read(parsing.LARGEST_BODY + 1)
    try:
        if "gzip" in encoding and len(body) <= parsing.LARGEST_BODY:
            body = compression.gunzip(body)
    except zlib.error as error:
        raise exceptions.ParseError(f"The body is not whole gzip data: {error}") from None
    if len(body) > parsing.LARGEST_BODY:
        raise TooLarge("The body is larger than 16 MB. Send its events in several requests.")
    return body


urlpatterns = [path("events/", Events.as_view())]
