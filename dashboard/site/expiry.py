"""Hands each app's `expiry.expired` to the retention sweep, which sits too low in the layout to import them."""

from dashboard.access import expiry as access
from dashboard.alerts import expiry as alerts
from dashboard.boosts import expiry as boosts
from dashboard.delays import expiry as delays
from dashboard.ledger import expiry as ledger
from dashboard.limits import expiry as limits
from dashboard.retention import sweeping
from dashboard.transitions import expiry as transitions

EXPIRIES = sweeping.Expiries(
    of_apps=[access.expired, delays.expired, limits.expired, boosts.expired, alerts.expired],
    of_ledger=[transitions.expired, ledger.expired],
)


def sweep(*, dry_run: bool = False) -> dict[str, int]:
    """Sweeps every app, and returns how many rows of each kind were deleted, or would be in a dry run."""
    return sweeping.count_expired(EXPIRIES) if dry_run else sweeping.sweep(EXPIRIES)
