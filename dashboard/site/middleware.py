"""Holds the middleware that answers health checks, refuses bad requests, and answers 503 when the database fails."""

import logging
from collections.abc import Callable

from django.core.exceptions import DisallowedHost
from django.db import InterfaceError, OperationalError
from django.http import HttpRequest, HttpResponse, HttpResponsePermanentRedirect, JsonResponse
from django.middleware.common import CommonMiddleware

from dashboard.ledger.models import Source

log = logging.getLogger(__name__)

# Plotly and the bars on the pages set styles inline. Scripts are never inline.
CONTENT_SECURITY_POLICY = (
    "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
    "object-src 'none'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
)


def unavailable() -> HttpResponse:
    body = {"detail": "whywait cannot use its database at the moment. Try again shortly."}
    return JsonResponse(body, status=503, headers={"Retry-After": "5"})


class MethodPreservingRedirect(HttpResponsePermanentRedirect):
    status_code = 308


class AddSlash(CommonMiddleware):
    """Adds a missing slash with a 308.

    After Django's usual 301, clients repeat a POST as a GET, which would answer 200 and save nothing.
    """

    response_redirect_class = MethodPreservingRedirect


class RequestGuard:
    def __init__(self, get_response: Callable[[HttpRequest], HttpResponse]) -> None:
        self.get_response = get_response

    def __call__(self, request: HttpRequest) -> HttpResponse:
        response = self.health(request) or self.refusal(request) or self.get_response(request)
        response.headers.setdefault("Content-Security-Policy", CONTENT_SECURITY_POLICY)
        return response

    def health(self, request: HttpRequest) -> HttpResponse | None:
        """Answers health checks. This comes before the host check, because probes use any address of the process."""
        if request.path == "/readyz":
            try:
                Source.objects.exists()
            except (OperationalError, InterfaceError):
                return unavailable()
        return JsonResponse({"status": "ok"}) if request.path in ("/healthz", "/readyz") else None

    def refusal(self, request: HttpRequest) -> HttpResponse | None:
        try:
            request.get_host()
        except DisallowedHost:
            detail = "whywait does not answer to this host name. Set WHYWAIT_URL, or add it to WHYWAIT_ALLOWED_HOSTS."
            return JsonResponse({"detail": detail}, status=400)
        if "\0" in request.path or any("\0" in value for _, values in request.GET.lists() for value in values):
            return JsonResponse({"detail": "The URL contains a NUL character."}, status=400)
        return None

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponse | None:
        if not isinstance(error, OperationalError | InterfaceError):
            return None
        log.warning("The database failed: %s", error)
        return unavailable()
