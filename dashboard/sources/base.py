"""What a kind of source offers to the rest of whywait, and what it gets in return."""

from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from dashboard.facts import Fact, WorkKey


class SourceError(Exception):
    """The message is shown to people, so it holds no secret."""


class Unreachable(SourceError):
    """The scheduler did not answer, or not in a way that can be read."""


class Refused(SourceError):
    """The scheduler answered, and does not let whywait see what it needs."""


@dataclass(frozen=True)
class Settings:
    address: str = ""
    options: Mapping[str, str] = field(default_factory=dict, repr=False)  # A switch that is on has any value.
    keep_logs: bool = True


class Option(NamedTuple):
    """One field of a source's form. Secrets are never shown again."""

    name: str
    label: str
    help: str = ""
    form: Literal["line", "text", "switch"] = "line"
    secret: bool = False


class Feed(Protocol):
    """Where a connector puts what it learns."""

    async def send(self, facts: Sequence[Fact]) -> None:
        """Returns once they are stored. Facts are applied in the order of the calls."""

    async def heard(self, detail: str = "") -> None:
        """Says that the stored picture is current. Call it after the first full picture, then every few seconds."""

    async def behind(self, detail: str) -> None:
        """Says that the stored picture may be out of date, which holds until the next call of `heard`."""

    async def kept_logs(self, allocations: Collection[str]) -> set[str]:
        """Those among these failed allocations whose log tails need not be fetched again."""

    async def has_failure(self, work: WorkKey, since: float) -> bool:
        """Whether a failure of this work, at or after that time, is already kept."""

    async def ask_gate(self, work: WorkKey, allocation: str) -> bool:
        """Whether it may start. Only the demo asks on its allocations' behalf: real ones ask for themselves."""


class Locator(NamedTuple):
    """What a scheduler's URL points at. An empty part matches anything."""

    namespace: str = ""
    job: str = ""
    name: str = ""
    reference: str = ""
    allocation: str = ""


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
class Kind:
    name: str
    label: str
    options: tuple[Option, ...] = ()
    # Runs until it is cancelled or raises. The follower calls it again after a pause, with nothing remembered.
    follow: Callable[[Settings, Feed], Awaitable[None]] | None = None
    # "Test connection": says what can be seen, or raises a SourceError that names what is missing.
    probe: Callable[[Settings], Awaitable[str]] | None = None
    from_environment: Callable[[Mapping[str, str]], Settings | None] = lambda environment: None
    locate: Callable[[str], Locator | None] = lambda url: None
    # The scheduler's own page for a work, given the source's address and the work's reference.
    link: Callable[[str, WorkKey, str], str] = lambda address, work, reference: ""
    importer: Callable[[], Import] | None = None
    takes_events: bool = False  # Its facts arrive by POST; its gate grants are leases, and it may be told a node.
    places_before_gate: bool = True  # Work knows its node when it asks the gate, so a per-node limit can hold.
    simulated: bool = False
    # Given a workload's own signed token, says which allocation it is, or raises Refused.
    identify: Callable[[Settings, str], Awaitable[Locator]] | None = None
    # Sets or clears the mark that steers placement away from a node, given a token that may do so and the node's key.
    mark_busy: Callable[[Settings, str, str, bool], None] | None = None
