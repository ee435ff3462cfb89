"""The facts that every source reports to the ledger.

A fact describes the state of something at one time, so applying it twice is harmless. Times are Unix seconds.
A "work" is the unit that waits, such as a Nomad task group or a Concourse job, and a "copy" is one instance of it.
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
    UNHEALTHY = "unhealthy"
    GAVE_UP = "gave_up"
    OVERLAP = "overlap"
    REJECTED = "rejected"
    IMAGE = "image"
    CONFIG = "config"


# More nodes would relieve a wait that has one of these reasons and no diagnosis.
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
    GONE = "gone"  # The scheduler no longer lists it, and its end was never seen.


READY = "ready"  # Only a node in this state takes work. Other states keep the scheduler's own names.
GONE = "gone"  # A node has this state once its scheduler no longer lists it.


class WorkKey(NamedTuple):
    namespace: str
    job: str
    name: str


class Evidence(Struct, frozen=True, omit_defaults=True, gc=False):
    basis: Literal["known", "inferred", "scheduler"]
    text: str
    time: float | None = None


class Room(Struct, frozen=True, omit_defaults=True, gc=False):
    """Room is an amount of a node's resources: CPU in MHz, memory and disk in MB of 2**20 bytes, and whole cores.

    A scheduler that shares out CPU by the core gives `millicores` and leaves `cpu` at 0. It also gives its exact
    numbers of bytes, which decide whether work fits, while reports add up the rounded `memory` and `disk`.
    """

    cpu: int = 0
    memory: int = 0
    disk: int = 0
    cores: int = 0
    millicores: int = 0
    memory_bytes: int = 0
    disk_bytes: int = 0


OTHER_WORK = "other work"


class OtherWork(Struct, frozen=True, omit_defaults=True, gc=False):
    """Describes work that an explanation refers to, apart from the work that waits."""

    namespace: str
    job: str  # A dispatch is named by its parent. An empty name stands for the rest of a long list.
    copies: int = 1
    room: Room = Room()  # Its copies together hold this much of what is lacking.
    kind: str = ""  # This is the `kind` of its claims.
    stuck: Reason | None = None  # It waits itself for this reason, which is not known to clear.
    overdue: bool = False  # It is batch work that has run for far longer than is usual.


class Explanation(Struct, frozen=True, gc=False):
    reason: Reason
    verdict: Verdict
    summary: str
    advice: str
    evidence: tuple[Evidence, ...] = ()
    # No sentence names other work. The summary says `OTHER_WORK`, and a reader who may see these reads their names.
    others: tuple[OtherWork, ...] = ()
    due_at: float | None = None  # The scheduler has set this time for the next try.


class Rule(Struct, frozen=True, omit_defaults=True):
    """A rule tests a node, and either side may be `${attribute}`.

    The source's `Dialect` defines the operators. If `meaning` is set, it replaces the usual sentence about a node
    that fails the test.
    """

    left: str
    operator: str
    right: str = ""
    meaning: str = ""


class Alternatives(Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """A node must meet every rule of at least one of these terms."""

    terms: tuple[tuple[Rule, ...], ...]
    origin: str = ""  # This phrase says what asks for them, if the work itself does not.


class PlacementBlocker(Struct, frozen=True, omit_defaults=True):
    """A blocker keeps work off every node alike, as a missing volume does."""

    wanted: str
    actual: str
    advice: str
    verdict: Verdict = Verdict.NEEDS_ACTION


class NodeTaint(Struct, frozen=True, omit_defaults=True, gc=False):
    """A taint keeps all work off a node that does not tolerate it."""

    key: str
    value: str = ""
    effect: str = ""
    state: str = ""  # If this is set, the taint says that the node is out of service, and this says how.
    implied: bool = False  # The node does not list it, so a spread that honours taints ignores it.


class TaintToleration(Struct, frozen=True, omit_defaults=True, gc=False):
    """Names taints that do not keep work away. An empty key or effect matches any, as does a value of None."""

    key: str = ""
    value: str | None = None
    effect: str = ""


class LabelTest(NamedTuple):
    key: str
    values: tuple[str, ...] | None = None  # The label has one of these values, or any value if this is None.
    negated: bool = False


Labels = tuple[tuple[str, str], ...]


class PeerRelation(StrEnum):
    NEAR = "near"  # The node's domain must have an allocation that all of a need's rules of this relation select.
    APART = "apart"  # The node's domain must have no selected allocation.
    SPREAD = "spread"  # The node's domain may have at most `max_skew` more than the emptiest domain has.
    REPELS = "repels"  # This is a claim's rule, which keeps selected work out of its domain.


class PeerRule(Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """Relates work to the allocations that it selects by their labels.

    A domain is all the nodes that share a value of `attribute`.
    """

    relation: PeerRelation
    attribute: str
    labels: tuple[LabelTest, ...] | None  # None selects nothing.
    namespaces: tuple[str, ...] = ()
    # This also selects the namespaces whose labels pass. In a need it is None, or empty for all namespaces.
    namespace_labels: tuple[LabelTest, ...] | None = None
    max_skew: int = 1  # This and the rest apply only to a spread.
    min_domains: int = 1  # With fewer domains than this, the emptiest counts as having none.
    only_matching: bool = True  # Only the nodes that meet the need's own rules count.
    only_tolerated: bool = False  # Only the nodes whose taints the need tolerates count.


class Port(NamedTuple):
    network: str
    number: int


BATCH = "batch"  # Work of this kind ends by itself.
SERVICE = "service"  # Work of this kind runs until someone stops it.


class Claim(Struct, frozen=True, omit_defaults=True, gc=False):
    """A claim lists the resources that a placed allocation takes from its node."""

    room: Room = Room()
    ports: tuple[tuple[str, int], ...] = ()  # Each pair is an address and a port.
    devices: tuple[tuple[str, int], ...] = ()  # Each pair is a name from `Shape.devices` and a count.
    kind: str = ""  # This is `BATCH` or `SERVICE`, or empty if it is not known.
    priority: int | None = None
    labels: Labels = ()
    repels: tuple[PeerRule, ...] = ()
    leaving: bool = False  # It is being deleted, so no spread counts it.
    overdue: bool = False  # It is batch work that has run for far longer than is usual.


class Distinct(Struct, frozen=True):
    """Allows at most `allowed` copies on nodes that share a value of `attribute`, or on one node if that is empty."""

    attribute: str
    allowed: int
    namespace: str
    job: str
    name: str | None  # None counts the copies of the whole job.


class Preemption(Struct, frozen=True, omit_defaults=True):
    """Says which allocations the scheduler could evict to make room for a copy."""

    up_to: int  # Only allocations of this priority or lower can be evicted.
    obstacle: str = ""  # This clause says why the scheduler evicts none, if it does not.
    remedy: str = ""  # This sentence says how to remove that obstacle.
    cores_obstacle: str = ""  # This clause takes the place of both where whole cores are lacking.


class Need(Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """A need lists what one copy requires of a node."""

    pool: str = ""  # An empty name allows any pool.
    datacenters: tuple[str, ...] = ()  # `*` is a wildcard.
    node: str = ""  # If this is set, only the node with this key will do.
    rules: tuple[Rule, ...] = ()
    drivers: tuple[str, ...] = ()
    volumes: tuple[tuple[str, bool], ...] = ()  # Each pair is a name and whether the volume must be writable.
    devices: tuple[tuple[str, int], ...] = ()  # Each pair is a kind and a count, which one model must supply.
    network_mode: str = ""
    networks: tuple[str, ...] = ()
    ports: tuple[Port, ...] = ()
    room: Room = Room()
    distinct: tuple[Distinct, ...] = ()
    # This sentence is shown for matching nodes if the scheduler refused them all by a limit that it does not disclose.
    refusal: str = ""
    inferred: bool = False  # The rules are a best guess.
    # The allocation with this key stops when the copy is placed, so its resources count as free.
    replaces: str = ""
    priority: int | None = None  # The scheduler places work of a higher priority first.
    preemption: Preemption | None = None
    # This many copies of a service wait, and all need room at once. It is 0 for work whose copies can take turns.
    service_copies: int = 0
    service_count: int = 0  # The service wants this many copies in all, if wanting fewer would end its wait.
    alternatives: tuple[Alternatives, ...] = ()
    blockers: tuple[PlacementBlocker, ...] = ()
    tolerations: tuple[TaintToleration, ...] = ()
    peers: tuple[PeerRule, ...] = ()
    # Peer rules select the work by these three. Labels that no rule mentions may be left out.
    namespace: str = ""
    labels: Labels = ()
    namespace_labels: Labels = ()
    unchecked: tuple[str, ...] = ()  # Each phrase names a requirement that whywait cannot evaluate.
    room_note: str = ""  # This sentence says why `room` is not simply what the work's main part asks for.


class Shape(Struct, frozen=True, omit_defaults=True):
    """A shape describes what a node offers when it is empty."""

    datacenter: str = ""
    attributes: dict[str, str] = {}  # A rule's `${...}` refers to these.
    drivers: dict[str, str] = {}  # Each name maps to what is wrong with the driver, or to "" if it is healthy.
    volumes: dict[str, bool] = {}  # Each name maps to whether the volume is writable.
    devices: dict[str, int] = {}  # Each model of device maps to its number of healthy devices.
    network_modes: tuple[str, ...] = ()
    addresses: dict[str, tuple[str, ...]] = {}  # Each host network maps to its addresses.
    reserved_ports: tuple[tuple[int, int], ...] = ()  # The ranges include both ends.
    room: Room = Room()
    core_speed: int = 0  # Reserving one whole core takes this many MHz out of `room.cpu`.
    max_allocations: int = 0
    # Each address maps to the ranges that are reserved on it alone, on whichever host network it is used.
    reserved_on_address: dict[str, tuple[tuple[int, int], ...]] = {}
    taints: tuple[NodeTaint, ...] = ()


class NodeSetup(NamedTuple):
    """Describes a node as it was before the time `until`."""

    until: float
    pool: str
    cpu: int  # This is in millicores if the node's room has those.
    memory: int


class NodeHistory(Struct, frozen=True, omit_defaults=True):
    first_seen_at: float | None = None
    earlier: tuple[NodeSetup, ...] = ()  # The oldest comes first.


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
    notes: tuple[Evidence, ...] = ()  # These are shown on the node's page, and beside work that waits for it.
    # Only a source whose reports arrive in any order gives this. Otherwise the ledger notes each change as it arrives.
    history: NodeHistory | None = None


class JobVersion(NamedTuple):
    number: int
    time: float
    scaled: tuple[tuple[str, int, int], ...] = ()  # Each item is a work's name, and its copies before and after.


class Work(Struct, frozen=True, gc=False):
    """Gives details of a work. A source need not send it, because any fact about a work makes that work known."""

    work: WorkKey
    time: float
    parent: str = ""  # This job was dispatched or launched from the job named here.
    reference: str = ""  # This holds the scheduler's own id, if its URLs use one.
    ended: bool = False
    outcome: Outcome | None = None  # Without this, how an ended work went is worked out from its allocations.
    # None leaves each of these as it was.
    priority: int | None = None  # Higher goes first.
    room: Room | None = None  # One copy needs this much. A wait's diagnosis, if it has one, is more exact.
    url: str | None = None  # This is the work's page in the scheduler, and must be an http or https URL.
    version: JobVersion | None = None  # This is the latest version of the work's job.


class JobAlias(Struct, frozen=True, gc=False):
    """Gives an id by which people may search for a job, such as that of a Nomad evaluation."""

    namespace: str
    job: str
    key: str
    time: float


class Diagnosis(Struct, frozen=True):
    """A diagnosis explains all work that has the same need. It is sent before the first wait that names it."""

    key: str
    time: float
    need: Need
    explanation: Explanation
    nearest: tuple[str, ...] = ()  # These are the keys of the nodes that come closest to fitting, best first.
    relievable: bool = False  # More nodes like those in its pool would help.
    copies_per_node: int | None = None  # One such node would hold this many copies.


class Wait(Struct, frozen=True, gc=False):
    """A wait covers the unplaced copies of a work that are blocked for the same reason."""

    explanation: Explanation
    count: int = 1
    pool: str = ""
    node: str = ""  # If the copies must run on one node, this is its key.
    diagnosis: str = ""  # While the wait is open, the diagnosis with this key supplies its explanation.
    since: float | None = None  # The wait began at this time, if that was before it was first reported.
    at_least: bool = False  # The wait began even earlier, at an unknown time.
    last_attempt_at: float | None = None
    holders: tuple[WorkKey, ...] = ()


class Queue(Struct, frozen=True, gc=False):
    """A queue lists all of a work's unplaced waits, at most one per node and reason. Any that it omits have ended."""

    work: WorkKey
    time: float
    waits: tuple[Wait, ...] = ()


