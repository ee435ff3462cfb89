"""The fields of Nomad's objects that whywait reads, under Nomad's names. Nothing else is ever parsed, let alone stored.

Allocations and evaluations leave empty fields out; other objects send null.
"""

from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

T = TypeVar("T")
Label = Annotated[str, Meta(max_length=512, pattern=r"\A[^\x00]*\Z")]
Nanos = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Amount = Annotated[int, Meta(ge=-(2**31), lt=2**31)]
NANO = 1e-9


def seconds(stamp: datetime | None) -> float | None:
    """Go writes a time that was never set as the year 1."""
    return stamp.timestamp() if stamp and 1970 < stamp.year < 3000 else None


class NomadObject(Struct, gc=False):
    pass


class Constraint(NomadObject):
    LTarget: str = ""
    Operand: str = "="
    RTarget: str = ""


class Lifecycle(NomadObject):
    Hook: str = ""
    Sidecar: bool = False


class StaticPort(NomadObject):
    Value: int = 0
    HostIP: str = ""
    HostNetwork: str = ""
    IgnoreCollision: bool = False


class Network(NomadObject):
    Mode: str = ""
    IP: str = ""
    ReservedPorts: list[StaticPort] | None = None
    DynamicPorts: list[StaticPort] | None = None


class AskedDevice(NomadObject):
    Name: str
    Count: int = 1
    Constraints: list[Constraint] | None = None


class Asked(NomadObject):
    CPU: int = 0
    Cores: int = 0
    MemoryMB: int = 0
    SecretsMB: int = 0
    Networks: list[Network] | None = None
    Devices: list[AskedDevice] | None = None


class Task(NomadObject):
    Name: Label
    Driver: str = ""
    Constraints: list[Constraint] | None = None
    Resources: Asked | None = None
    lifecycle: Lifecycle | None = msgspec.field(default=None, name="Lifecycle")


class Volume(NomadObject):
    Type: str = ""
    Source: str = ""
    ReadOnly: bool = False
    PerAlloc: bool = False


class GroupDisk(NomadObject):
    SizeMB: int = 0


class Strategy(NomadObject):
    MaxParallel: int = 0


class Group(NomadObject):
    Name: Label
    Count: Amount = 1
    Tasks: list[Task] | None = None
    Constraints: list[Constraint] | None = None
    Networks: list[Network] | None = None
    Volumes: dict[str, Volume] | None = None
    EphemeralDisk: GroupDisk | None = None
    Update: Strategy | None = None


class GroupSummary(NomadObject):
    Queued: int = 0


class Summaries(NomadObject):
    Summary: dict[str, GroupSummary] | None = None
    ModifyIndex: int = 0


class Job(NomadObject):
    """A row of the job list has `JobSummary` and no groups."""

    ID: Label
    Namespace: Label = "default"
    ParentID: Label = ""
    Type: str = ""
    Status: str = ""
    Stop: bool = False
    Stable: bool = False
    Version: int = 0
    SubmitTime: Nanos = 0
    CreateIndex: int = 0
    ModifyIndex: int = 0
    JobModifyIndex: int = 0
    NodePool: Label = ""
    Datacenters: list[str] | None = None
    Constraints: list[Constraint] | None = None
    TaskGroups: list[Group] | None = None
    Periodic: Any = None
    ParameterizedJob: Any = None
    Dispatched: bool = False
    JobSummary: Summaries | None = None


class Metric(NomadObject):
    NodesAvailable: dict[str, int] | None = None
    NodesExhausted: int = 0
    ConstraintFiltered: dict[str, int] | None = None
    DimensionExhausted: dict[str, int] | None = None
    QuotaExhausted: list[str] | None = None


class Evaluation(NomadObject):
    ID: Label
    JobID: Label
    Namespace: Label = "default"
    Status: str = ""
    StatusDescription: str = ""
    TriggeredBy: str = ""
    NodeID: Label = ""
    WaitUntil: datetime | None = None
    QuotaLimitReached: str = ""
    FailedTGAllocs: dict[Label, Metric] | None = None
    QueuedAllocations: dict[Label, Amount] | None = None
    CreateTime: Nanos = 0
    ModifyTime: Nanos = 0
    CreateIndex: int = 0
    ModifyIndex: int = 0


class EventDetails(NomadObject):
    oom_killed: str = ""


class NomadTaskEvent(NomadObject):
    Type: str = ""
    Time: Nanos = 0
    DisplayMessage: str = ""
    ExitCode: Amount = 0
    Signal: Amount = 0
    StartDelay: Nanos = 0
    FailsTask: bool = False
    Details: EventDetails | None = None


class TaskState(NomadObject):
    State: str = ""
    Failed: bool = False
    StartedAt: datetime | None = None
    FinishedAt: datetime | None = None
    Events: list[NomadTaskEvent] | None = None


class CpuPart(NomadObject):
    CpuShares: int = 0
    ReservedCores: list[int] | None = None
    ReservableCpuCores: list[int] | None = None
    ReservedCpuCores: list[int] | None = None


class MemoryPart(NomadObject):
    MemoryMB: int = 0


class DiskPart(NomadObject):
    DiskMB: int = 0
    Ports: list[StaticPort] | None = None


class Instance(NomadObject):
    Healthy: bool = False


class Device(NomadObject):
    Vendor: str = ""
    Type: str = ""
    Name: str = ""
    DeviceIDs: list[str] | None = None
    Instances: list[Instance] | None = None


class Given(NomadObject):
    Cpu: CpuPart = msgspec.field(default_factory=CpuPart)
    Memory: MemoryPart = msgspec.field(default_factory=MemoryPart)
    Networks: list[Network] | None = None
    Devices: list[Device] | None = None


