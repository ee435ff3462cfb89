from collections.abc import Iterable

from django.db.models import QuerySet

from dashboard.boosts.models import Boost
from dashboard.ledger.expiry import KEEP_HISTORY


def expired(now: float) -> Iterable[tuple[str, QuerySet[Boost]]]:
    """Those without an end go too: their agent is not coming back."""
    return [("CPU boosts", Boost.objects.filter(started_at__lt=now - KEEP_HISTORY))]
