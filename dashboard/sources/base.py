"""Defines the interface between whywait and a connector, which is the code for one kind of scheduler.

A connector describes itself with a `Kind`, and reports what it sees to a `Feed`. The names and fields here are public.
docs/code.md has an example.
"""

from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple, Protocol

from dashboard.explain.dialect import Dialect
from dashboard.facts import Explanation, Fact, Need, WorkKey


class SourceError(Exception):
    """A connector raises this when it cannot work. People see the message, so it must hold no secret."""


class Unreachable(SourceError):
    """The scheduler did not answer, or not in a way that can be read."""


class Refused(SourceError):
    """The scheduler answered, and does not let whywait see what it needs."""


class InvalidJob(Exception):
    """A job that was given for checking cannot be read. Only the person who gave it sees the message."""


@dataclass(frozen=True)
class Settings:
    """Holds what the operator entered for one source, in the admin or in environment variables."""

    address: str = ""
    options: Mapping[str, str] = field(default_factory=dict, repr=False)  # A switch that is on has any value.
    keep_logs: bool = True


class Option(NamedTuple):
    """Describes one field of a source's admin form. The value of a secret field is never shown again."""

    name: str
    label: str
    help: str = ""
    form: Literal["line", "text", "switch"] = "line"
    secret: bool = False


class Feed(Protocol):
    """A connector reports to whywait through this object."""

    async def send(self, facts: Sequence[Fact]) -> None:
        """Stores the facts, and returns once they are committed. Facts are applied in the order of the calls."""

    async def heard(self, detail: str = "") -> None:
        """Marks the source as live. Call it once the scheduler's whole state is sent, and then every few seconds."""

    async def behind(self, detail: str) -> None:
        """Marks the source as stale until the next call of `heard`."""

    async def kept_logs(self, allocations: Collection[str]) -> set[str]:
        """Returns those of the failed allocations whose log tails need not be fetched again."""

    async def has_failure(self, work: WorkKey, since: float) -> bool:
        """Says whether a failure of this work is stored that happened at or after `since`."""

    async def recent_successes(self) -> list[tuple[WorkKey, float]]:
        """Returns the seconds that the latest stored successes ran, oldest first, with any parent as their job."""

    async def ask_gate(self, work: WorkKey, allocation: str) -> bool:
        """Says whether the allocation may start. Only the demo calls this, since real allocations ask over HTTP."""


class Locator(NamedTuple):
    """Identifies the work that a scheduler's URL points at. An empty part matches anything."""

    namespace: str = ""
    job: str = ""
    name: str = ""
    reference: str = ""
    allocation: str = ""
    alias: str = ""  # This is the key of a `JobAlias`.
    job_prefix: str = ""


class JobText(NamedTuple):
    """Holds a job file that someone wants checked."""

    content: str
    namespace: str = ""  # This applies if the job names none.
    variables: Mapping[str, str] = {}
    variable_files: Sequence[str] = ()


class Admission(NamedTuple):
    """Says that only some of a group's copies would reach the scheduler, and what would hold the rest back."""

    copies: int
    explanation: Explanation


class GroupRequest(NamedTuple):
    """Describes the copies that one work of a job would ask for."""

    name: str
    need: Need
    copies: int = 1
    kind: str = ""  # This is the `kind` of its claims.
    per_node: bool = False  # It runs one copy on every node that matches.
    canaries: int = 0  # An update places this many copies before it stops any.
    gated: bool = False  # Its copies ask whywait's gate.
    work: WorkKey | None = None  # This is set if the file has several jobs, and says which work the group is.
    preempts: bool = False  # A copy with no room evicts what its need's `preemption` allows.
    admission: Admission | None = None
    notes: tuple[str, ...] = ()  # These sentences say what the answer assumes or leaves out.


class JobRequest(NamedTuple):
    """Describes a job that has not been submitted. It would replace any present job of that name."""

    namespace: str
    job: str
    groups: tuple[GroupRequest, ...]
    launches_others: bool = False  # The groups belong to each job that is launched from it.
    canary_note: str = "A canary needs room beside the present copies, which stop only after promotion."
    without_canary: str = "no canary"  # This names the setting with which an update needs no spare room.

    def work_of(self, group: GroupRequest) -> WorkKey:
        return group.work or WorkKey(self.namespace, self.job, group.name)


SubmissionState = Literal["waiting", "running", "succeeded", "failed", "stopped"]


class Submission(NamedTuple):
    """Says how the newest version or run of a job stands."""

    namespace: str
    job: str
    state: SubmissionState
    detail: str
    since: float | None = None
    failed: tuple[str, ...] = ()  # These are the keys of its failed allocations, newest first.


