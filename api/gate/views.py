"""Serves the gate's routes. A view checks its request, and `api.gate.long_poll` then holds it open."""

import math
import time
from typing import Any

from asgiref.sync import async_to_sync
from django.urls import path
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import exceptions, serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.routers import SimpleRouter
from rest_framework.views import APIView

from api.common.authentication import bearer_secret, viewer_of
from api.common.base import TimeField, read_only_text, validated
from api.common.filters import (
    ChoiceFilter,
    SourceFilters,
    TextFilter,
)
from api.common.viewsets import ListResource
from api.estimates import EstimateSerializer
from api.gate import answers
from api.gate.repeats import Credential
from dashboard.common.viewer import TokenScope, Viewer
from dashboard.facts import WorkKey
from dashboard.ledger.models import Source
from dashboard.ledger.queries.sources import bound_source, find_source
from dashboard.ledger.queries.work import find_allocation
from dashboard.limits import gate, queries
from dashboard.limits.models import DAY, LONGEST_NAME, Stage, Ticket, TicketEnding
from dashboard.sources.base import Refused, SourceError
from dashboard.sources.pushed.optional_fields import LARGEST_PRIORITY

LONGEST_WAIT = 3600
LEDGER_LAG = 15  # An allocation may be unknown to the ledger for this many seconds before its task is told so.
TRUST_IDENTITY_FOR = 300  # While a task only keeps its place, its identity is checked again after this many seconds.
LONG_POLL = "whywait.long_poll"  # The ASGI scope has this key if the request can be held open.


class NameField(serializers.CharField):
    def __init__(self, *, optional: bool = False, **options: Any) -> None:
        options |= {"required": not optional, "allow_null": optional, "allow_blank": optional}
        super().__init__(max_length=LONGEST_NAME, **options)


class SecondsField(serializers.FloatField):
    def to_internal_value(self, data: Any) -> float:
        seconds = super().to_internal_value(data)
        if isinstance(data, bool) or not math.isfinite(seconds):
            self.fail("invalid")
        return seconds


class IgnoredIfUnreadable(serializers.Field[Any, Any, Any, Any]):
    """Earlier releases ignored this field, so a value that cannot be read must not make a client lose its slot."""

    def run_validation(self, data: Any = serializers.empty) -> Any:
        try:
            return super().run_validation(data)
        except serializers.ValidationError:
            raise serializers.SkipField from None


class PriorityField(IgnoredIfUnreadable, serializers.IntegerField):
    pass


class KeepPoolField(IgnoredIfUnreadable, serializers.BooleanField):
    pass


class MaxWaitField(IgnoredIfUnreadable, SecondsField):
    pass


class WaitOptionSerializer(serializers.Serializer[None]):
    wait = SecondsField(min_value=0, max_value=LONGEST_WAIT, default=30, help_text="Seconds before it answers 202.")
    max_wait = MaxWaitField(
        min_value=0,
        max_value=365 * DAY,
        required=False,
        help_text="Seconds after which the client will start without a slot. It is only shown.",
    )


class ReleaseSerializer(serializers.Serializer[None]):
    allocation = NameField(help_text="Names this copy of the work, uniquely in its source.")
    source = NameField(optional=True, help_text="By default the token's.")  # type: ignore[assignment]


class AcquireSerializer(ReleaseSerializer):
    namespace = NameField(optional=True, help_text="By default `default`.")
    job = NameField()
    name = NameField()
    node = NameField(optional=True, help_text="The name of the node that it will run on.")
    pool = NameField(optional=True, help_text="With no node, a pushed source is given the pool's least busy one.")
    ttl = SecondsField(
        min_value=0.1,
        max_value=7 * DAY,
        required=False,
        allow_null=True,
        help_text="Seconds for which the grant lasts unless it is asked for again. By default 300 on a pushed source.",
    )
    priority = PriorityField(
        min_value=-LARGEST_PRIORITY,
        max_value=LARGEST_PRIORITY,
        required=False,
        allow_null=True,
        help_text="Higher goes first, under a limit with that order. By default the work's own, or else 0.",
    )
    keep_pool = KeepPoolField(required=False, help_text="Count it in `pool` even if its node is in another.")


