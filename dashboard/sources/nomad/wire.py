"""Declares the fields of Nomad's objects that whywait reads, under Nomad's names. No others are parsed or stored.

Allocations and evaluations leave empty fields out; other objects send null.
"""

from datetime import datetime
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct

Label = Annotated[str, Meta(max_length=512, pattern=r"\A[^\x00]*\Z")]
Nanos = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Amount = Annotated[int, Meta(ge=-(2**31), lt=2**31)]
NANO = 1e-9


def seconds(stamp: datetime | None) -> float | None:
    """Returns a time in Unix seconds, or None if it was never set, which Go writes as the year 1."""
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


class RequestedDevice(NomadObject):
    Name: str
    Count: int = 1
    Constraints: list[Constraint] | None = None


class RequestedResources(NomadObject):
    CPU: int = 0
    Cores: int = 0
    MemoryMB: int = 0
    SecretsMB: int = 0
    Networks: list[Network] | None = None
    Devices: list[RequestedDevice] | None = None


class ServiceCheck(NomadObject):
    Name: str = ""
    Interval: Nanos = 0
    OnUpdate: str = ""


class Service(NomadObject):
    Provider: str = ""
    Checks: list[ServiceCheck] | None = None


class CheckResult(NomadObject):
    Check: str = ""
    Mode: str = ""
    Status: str = ""
    StatusCode: int = 0
    Output: str = ""


class Task(NomadObject):
    Name: Label
    Driver: str = ""
    Constraints: list[Constraint] | None = None
    Resources: RequestedResources | None = None
    Services: list[Service] | None = None
    KillTimeout: Nanos = 0
    ShutdownDelay: Nanos = 0
    lifecycle: Lifecycle | None = msgspec.field(default=None, name="Lifecycle")


class Volume(NomadObject):
    Type: str = ""
    Source: str = ""
    ReadOnly: bool = False
    PerAlloc: bool = False
    Sticky: bool = False
    AccessMode: str = ""
    AttachmentMode: str = ""
    ID: str = ""  # Of a node's volumes, only the dynamic ones have this.


class HostVolume(NomadObject):
    State: str = ""
    RequestedCapabilities: list[Volume] | None = None


class VolumeClaim(NomadObject):
    ID: str = ""
    TaskGroupName: str = ""
    VolumeID: str = ""


class GroupDisk(NomadObject):
    SizeMB: int = 0
    Migrate: bool = False


class UpdateStrategy(NomadObject):
    MaxParallel: int = 0
    HealthCheck: str = ""
    MinHealthyTime: Nanos = 0


class RescheduleRules(NomadObject):
    Attempts: Amount = 0
    Unlimited: bool = False


class DisconnectStrategy(NomadObject):
    Replace: bool | None = None


class PeriodicSchedule(NomadObject):
    Enabled: bool = False
    Spec: str = ""
    Specs: list[str] | None = None
    ProhibitOverlap: bool = False
    TimeZone: str = ""


class Group(NomadObject):
    Name: Label
    Count: Amount = 1
    Tasks: list[Task] | None = None
    Constraints: list[Constraint] | None = None
    Networks: list[Network] | None = None
    Volumes: dict[str, Volume] | None = None
    EphemeralDisk: GroupDisk | None = None
    Update: UpdateStrategy | None = None
    Services: list[Service] | None = None
    ReschedulePolicy: RescheduleRules | None = None
    Disconnect: DisconnectStrategy | None = None
    PreventRescheduleOnLost: bool = False  # Before 1.8 this stands for `Disconnect.Replace = false`.
    ShutdownDelay: Nanos | None = None


class GroupSummary(NomadObject):
    Queued: int = 0


class JobSummaries(NomadObject):
    Summary: dict[str, GroupSummary] | None = None
    ModifyIndex: int = 0


class Job(NomadObject):
    """A job from the job list has `JobSummary` and no task groups, and a job fetched singly has the groups."""

    ID: Label
    Namespace: Label = "default"
    ParentID: Label = ""
    Type: str = ""
    Priority: Amount | None = None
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
    Periodic: Any = None  # The list gives a flag, and a job fetched singly gives its `PeriodicSchedule`.
    ParameterizedJob: Any = None
    Dispatched: bool = False
    JobSummary: JobSummaries | None = None


class AllocationMetric(NomadObject):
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
    Type: str = ""
    Priority: Amount | None = None
    NodeID: Label = ""
    WaitUntil: datetime | None = None
    QuotaLimitReached: str = ""
    FailedTGAllocs: dict[Label, AllocationMetric] | None = None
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
    ExitCode: int = 0  # Windows has exit codes of 2**31 and above.
    Signal: Amount = 0
    StartDelay: Nanos = 0
    KillTimeout: Nanos = 0
    FailsTask: bool = False
    Details: EventDetails | None = None


class TaskState(NomadObject):
    State: str = ""
    Failed: bool = False
    Restarts: Amount = 0
    Paused: str = ""  # Only Nomad Enterprise sets this, for a task with a `schedule` block.
    StartedAt: datetime | None = None
    FinishedAt: datetime | None = None
    Events: list[NomadTaskEvent] | None = None


