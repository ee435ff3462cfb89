"""These types hold pushed events after validation. Values are normalised, so a repeat is equal to its original."""

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import asdict, replace

from dashboard.facts import Outcome, Reason, Room, WorkKey


class NodeSeen(Struct, frozen=True, gc=False):
    """A `node.seen` event reports on a node. An unset field leaves the node's value as it was."""

    node: str
    time: float
    pool: str | UnsetType = UNSET
    state: str | UnsetType = UNSET
    max_starting: int | UnsetType | None = UNSET
    max_active: int | UnsetType | None = UNSET
    cpu: int | None = None
    memory: int | None = None


class WorkDetails(Struct, frozen=True, gc=False, omit_defaults=True):
    """Holds the optional fields of `work.waiting`. Each lasts until a later event of the work gives it again."""

    cpu: int | None = None
    memory: int | None = None
    priority: int | None = None
    url: str | None = None

    def updated(self, newer: "WorkDetails") -> "WorkDetails":
        return replace(self, **{field: value for field, value in asdict(newer).items() if value is not None})

    @property
    def room(self) -> Room:
        return Room(self.cpu or 0, self.memory or 0)


class OfWork(Struct, frozen=True, gc=False, tag=True, array_like=True):
    """Each subclass's name is stored as the tag of its JSON, so renaming one would break stored events."""

    work: WorkKey
    time: float


class Waiting(OfWork, frozen=True):
    count: int
    reason: Reason
    pool: str
    detail: str


class DetailedWaiting(Waiting, frozen=True):
    """This has a class of its own, because a new field on `Waiting` would change the digests of stored events."""

    details: WorkDetails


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


QueueEvent = Waiting | DetailedWaiting | WorkEnded
AllocationEvent = Placed | Started | Ended
WorkEvent = QueueEvent | AllocationEvent


class Push(Struct):
    """A push holds the events of one request."""

    nodes: list[NodeSeen] = []
    works: list[WorkEvent] = []
    logs: dict[str, str] = {}

    def __len__(self) -> int:
        return len(self.nodes) + len(self.works)