class GrantSerializer(serializers.Serializer[None]):
    node = serializers.CharField(allow_null=True)


class PlaceSerializer(serializers.Serializer[None]):
    position = serializers.IntegerField(help_text="From 1, among those behind the same limit.")
    summary = serializers.CharField(help_text="A sentence that says why it waits.")
    estimate = EstimateSerializer(required=False)


class ReleasedSerializer(serializers.Serializer[None]):
    released = serializers.BooleanField(help_text="False if it had no slot and no place.")


class ProblemSerializer(serializers.Serializer[None]):
    detail = serializers.CharField()


class TemporarilyUnavailable(exceptions.APIException):
    status_code = 503


def source_for(request: Request, name: str | None) -> Source:
    viewer = viewer_of(request)
    if viewer.source_id is None and not name:
        raise exceptions.ValidationError({"source": ["Name a source, or use a token that is bound to one."]})
    source = find_source(viewer, name) if name else bound_source(viewer)
    if source is None and viewer.source_id is not None:
        raise exceptions.PermissionDenied("This token is bound to another source.")
    if source is None:
        raise exceptions.ValidationError({"source": [f"There is no source named {name}."]})
    return source


def source_id_for(request: Request, name: str | None) -> int:
    """Returns the id of the source whose gate is asked. A bound token that names no source costs no query."""
    viewer = viewer_of(request)
    bound = Source(pk=viewer.source_id, kind=viewer.source_kind)
    source = source_for(request, name) if name or viewer.source_id is None else bound
    if not source.gate.applies:
        raise exceptions.ValidationError({"source": [f"The gate does not apply to {source.connector.label}."]})
    return source.pk


class Admitted(Response):
    """Marks a request as valid. `api.gate.long_poll` then asks the gate, and may hold the request open."""

    def __init__(self, source_id: int, ask: gate.Ask, credential: Credential | None) -> None:
        super().__init__(status=202)
        self.source_id, self.ask, self.credential = source_id, ask, credential


class UnknownAllocation(Response):
    """The task has asked before whywait has heard of its allocation."""

    def __init__(self, wait: float) -> None:
        super().__init__({"detail": "whywait has not heard of this allocation from Nomad yet."}, status=503)
        self.wait = min(wait, LEDGER_LAG)
        self._has_been_logged = True  # Otherwise Django logs each 503 as a fault of its own.


def acquire(request: Request, source_id: int, ask: gate.Ask, credential: Credential | None) -> Response:
    if LONG_POLL in getattr(request, "scope", ()):
        return Admitted(source_id, ask, credential)
    [(_, answer)] = answers.acquire(source_id, [ask])
    return Response(answer.body, answer.status)


class Acquire(APIView):
    write_scope = TokenScope.GATE
    per_source = True

    @extend_schema(
        request=AcquireSerializer,
        parameters=[WaitOptionSerializer],
        responses={200: GrantSerializer, 202: PlaceSerializer, 409: ProblemSerializer},
    )
    def post(self, request: Request) -> Response:
        """Waits for a slot. Asking again keeps the place in line, or renews the grant."""
        timing = validated(WaitOptionSerializer, request.query_params)
        given = validated(AcquireSerializer, request.data)
        work = WorkKey(given.get("namespace") or "default", given["job"], given["name"])
        node, pool = given.get("node") or "", given.get("pool") or ""
        ask = gate.Ask(work, given["allocation"], node, pool, given.get("ttl"), **timing)
        ask = ask._replace(priority=given.get("priority"), keep_pool=given.get("keep_pool", False))
        credential = Credential(secret, viewer_of(request)) if (secret := bearer_secret(request)) else None
        viewer, source_id = viewer_of(request), source_id_for(request, given.get("source"))
        if not viewer.sees(source_id, work.namespace):
            raise exceptions.PermissionDenied(f"This token's team is not granted the namespace {work.namespace}.")
        if queries.is_another_teams(viewer, source_id, ask.allocation):
            return Response({"detail": "Another team's work uses this allocation's name."}, status=409)
        return acquire(request, source_id, ask, credential)


