"""The vocabulary that every source speaks.

A fact states how a thing stands at a time, so applying it twice is harmless. Times are Unix seconds.
"""

from enum import StrEnum
from typing import Literal, NamedTuple

from msgspec import Struct


class Reason(StrEnum):
    CAPACITY = "capacity"
    TOO_LARGE = "too_large"
    NO_NODES = "no_nodes"
    NODES_UNAVAILABLE = "nodes_unavailable"
    CONSTRAINT = "constraint"
    DRIVER = "driver"
    PORT = "port"
    DISTINCT = "distinct"
    QUOTA = "quota"
    SCHEDULER = "scheduler"
    RETRY_DELAY = "retry_delay"
    ROLLOUT = "rollout"
    ROLLOUT_FAILED = "rollout_failed"
    PAUSED = "paused"
    MAX_IN_FLIGHT = "max_in_flight"
    INPUTS = "inputs"
    LIMIT = "limit"
    STARTING = "starting"
    TEMPLATE = "template"
    PREDECESSOR = "predecessor"
    NODE_UNREACHABLE = "node_unreachable"
    UNKNOWN = "unknown"


# For a wait with no diagnosis, the reasons that more nodes would relieve.
RELIEVABLE = (Reason.CAPACITY, Reason.NO_NODES, Reason.NODES_UNAVAILABLE)


class Verdict(StrEnum):
    NEEDS_ACTION = "needs_action"
    UNKNOWN = "unknown"
    CLEARS = "clears"


class Outcome(StrEnum):
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    LOST = "lost"
    CANCELLED = "cancelled"
    GONE = "gone"  # No longer listed, and its end was never seen.


READY = "ready"  # The one node state that takes work. The others are the scheduler's own words.
GONE = "gone"  # A node that its scheduler no longer lists.


class WorkKey(NamedTuple):
    namespace: str
    job: str
    name: str


class Evidence(Struct, frozen=True, omit_defaults=True, gc=False):
    basis: Literal["known", "inferred", "scheduler"]
    text: str
    time: float | None = None


class Explanation(Struct, frozen=True, gc=False):
    reason: Reason
    verdict: Verdict
    summary: str
    advice: str
    evidence: tuple[Evidence, ...] = ()


class Rule(Struct, frozen=True, omit_defaults=True):
    """A test of a node. Either side may be `${attribute}`. `meaning` replaces the usual words for a node that fails."""

    left: str
    operator: str
    right: str = ""
    meaning: str = ""


class Port(NamedTuple):
    network: str
    number: int


class Room(Struct, frozen=True, omit_defaults=True, gc=False):
    """An amount of a node: CPU in MHz, memory and disk in MB, and whole cores."""

    cpu: int = 0
    memory: int = 0
    disk: int = 0
    cores: int = 0


class Claim(Struct, frozen=True, omit_defaults=True, gc=False):
    """What a placed allocation takes from its node."""

    room: Room = Room()
    ports: tuple[tuple[str, int], ...] = ()  # address, port
    devices: tuple[tuple[str, int], ...] = ()  # vendor/type/model, count


class Distinct(Struct, frozen=True):
    """At most `allowed` copies on nodes that share a value of `attribute`; with no attribute, on one node."""

    attribute: str
    allowed: int
    namespace: str
    job: str
    name: str | None  # None counts the copies of the whole job.


