"""These types hold pushed events after validation. Values are normalised, so a repeat is equal to its original."""

from msgspec import UNSET, Struct, UnsetType

from dashboard.facts import Outcome, Reason, WorkKey


class Seen(Struct, frozen=True, gc=False):
    """A `node.seen` event reports on a node. An unset field leaves the node's value as it was."""

    node: str
    time: float
    pool: str | UnsetType = UNSET
    state: str | UnsetType = UNSET
    max_starting: int | UnsetType | None = UNSET
    max_active: int | UnsetType | None = UNSET


class OfWork(Struct, frozen=True, gc=False, tag=True, array_like=True):
    """Each subclass's name is stored as the tag of its JSON, so renaming one would break stored events."""

    work: WorkKey
    time: float


class Waiting(OfWork, frozen=True):
    count: int
    reason: Reason
    pool: str
    detail: str


class WorkEnded(OfWork, frozen=True):
    pass


class OfAllocation(OfWork, frozen=True):
    allocation: str
    node: str


class Placed(OfAllocation, frozen=True):
    pass


class Started(OfAllocation, frozen=True):
    pass


class Ended(OfAllocation, frozen=True):
    outcome: Outcome
    exit_code: int | None
    message: str
    log: str  # This is a key of `Push.logs`. The text is stored only with the failure.


QueueEvent = Waiting | WorkEnded
AllocationEvent = Placed | Started | Ended
WorkEvent = QueueEvent | AllocationEvent


class Push(Struct):
    """A push holds the events of one request."""

    nodes: list[Seen] = []
    works: list[WorkEvent] = []
    logs: dict[str, str] = {}

    def __len__(self) -> int:
        return len(self.nodes) + len(self.works)