class Release(APIView):
    write_scope = TokenScope.GATE
    per_source = True

    @extend_schema(request=ReleaseSerializer, responses=ReleasedSerializer)
    def post(self, request: Request) -> Response:
        """Frees an allocation's slots, or its place in line. Doing so twice is harmless."""
        given = validated(ReleaseSerializer, request.data)
        source_id, allocation = source_id_for(request, given.get("source")), given["allocation"]
        own = not queries.is_another_teams(viewer_of(request), source_id, allocation)
        return Response({"released": own and gate.release(source_id, allocation)})


class AcquireAsWorkload(APIView):
    authentication_classes = []
    permission_classes = []

    def get_authenticate_header(self, request: Request) -> str:
        return "Bearer"

    @extend_schema(
        request=None,
        auth=[{"token": []}],  # type: ignore[list-item]
        parameters=[WaitOptionSerializer, OpenApiParameter("source", str, OpenApiParameter.PATH)],
        responses={200: GrantSerializer, 202: PlaceSerializer} | dict.fromkeys((401, 404, 409, 503), ProblemSerializer),
    )
    def post(self, request: Request, source: str) -> Response:
        """Acquires a slot for a Nomad allocation, whose workload identity must have the audience `whywait`."""
        timing = validated(WaitOptionSerializer, request.query_params)
        if (token := bearer_secret(request)) is None:
            raise exceptions.NotAuthenticated("Send the task's workload identity as Authorization: Bearer JWT.")
        found = find_source(Viewer(), source)  # The caller is unknown until this source has checked its identity.
        if found is None or found.connector.identify is None or not found.followed:
            raise exceptions.NotFound("whywait follows no Nomad source of that name.")
        try:
            who = async_to_sync(found.connector.identify)(found.settings, token)
        except Refused as error:
            raise exceptions.AuthenticationFailed(str(error)) from None
        except SourceError:
            # The cause may name Nomad's address, and the caller is still unknown.
            raise TemporarilyUnavailable("whywait cannot get Nomad's signing keys.") from None
        allocation = find_allocation(Viewer(source_id=found.pk), found, who.allocation)
        if allocation is None:
            return UnknownAllocation(timing["wait"])
        credential = Credential(trusted_until=time.time() + TRUST_IDENTITY_FOR)
        return acquire(request, found.pk, gate.Ask(allocation.work.key, allocation.key, **timing), credential)


class TicketSerializer(serializers.ModelSerializer[Ticket]):
    source = read_only_text("source.name")  # type: ignore[assignment]
    namespace = read_only_text("work.namespace")
    job = read_only_text("work.job")
    name = read_only_text("work.name")
    node = read_only_text("node.name", allow_null=True)
    asked_at = TimeField()
    granted_at = TimeField(allow_null=True)
    expires_at = TimeField(allow_null=True)
    closed_at = TimeField(allow_null=True)
    gives_up_at = TimeField(allow_null=True)

    class Meta:
        model = Ticket
        fields = [
            *("id", "source", "namespace", "job", "name", "allocation", "node", "pool", "stage", "ending"),
            *("priority", "asked_at", "granted_at", "expires_at", "closed_at", "gives_up_at", "never_asked"),
        ]


class TicketFilters(SourceFilters):
    allocation = TextFilter()
    node = TextFilter()
    stage = ChoiceFilter(Stage)
    ending = ChoiceFilter(TicketEnding)


class Tickets(ListResource):
    """A ticket is a place in line or a grant. Closed tickets are listed for a week."""

    list_query = staticmethod(queries.list_tickets)
    serializer_class = TicketSerializer
    filters = TicketFilters


router = SimpleRouter()
router.register("gate/tickets", Tickets, basename="tickets")
ROUTES = {"gate/acquire/": Acquire, "gate/release/": Release, "gate/nomad/<str:source>/": AcquireAsWorkload}
urlpatterns = [*(path(route, view.as_view()) for route, view in ROUTES.items()), *router.urls]