class Allocated(NomadObject):
    Tasks: dict[str, Given] | None = None
    TaskLifecycles: dict[str, Lifecycle | None] | None = None
    Shared: DiskPart = msgspec.field(default_factory=DiskPart)


class NomadAllocation(NomadObject):
    ID: Label
    JobID: Label
    TaskGroup: Label
    NodeID: Annotated[Label, Meta(min_length=1)]
    Namespace: Label = "default"
    Name: Label = ""
    NodeName: Label = ""
    EvalID: str = ""
    DeploymentID: str = ""  # Only in the stream.
    JobVersion: int | None = None  # Only in the list.
    ClientStatus: str = "pending"
    DesiredStatus: str = "run"
    PreviousAllocation: str = ""
    NextAllocation: Label = ""
    PreemptedByAllocation: str = ""
    FollowupEvalID: str = ""
    TaskStates: dict[Label, TaskState] | None = None
    AllocatedResources: Allocated | None = None
    CreateTime: Nanos = 0
    ModifyTime: Nanos = 0
    CreateIndex: int = 0
    ModifyIndex: int = 0


class GroupRollout(NomadObject):
    DesiredTotal: Amount = 0
    DesiredCanaries: Amount = 0
    PlacedAllocs: Amount = 0
    HealthyAllocs: Amount = 0
    UnhealthyAllocs: Amount = 0
    Promoted: bool = False
    AutoPromote: bool = False


class Deployment(NomadObject):
    ID: Label
    JobID: Label
    Namespace: Label = "default"
    JobVersion: int = 0
    JobCreateIndex: int = 0
    Status: str = ""
    StatusDescription: str = ""
    TaskGroups: dict[str, GroupRollout] | None = None
    CreateTime: Nanos = 0
    ModifyTime: Nanos = 0
    CreateIndex: int = 0
    ModifyIndex: int = 0


class Driver(NomadObject):
    Detected: bool = False
    Healthy: bool = False
    HealthDescription: str = ""


class Address(NomadObject):
    Alias: str = ""
    Address: str = ""


class NodeNetwork(NomadObject):
    Addresses: list[Address] | None = None


class Core(NomadObject):
    BaseSpeed: int = 0
    MaxSpeed: int = 0
    GuessSpeed: int = 0


class CoreList(NomadObject):
    Cores: list[Core] | None = None


class ProcessorPart(NomadObject):
    Topology: CoreList | None = None


class Offered(NomadObject):
    Cpu: CpuPart = msgspec.field(default_factory=CpuPart)
    Memory: MemoryPart = msgspec.field(default_factory=MemoryPart)
    Disk: DiskPart = msgspec.field(default_factory=DiskPart)
    Processors: ProcessorPart | None = None
    Networks: list[Network] | None = None
    NodeNetworks: list[NodeNetwork] | None = None
    Devices: list[Device] | None = None


class ReservedNetworks(NomadObject):
    ReservedHostPorts: str = ""


class Reserved(NomadObject):
    Cpu: CpuPart = msgspec.field(default_factory=CpuPart)
    Memory: MemoryPart = msgspec.field(default_factory=MemoryPart)
    Disk: DiskPart = msgspec.field(default_factory=DiskPart)
    Networks: ReservedNetworks = msgspec.field(default_factory=ReservedNetworks)


class NodeEvent(NomadObject):
    Message: str = ""
    Timestamp: datetime | None = None


class NomadNode(NomadObject):
    ID: Annotated[Label, Meta(min_length=1)]
    Name: Label = ""
    Datacenter: str = ""
    NodePool: Label = ""
    NodeClass: str = ""
    Status: Label = ""
    SchedulingEligibility: str = "eligible"
    DrainStrategy: Any = None
    NodeMaxAllocs: int = 0
    Attributes: dict[str, str] | None = None
    Meta: dict[str, str] | None = None
    Drivers: dict[str, Driver | None] | None = None
    HostVolumes: dict[str, Volume] | None = None
    NodeResources: Offered | None = None
    ReservedResources: Reserved | None = None
    Events: list[NodeEvent] | None = None
    StatusUpdatedAt: Annotated[int, msgspec.Meta(ge=0, le=2**33)] = 0
    ModifyIndex: int = 0


class Objects(NomadObject, rename="pascal"):
    allocation: NomadAllocation | None = None
    evaluation: Evaluation | None = None
    job: Job | None = None
    deployment: Deployment | None = None
    node: Raw = Raw()  # Most only ride along with an allocation's update, and need not be parsed.
    deleted: bool = False


class Event(NomadObject):
    Topic: str
    Payload: Objects
    Type: str = ""
    Key: str = ""
    Namespace: str = ""
    Index: int = 0


class StreamLine(NomadObject):
    Events: list[Event] | None = None


class RawLine(NomadObject):
    Events: list[Raw]


decode_line, decode_node = msgspec.json.Decoder(StreamLine).decode, msgspec.json.Decoder(NomadNode).decode
MALFORMED = (msgspec.DecodeError, UnicodeError, RecursionError)


def parse_line(line: bytes) -> tuple[list[Event], int]:
    """The line's events, and how many were malformed. One bad event does not cost the others."""
    try:
        events = decode_line(line).Events
    except MALFORMED:
        try:
            return parse_each(msgspec.json.decode(line, type=RawLine).Events, Event)
        except MALFORMED:
            return [], int(bool(line.strip()))
    # `{}` is the heartbeat. Any other object without events is not of this stream.
    return events or [], int(events is None and b'"' in line)


def parse_each(rows: list[Raw], kind: type[T]) -> tuple[list[T], int]:
    parsed = []
    for row in rows:
        with suppress(*MALFORMED):
            parsed.append(msgspec.json.decode(row, type=kind))
    return parsed, len(rows) - len(parsed)