class Need(Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """What one copy asks of a node."""

    pool: str = ""  # Empty for any.
    datacenters: tuple[str, ...] = ()  # `*` is a wildcard.
    node: str = ""  # The key of the only node that will do.
    rules: tuple[Rule, ...] = ()
    drivers: tuple[str, ...] = ()
    volumes: tuple[tuple[str, bool], ...] = ()  # name, must be writable
    devices: tuple[tuple[str, int], ...] = ()
    network_mode: str = ""
    networks: tuple[str, ...] = ()
    ports: tuple[Port, ...] = ()
    room: Room = Room()
    distinct: tuple[Distinct, ...] = ()
    # Set when the scheduler refused every matching node by a limit that it does not disclose: what to say of them.
    refusal: str = ""
    inferred: bool = False  # The rules are a best guess.
    replaces: str = ""  # The key of an allocation that stops to make way for it, and so is not in its way.


class Shape(Struct, frozen=True, omit_defaults=True):
    """What a node offers when it is empty."""

    datacenter: str = ""
    attributes: dict[str, str] = {}  # What `${...}` in a rule refers to.
    drivers: dict[str, str] = {}  # name: empty when healthy, else what is wrong
    volumes: dict[str, bool] = {}  # name: writable
    devices: dict[str, int] = {}  # vendor/type/model: healthy count
    network_modes: tuple[str, ...] = ()
    addresses: dict[str, tuple[str, ...]] = {}  # network: its addresses
    reserved_ports: tuple[tuple[int, int], ...] = ()  # inclusive ranges
    room: Room = Room()
    core_speed: int = 0  # MHz that one whole core takes out of `room.cpu`
    max_allocations: int = 0


class Node(Struct, frozen=True):
    key: str
    name: str
    time: float
    pool: str = ""
    state: str = READY
    shape: Shape = Shape()
    max_starting: int | None = None
    max_active: int | None = None
    booted_at: float | None = None
    notes: tuple[Evidence, ...] = ()  # Shown on its page, and beside work that waits for it.


class Work(Struct, frozen=True, gc=False):
    """Optional: any fact about a work makes it known."""

    work: WorkKey
    time: float
    parent: str = ""  # The job that this one was dispatched or launched from.
    reference: str = ""  # The scheduler's own id, where its URLs use one.
    ended: bool = False


class Diagnosis(Struct, frozen=True):
    """One explanation for all work with the same need. It is sent before the first wait that names it."""

    key: str
    time: float
    need: Need
    explanation: Explanation
    nearest: tuple[str, ...] = ()  # Keys of the nodes that come closest, best first.
    relievable: bool = False  # More nodes like those in its pool would help.
    copies_per_node: int | None = None  # How many copies one such node would hold.


class Wait(Struct, frozen=True, gc=False):
    """Unplaced copies that stand still for one reason."""

    explanation: Explanation
    count: int = 1
    pool: str = ""
    node: str = ""  # The key of the node it is bound for, if any.
    diagnosis: str = ""  # While the wait is open, that diagnosis supplies its words.
    since: float | None = None  # When it began, if that was before it was first stated.
    at_least: bool = False  # It began earlier still, and nobody knows when.
    last_attempt_at: float | None = None
    holders: tuple[WorkKey, ...] = ()


class Queue(Struct, frozen=True, gc=False):
    """All the unplaced waits of a work, at most one for each node and reason. Those left out have ended."""

    work: WorkKey
    time: float
    waits: tuple[Wait, ...] = ()


class Allocation(Struct, frozen=True, gc=False):
    """One placed copy. Unless it has ended it runs, or `waiting` says why not; the ledger makes waits of those."""

    work: WorkKey
    key: str
    node: str  # The node's key.
    time: float
    placed_at: float
    waiting: Explanation | None = None
    wanted_at: float | None = None
    started_at: float | None = None
    ended_at: float | None = None
    outcome: Outcome | None = None
    label: str = ""
    claim: Claim = Claim()


class Hold(Struct, frozen=True):
    """whywait's gate began, or ceased, to hold an allocation, which need not have been placed or even seen yet."""

    work: WorkKey
    allocation: str
    time: float
    holding: bool
    node: str = ""  # The node's key.
    pool: str = ""


class TaskEvent(Struct, frozen=True):
    time: float
    task: str
    type: str
    message: str


class Failure(Struct, frozen=True):
    work: WorkKey
    allocation: str
    time: float
    cause: str
    node: str = ""  # The node's key; empty if it was never placed.
    task: str = ""
    exit_code: int | None = None
    signal: int | None = None
    out_of_memory: bool = False
    events: tuple[TaskEvent, ...] = ()
    replacement: str = ""  # The key of the allocation that took its place.


LOG_TAIL_BYTES = 64 * 1024


class LogTail(Struct, frozen=True):
    """The end of a failure's log, or why it could not be had. It is sent after its failure."""

    allocation: str
    task: str
    stream: str
    text: str = ""
    missing: str = ""


class History(Struct, frozen=True):
    """All that ever happened to a work, in order. It replaces what the ledger held, so late news lands in its place."""

    work: WorkKey
    facts: tuple[Queue | Allocation, ...]


class Census(Struct, frozen=True):
    """Everything that is open now. Whatever else the ledger holds open has gone."""

    time: float
    nodes: frozenset[str]
    allocations: frozenset[str]
    queues: frozenset[WorkKey]
    works: frozenset[WorkKey] | None = None  # Those that have not ended, from a source that gives references.


Fact = Node | Work | Diagnosis | Queue | Allocation | Hold | Failure | LogTail | History | Census