class Import(Protocol):
    """Reads a saved stream. It may also have a `caveat`, a sentence that is shown beside the imported source."""

    @property
    def now(self) -> float: ...

    @property
    def events(self) -> int: ...

    @property
    def skipped(self) -> int: ...

    def read(self, lines: Iterable[bytes]) -> Iterator[list[Fact]]: ...


@dataclass(frozen=True)
class GatePolicy:
    """Says how the gate treats the work of one kind of scheduler. `Kind.gate` gives the policy of a kind."""

    # Each allocation asks for its own slot. Otherwise the work asks once as a whole, as a Concourse build does.
    asks_per_allocation: bool
    # The gate can tell which node a slot is used on. Otherwise it ignores any node that a request names.
    knows_node: bool
    # The gate learns when a holder has started, and frees its starting slot then or after the start timeout.
    # Otherwise the holder keeps that slot until it ends.
    sees_starts: bool
    # The gate picks a node for a request that names only a pool.
    chooses_node: bool
    # A grant lapses unless its holder renews it. Otherwise it lasts until the scheduler reports the holder's end.
    grants_leases: bool
    # Work can ask the gate at all. Otherwise every request is refused, and limits can only be watched.
    applies: bool = True

    @property
    def enforces_node_limits(self) -> bool:
        """Says whether a limit per node, or a cap that a node advertises, can hold work back and not just be shown."""
        return self.applies and self.knows_node


@dataclass(frozen=True)
class Kind:
    """Describes one kind of scheduler. Only the name and the label are required."""

    name: str
    label: str
    options: tuple[Option, ...] = ()
    # This watches the scheduler until it is cancelled. If it raises, it is called afresh after a pause.
    follow: Callable[[Settings, Feed], Awaitable[None]] | None = None
    # "Test connection" calls this. It says what can be seen, or raises a SourceError that names what is missing.
    probe: Callable[[Settings], Awaitable[str]] | None = None
    # This returns the settings of a source that environment variables define, if they define one.
    from_environment: Callable[[Mapping[str, str]], Settings | None] = lambda environment: None
    # This recognises one of the scheduler's URLs, which someone has pasted into the search box.
    locate: Callable[[str], Locator | None] = lambda url: None
    # This returns the URL of the scheduler's own page for a work, given the source's address and the work's reference.
    link: Callable[[str, WorkKey, str], str] = lambda address, work, reference: ""
    importer: Callable[[], Import] | None = None
    takes_events: bool = False  # The scheduler posts events to whywait, and is not followed.
    places_before_gate: bool = True  # Work asks the gate after it has been placed on a node, and not before.
    simulated: bool = False
    # Given a workload's own signed token, this says which allocation it is, or raises Refused.
    identify: Callable[[Settings, str], Awaitable[Locator]] | None = None
    # Given a token and a node's key, this sets or clears the mark that steers placement away from the node.
    mark_busy: Callable[[Settings, str, str, bool], None] | None = None
    # These options of a source are added to its links as query parameters, if they are set.
    link_options: tuple[str, ...] = ()
    # For `whywait check`, this says what a job file would ask for. It raises InvalidJob or a SourceError.
    read_job: Callable[[Settings, JobText], JobRequest] | None = None
    # This says whether a job file is in this kind's format, so that a check need not name its source.
    recognises_job: Callable[[str], bool] = lambda text: True
    # For `whywait wait`, this asks the scheduler about a job, in each namespace that has it unless one is named.
    # If it is not set or returns nothing, the stored facts decide.
    submissions: Callable[[Settings, Locator], list[Submission]] | None = None
    # A pool named `NAMESPACE:REST` is that namespace's own, so other teams see neither it nor its nodes.
    team_pools: bool = False
    # If this is set, the source's form asks for no address. This checks the form's options and returns the address
    # that they name, or raises a SourceError. It must not connect.
    address_of: Callable[[Mapping[str, str]], str] | None = None
    uses_gate: bool = True  # Otherwise no work can ask the gate, so limits are only watched and nothing is boosted.
    # This gives the operators, units and words with which its needs are fitted to its nodes. The default is Nomad's.
    dialect: Dialect | None = None

    @property
    def pushed(self) -> bool:
        """Says whether the source's facts come from `POST /api/v1/events/`."""
        return self.takes_events

    @cached_property
    def gate(self) -> GatePolicy:
        """Derives the gate's policy from the fields that a connector sets."""
        return GatePolicy(
            asks_per_allocation=self.places_before_gate,
            knows_node=self.places_before_gate,
            sees_starts=self.places_before_gate,
            chooses_node=self.takes_events,
            grants_leases=self.takes_events,
            applies=self.uses_gate,
        )