class CpuResources(NomadObject):
    CpuShares: int = 0
    ReservedCores: list[int] | None = None
    ReservableCpuCores: list[int] | None = None
    ReservedCpuCores: list[int] | None = None


class MemoryResources(NomadObject):
    MemoryMB: int = 0


class DiskResources(NomadObject):
    DiskMB: int = 0
    Ports: list[StaticPort] | None = None


class DeviceInstance(NomadObject):
    Healthy: bool = False


class Device(NomadObject):
    Vendor: str = ""
    Type: str = ""
    Name: str = ""
    DeviceIDs: list[str] | None = None
    Instances: list[DeviceInstance] | None = None


class AllocatedTaskResources(NomadObject):
    Cpu: CpuResources = msgspec.field(default_factory=CpuResources)
    Memory: MemoryResources = msgspec.field(default_factory=MemoryResources)
    Networks: list[Network] | None = None
    Devices: list[Device] | None = None


class AllocationResources(NomadObject):
    Tasks: dict[str, AllocatedTaskResources] | None = None
    TaskLifecycles: dict[str, Lifecycle | None] | None = None
    Shared: DiskResources = msgspec.field(default_factory=DiskResources)


class AllocationHealth(NomadObject):
    Healthy: bool | None = None


class Reschedule(NomadObject):
    RescheduleTime: Nanos = 0
    Delay: Nanos = 0


class Reschedules(NomadObject):
    Events: list[Reschedule] | None = None


class NomadAllocation(NomadObject):
    ID: Label
    JobID: Label
    TaskGroup: Label
    NodeID: Annotated[Label, Meta(min_length=1)]
    Namespace: Label = "default"
    Name: Label = ""
    NodeName: Label = ""
    EvalID: str = ""
    DeploymentID: str = ""  # Only the stream sends this.
    JobVersion: int | None = None  # Only the list sends this.
    ClientStatus: str = "pending"
    ClientDescription: str = ""
    DesiredStatus: str = "run"
    PreviousAllocation: str = ""
    NextAllocation: Label = ""
    PreemptedByAllocation: str = ""
    FollowupEvalID: str = ""
    DeploymentStatus: AllocationHealth | None = None
    RescheduleTracker: Reschedules | None = None
    TaskStates: dict[Label, TaskState] | None = None
    AllocatedResources: AllocationResources | None = None
    CreateTime: Nanos = 0
    ModifyTime: Nanos = 0
    CreateIndex: int = 0
    ModifyIndex: int = 0


class GroupDeployment(NomadObject):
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
    TaskGroups: dict[str, GroupDeployment] | None = None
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
    ReservedPorts: str = ""


class NodeNetwork(NomadObject):
    Addresses: list[Address] | None = None


class Core(NomadObject):
    BaseSpeed: int = 0
    MaxSpeed: int = 0
    GuessSpeed: int = 0


class CpuTopology(NomadObject):
    Cores: list[Core] | None = None


class ProcessorResources(NomadObject):
    Topology: CpuTopology | None = None


class NodeCapacity(NomadObject):
    Cpu: CpuResources = msgspec.field(default_factory=CpuResources)
    Memory: MemoryResources = msgspec.field(default_factory=MemoryResources)
    Disk: DiskResources = msgspec.field(default_factory=DiskResources)
    Processors: ProcessorResources | None = None
    Networks: list[Network] | None = None
    NodeNetworks: list[NodeNetwork] | None = None
    Devices: list[Device] | None = None


class ReservedNetworks(NomadObject):
    ReservedHostPorts: str = ""


class NodeReservation(NomadObject):
    Cpu: CpuResources = msgspec.field(default_factory=CpuResources)
    Memory: MemoryResources = msgspec.field(default_factory=MemoryResources)
    Disk: DiskResources = msgspec.field(default_factory=DiskResources)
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
    NodeResources: NodeCapacity | None = None
    ReservedResources: NodeReservation | None = None
    Events: list[NodeEvent] | None = None
    StatusUpdatedAt: Annotated[int, msgspec.Meta(ge=0, le=2**33)] = 0
    ModifyIndex: int = 0


class PreemptionSettings(NomadObject):
    SystemSchedulerEnabled: bool = False
    SysBatchSchedulerEnabled: bool = False
    BatchSchedulerEnabled: bool = False
    ServiceSchedulerEnabled: bool = False


class SchedulerSettings(NomadObject):
    PreemptionConfig: PreemptionSettings


class SchedulerSettingsReply(NomadObject):
    SchedulerConfig: SchedulerSettings


class Member(NomadObject):
    Status: str = ""
    Tags: dict[str, str] | None = None


class ServerMembers(NomadObject):
    ServerRegion: str = ""
    Members: list[Member] | None = None


class EventPayload(NomadObject, rename="pascal"):
    allocation: NomadAllocation | None = None
    evaluation: Evaluation | None = None
    job: Job | None = None
    deployment: Deployment | None = None
    node: Raw = Raw()  # Most nodes only accompany an allocation's update, so they are parsed on demand.
    deleted: bool = False


class Event(NomadObject):
    Topic: str
    Payload: EventPayload
    Type: str = ""
    Key: str = ""
    Namespace: str = ""
    Index: int = 0
