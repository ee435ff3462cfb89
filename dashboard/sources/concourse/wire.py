"""These types list the fields of Concourse's replies that whywait reads.

Whatever is not listed here is dropped while decoding.
"""

from typing import Annotated, Any

from msgspec import Meta, Struct

from dashboard.client.concourse_names import job_name, pipeline_name
from dashboard.facts import Outcome, WorkKey

Time = Annotated[int, Meta(ge=0, lt=10**11)]
OUTCOMES = {
    "succeeded": Outcome.SUCCEEDED,
    "failed": Outcome.FAILED,
    "errored": Outcome.FAILED,
    "aborted": Outcome.CANCELLED,
}
FINAL = frozenset(OUTCOMES)
BLOCKING = "blocking"


class AccessToken(Struct):
    access_token: Annotated[str, Meta(pattern=r"^[!-~]+\Z")]
    expires_in: float = 3600


class Info(Struct, frozen=True):
    version: str
    worker_version: str = ""


class User(Struct):
    teams: dict[str, list[str]] | None = None
    is_admin: bool = False

    def sees(self, team: str) -> bool:
        return self.is_admin or team in (self.teams or ())


class Reference(Struct, frozen=True):
    id: int
    name: str = ""
    status: str = ""


class Build(Struct, frozen=True, gc=False):
    id: int
    team_name: str
    name: str
    status: str
    job_name: str = ""
    pipeline_id: int = 0
    pipeline_name: str = ""
    pipeline_instance_vars: dict[str, Any] | None = None
    start_time: Time = 0
    end_time: Time = 0
    rerun_of: Reference | None = None
    created_by: str | None = None

    @property
    def key(self) -> WorkKey:
        job = job_name(self.pipeline_name, self.pipeline_instance_vars or {}, self.job_name)
        return WorkKey(self.team_name, job, self.name)

    @property
    def title(self) -> str:
        return f"{self.key.job} #{self.name}"

    @property
    def pipeline(self) -> str:
        return pipeline_name(self.pipeline_name, self.pipeline_instance_vars or {})

    @property
    def is_check(self) -> bool:
        return self.name == "check" and not self.job_name

    @property
    def pending(self) -> bool:
        return self.status == "pending"

    @property
    def finished(self) -> bool:
        return self.status in FINAL

    @property
    def failed(self) -> bool:
        return self.status in ("failed", "errored")

    @property
    def scheduling_order(self) -> tuple[int, int]:
        """Returns the build's place in the scheduler's order, in which a rerun stands beside its original."""
        return (self.rerun_of or self).id, self.id


class Pipeline(Struct):
    name: str
    team_name: str
    instance_vars: dict[str, Any] | None = None
    archived: bool = False


class PipelineJob(Struct):
    name: str
    team_name: str
    pipeline_name: str
    pipeline_instance_vars: dict[str, Any] | None = None
    next_build: Reference | None = None


class Container(Struct):
    build_id: int = 0
    build_name: str = ""
    job_name: str = ""
    type: str = ""


class ResourceType(Struct, frozen=True):
    type: str


class Worker(Struct, frozen=True):
    name: str
    state: str
    platform: str = ""
    team: str = ""
    version: str = ""
    tags: tuple[str, ...] | None = None
    resource_types: tuple[ResourceType, ...] | None = None
    start_time: int = 0
    active_tasks: int = 0
    active_containers: int = 0
    active_volumes: int = 0


class Preparation(Struct):
    paused_pipeline: str = ""
    paused_job: str = ""
    max_running_builds: str = ""
    inputs_satisfied: str = ""
    inputs: dict[str, str] | None = None
    missing_input_reasons: dict[str, str] | None = None


class Check(Struct, frozen=True):
    id: int
    status: str = ""
    start_time: int = 0  # This is far in the past when the check has not started.


class Resource(Struct):
    name: str
    last_checked: int = 0
    pinned_version: dict[str, str] | None = None
    build: Check | None = None


class Component(Struct):
    name: str
    paused: bool = False


class Plan(Struct):
    plan: Any = None


class Config(Struct):
    """A configuration may hold secrets, so `pipelines.digest` keeps the few things that are needed."""

    config: dict[str, Any] = {}


class Origin(Struct, frozen=True, gc=False):
    id: str = ""


class TaskConfig(Struct, gc=False):
    platform: str = ""


class EventData(Struct, gc=False):
    time: Time = 0
    origin: Origin = Origin()
    payload: str = ""
    status: str = ""
    message: str = ""
    selected_worker: str = ""
    source_worker: str = ""
    volume: str = ""
    exit_status: int = 0
    succeeded: bool = True
    config: TaskConfig | None = None
    plan: Any = None
    substeps: Any = None


class BuildEvent(Struct, gc=False):
    event: str
    event_id: Annotated[str, Meta(pattern=r"^[0-9]{1,18}\Z")]
    data: EventData


class Envelope(Struct):
    """The envelope is what can still be read of an event whose fields are not the ones above."""

    event_id: Annotated[str, Meta(pattern=r"^[0-9]{1,18}\Z")]
