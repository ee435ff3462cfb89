"""Carries out a form once, however often a reload, the Back button or a double click sends it.

Django masks the CSRF token afresh for each page, so the token tells pages apart and no template needs another field.
"""

import json
import time
from collections.abc import Callable
from datetime import timedelta
from functools import wraps
from typing import Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.middleware.csrf import CSRF_TOKEN_LENGTH
from django.utils import timezone
from django.utils.crypto import salted_hmac

from dashboard.access.models import SentForm
from dashboard.ledger.transactions import write_transaction

CSRF_FIELD = "csrfmiddlewaretoken"
FIRST_TOKEN_FIELD = "first_token"  # Back fetches the page again, so forms.js sends the token that it had at first.
ABANDONED_AFTER = timedelta(minutes=2)  # A form with no answer by then was in a process that has died.
LONGEST_WAIT = 20
ALREADY_DONE = "That form was sent twice. It was carried out once."
SECRET_IS_GONE = "Its secret cannot be shown again. If you did not copy it, replace it."
UNDER_WAY = "That form was sent twice, and the first is still being carried out. Reload in a moment."


def once(view: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a view for signed-in people. A repeated POST is sent to wherever the first one led.

    A POST counts as carried out if it answers with a redirect, or names its page in `Content-Location`, as one that
    shows a secret does. Any other answer, such as a preview or a form with errors, may be asked for again.
    """

    @wraps(view)
    def guarded(request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        token = request.POST.get(FIRST_TOKEN_FIELD) or request.POST.get(CSRF_FIELD, "")
        if len(token) != CSRF_TOKEN_LENGTH:  # A script sends the cookie's shorter token, and means each request.
            return view(request, *args, **kwargs)
        sent, is_first = claim(request, token)
        if not is_first:
            return answer_to_repeat(request, sent)
        try:
            response = view(request, *args, **kwargs)
            sent.status = response.status_code
            sent.location = response.get("Location") or response.get("Content-Location") or ""
            return response
        finally:
            with write_transaction():
                row = SentForm.objects.filter(pk=sent.pk)
                row.update(status=sent.status, location=sent.location) if sent.location else row.delete()

    return guarded


def digest_of(*parts: object) -> str:
    return salted_hmac("whywait.sent_form", json.dumps(parts), algorithm="sha256").hexdigest()


def claim(request: HttpRequest, token: str) -> tuple[SentForm, bool]:
    """Returns the form's row and whether this request made it. It waits for an earlier one that is under way."""
    page = digest_of(request.user.pk, request.get_full_path(), token)
    # The values may include a password. The token is not stored, so their digest gives nothing to guess against.
    values = digest_of(token, sorted(f for f in request.POST.lists() if f[0] not in (CSRF_FIELD, FIRST_TOKEN_FIELD)))
    deadline = time.monotonic() + LONGEST_WAIT
    while True:
        with write_transaction():
            earlier = SentForm.objects.filter(page=page)
            earlier.exclude(values=values).delete()
            earlier.filter(location="", sent_at__lt=timezone.now() - ABANDONED_AFTER).delete()
            sent, is_first = SentForm.objects.get_or_create(page=page, values=values)
        if is_first or sent.location or time.monotonic() > deadline:
            return sent, is_first
        time.sleep(0.2)


def answer_to_repeat(request: HttpRequest, first: SentForm) -> HttpResponse:
    if not first.location:
        return HttpResponse(UNDER_WAY, status=409, content_type="text/plain")
    if first.status == 307:  # The first was passed on to another view, which will see the repeat too.
        return HttpResponseRedirect(first.location, preserve_request=True)
    messages.info(request, f"{ALREADY_DONE} {SECRET_IS_GONE}" if first.status == 200 else ALREADY_DONE)
    return HttpResponseRedirect(first.location)