class Allocation(Struct, frozen=True, gc=False):
    """An allocation is one placed copy.

    Until it ends, it either runs or has `waiting` to say why it does not. The ledger records a wait for the latter.
    One that waits as `unhealthy` has a wait too, but counts as running.
    """

    work: WorkKey
    key: str
    node: str  # This is the node's key.
    time: float
    placed_at: float
    waiting: Explanation | None = None
    wanted_at: float | None = None
    started_at: float | None = None
    ended_at: float | None = None
    outcome: Outcome | None = None
    label: str = ""
    claim: Claim = Claim()
    # It never ran and no longer waits to, because it is being stopped. It has no wait, and still counts as starting.
    stopping_unstarted: bool = False
    gated: bool = False  # It has whywait's gate task, so it should have asked the gate before it started.


class Hold(Struct, frozen=True):
    """Reports that whywait's gate began or ceased to hold an allocation, which may not be placed or even seen yet."""

    work: WorkKey
    allocation: str
    time: float
    holding: bool
    node: str = ""  # This is the node's key.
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
    node: str = ""  # This is the node's key, or empty if the copy was never placed.
    task: str = ""
    exit_code: int | None = None
    signal: int | None = None
    out_of_memory: bool = False
    events: tuple[TaskEvent, ...] = ()
    replacement: str = ""  # The allocation with this key replaced the failed one.


LOG_TAIL_BYTES = 64 * 1024


class LogTail(Struct, frozen=True):
    """Carries the end of a failure's log, or the reason that it is missing. It is sent after its failure."""

    allocation: str
    task: str
    stream: str
    text: str = ""
    missing: str = ""


class History(Struct, frozen=True):
    """A history lists all that ever happened to a work, in order.

    It replaces what the ledger held, so an event that arrives late still takes effect at its own time.
    """

    work: WorkKey
    facts: tuple[Queue | Allocation, ...]


class Census(Struct, frozen=True):
    """A census lists everything that is open now. The ledger closes whatever else it has open."""

    time: float
    nodes: frozenset[str]
    allocations: frozenset[str]
    queues: frozenset[WorkKey]
    # A source that gives references lists here the works that have not ended.
    works: frozenset[WorkKey] | None = None
    # Each is a namespace, a job and a time at which that job was stopped. This dates the end of a wait that was missed.
    stops: tuple[tuple[str, str, float], ...] = ()


Fact = Node | Work | JobAlias | Diagnosis | Queue | Allocation | Hold | Failure | LogTail | History | Census
