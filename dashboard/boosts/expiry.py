from collections.abc import Iterable

from django.db.models import QuerySet

from dashboard.boosts.models import Boost
from dashboard.ledger.expiry import KEEP_HISTORY


def expired(now: float) -> Iterable[tuple[str, QuerySet[Boost]]]:
    """Selects old boosts, including those with no reported end, since their agent is not coming back."""
    return [("CPU boosts", Boost.objects.filter(started_at__lt=now - KEEP_HISTORY))]
