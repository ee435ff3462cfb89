"""Defines what can be asked about a change to the past, and what the answer holds."""

from typing import TYPE_CHECKING, NamedTuple

from dashboard.common.viewer import Viewer
from dashboard.ledger.models import Source
from dashboard.limits.models import DAY, Limit

if TYPE_CHECKING:
    from dashboard.delays.percentiles import Summary

USUAL_WINDOW = 7 * DAY
LONGEST_WINDOW = 31 * DAY
MOST_ALLOCATIONS = 200_000
MOST_ADDED_NODES = 5000
LARGEST_NODE = 10**9


class Unanswerable(Exception):
    """The question cannot be answered as it was asked. `field` names the part of it to change."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(field, message)
        self.field, self.message = field, message


class AddedNodes(NamedTuple):
    pool: str | None  # None stands for the source's only pool.
    number: int  # A negative number takes nodes away.
    cpu: int | None = None
    memory: int | None = None


class Question(NamedTuple):
    viewer: Viewer
    source: Source
    since: float
    until: float
    limit: Limit | None = None  # If this has an id, it takes the place of the saved limit with that id.
    nodes: AddedNodes | None = None
    pool: str | None = None  # If this is set, the figures are of the starts in this pool alone.


class ReplayProgress(NamedTuple):
    share: float
    text: str


class GateHolds(NamedTuple):
    """Sums up the starts that waited at the gate."""

    starts: int = 0
    seconds: float = 0
    longest: float = 0


class CrowdEffect(NamedTuple):
    """Says that a start took `slowdown` times as long with `crowd` starting on its node as with the fewest."""

    crowd: int
    slowdown: float
    suggested_max: int


class Comparison(NamedTuple):
    """Holds the total delays of the same starts as they were, as replayed, and as replayed with the change."""

    actual: "Summary"
    replayed: "Summary"
    changed: "Summary"
    trusted: bool
    held_before: GateHolds
    held: GateHolds
    unstarted: int  # With the change, this many never start. They count as waiting until the replay ends.
    crowding: CrowdEffect | None
    notes: list[str]


def window_of(source: Source, since: float | None, until: float | None) -> tuple[float, float]:
    """Fills in the ends that were left out, and refuses a window that is too long."""
    end = source.now if until is None else until
    start = end - USUAL_WINDOW if since is None else since
    if start > end:
        raise Unanswerable("since", "The window ends before it starts.")
    if end - start > LONGEST_WINDOW:
        raise Unanswerable("since", f"A replay covers at most {LONGEST_WINDOW // DAY} days. Choose a shorter window.")
    # The last allocation of an import may have started in the very instant at which its clock stopped.
    return start, end + 1e-3 if until is None else end
