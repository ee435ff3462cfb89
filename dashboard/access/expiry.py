"""Selects the expired sessions, admin log entries, sent forms and failed sign-ins."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

from axes.models import AccessAttempt
from django.contrib.admin.models import LogEntry
from django.contrib.sessions.models import Session
from django.db.models import QuerySet

from dashboard.access.models import SentForm

KEEP_CHANGES = timedelta(days=400)
KEEP_FAILED_SIGN_INS = timedelta(days=1)
KEEP_SENT_FORMS = timedelta(days=14)  # This is how long a session lasts, and so how long a tab can be reloaded.


def expired(now: float) -> Iterator[tuple[str, QuerySet[Any]]]:
    current_time = datetime.fromtimestamp(now, UTC)
    yield "sessions", Session.objects.filter(expire_date__lt=current_time)
    yield "admin changes", LogEntry.objects.filter(action_time__lt=current_time - KEEP_CHANGES)
    yield "sent forms", SentForm.objects.filter(sent_at__lt=current_time - KEEP_SENT_FORMS)
    yield "failed sign-ins", AccessAttempt.objects.filter(attempt_time__lt=current_time - KEEP_FAILED_SIGN_INS)
