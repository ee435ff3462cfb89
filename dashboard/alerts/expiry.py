from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

from django.db.models import QuerySet

from dashboard.alerts.models import Alert, Delivery, Silence

KEEP = 30 * 86400


def expired(now: float) -> Iterable[tuple[str, QuerySet[Any]]]:
    cutoff = now - KEEP
    # A message that was resent is kept for its new attempts.
    yield "webhook deliveries", Delivery.objects.filter(created_at__lt=cutoff, due_at__lt=cutoff)
    yield "resolved alerts", Alert.objects.filter(resolved_at__lt=cutoff)
    yield "silences", Silence.objects.filter(expires_at__lt=datetime.fromtimestamp(cutoff, UTC))
