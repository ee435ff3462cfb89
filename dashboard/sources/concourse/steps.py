"""Works out the state of each step of one build from the build's events."""

import re
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dashboard.facts import LOG_TAIL_BYTES, Outcome, TaskEvent
from dashboard.sources.concourse import wire
from dashboard.sources.scrub import scrubbed
from dashboard.wording import clipped

KINDS = ("task", "get", "put", "check", "set_pipeline", "load_var", "run")
IMAGE = re.compile(r"/image-(?:check|get)")
LOCKED = "waiting to acquire resource lock"
EVENTS_KEPT = 30


class Leaf(NamedTuple):
    """A leaf is a step of a build's plan that contains no other, such as a get, a put or a task."""

    kind: str
    name: str
    type: str = ""  # This is the step's resource type.
    version: str = ""  # This is the version that a get fetches.


@dataclass(eq=False)
class Step:
    """A step is one leaf of the plan. The steps that check and fetch its image count as parts of it."""

    id: str
    leaf: Leaf
    platform: str = ""
    waiting_since: float | None = None
    waiting_part: str = ""  # This is the id of the step itself, or of one of its image steps.
    locked_since: float | None = None
    placement: "Placement | None" = None
    placements: int = 0
    finished: bool = False
    failed: bool = False
    has_children: bool = False
    image_error: str = ""
    log: bytearray = field(default_factory=bytearray)
    events: deque[TaskEvent] = field(default_factory=lambda: deque(maxlen=EVENTS_KEPT))

    @property
    def title(self) -> str:
        return f"{self.leaf.kind} {self.leaf.name}".strip()


@dataclass(eq=False)
class Placement:
    """A placement is an unbroken time on workers, from a step's first image step to its end.

    A wait for a worker breaks it.
    """

    step: Step
    key: str
    worker: str
    wanted_at: float
    placed_at: float
    moved_at: float
    own: bool = False  # The step itself has been placed, not only its image steps.
    doing: str = ""
    source: str = ""  # The step was last seen to receive a volume from this worker.
    started_at: float | None = None
    ended_at: float | None = None
    outcome: Outcome | None = None


class StepFailure(NamedTuple):
    step: Step
    key: str
    time: float
    worker: str
    exit_code: int | None
    message: str
    log: str


class Steps:
    def __init__(self, build: int, *, keep_logs: bool) -> None:
        self.build = build
        self.keep_logs = keep_logs
        self.leaves: dict[str, Leaf] = {}
        # This maps each image step to its owner. Under `across` their ids do not show whose they are.
        self.owners: dict[str, str] = {}
        self.steps: dict[str, Step] = {}
        self.waiting: dict[str, Step] = {}  # The step that has waited longest comes first.
        self.locked: dict[str, Step] = {}
        self.placed: dict[str, Placement] = {}
        self.workers: set[str] = set()  # These are all the workers that the build has used.
        self.time = 0.0
        self.status = ""
        self.error = ""  # This is an error that belongs to no step.
        self.any_failure = False
        # These hold what has changed since the emitter last emptied them.
        self.moved: dict[str, Placement] = {}
        self.failures: list[StepFailure] = []
        self.queue_changed_at: float | None = None

    def read_plan(self, plan: Any) -> None:
        """Names every leaf in a plan, whatever wraps it."""
        unread = [plan]
        while unread:
            node = unread.pop()
            if isinstance(node, list):
                unread += node
            elif isinstance(node, dict):
                unread += (value for key, value in node.items() if key != "values")
                for kind in KINDS:
                    if isinstance(node.get("id"), str) and isinstance(leaf := node.get(kind), dict):
                        name = clipped(str(leaf.get("name") or leaf.get("message") or ""), 200)
                        self.leaves[node["id"]] = Leaf(
                            kind, name, *(str(leaf.get(key) or "") for key in ("type", "version"))
                        )
                        self.read_image_plans(node["id"], leaf)

    def read_image_plans(self, owner: str, leaf: dict[str, Any]) -> None:
        for image in leaf.get("image_check_plan"), leaf.get("image_get_plan"):
            if isinstance(image, dict) and isinstance(image.get("id"), str):
                self.owners[image["id"]] = self.owners.get(owner, owner)

    def key_of(self, step: Step) -> str:
        return f"{self.build}/{step.id}"

    def apply(self, event: wire.BuildEvent) -> None:
        data = event.data
        self.time = data.time or self.time
        if event.event == "status":
            if data.status in wire.FINAL:
                self.close(data.status, self.time)
        elif not data.origin.id:
            self.error = scrubbed(data.message) if event.event == "error" else self.error
        elif not self.status:
            owner = IMAGE.split(self.owners.get(data.origin.id, data.origin.id), 1)[0]
            if owner not in self.steps:
                self.steps[owner] = Step(owner, self.leaves.get(owner, Leaf("step", "")))
            if event.event == "log":
                self.write(self.steps[owner], data.payload, own=owner == data.origin.id)
            else:
                self.advance(self.steps[owner], event.event, data)

    def advance(self, step: Step, what: str, data: wire.EventData) -> None:
        own = data.origin.id == step.id
        verb, _, kind = what.partition("-")
        if own and kind in KINDS and step.leaf.kind == "step":
            step.leaf = Leaf(kind, "")
        if own and data.config:
            step.platform = data.config.platform or step.platform
        if what in ("image-check", "image-get", "across-substeps"):
            self.read_plan([data.plan, data.substeps])
            step.has_children |= what == "across-substeps"
            return
        self.record(step, what, data)
        if what == "waiting-for-worker":
            self.wait(step, data.origin.id)
        elif what == "selected-worker":
            self.place(step, data.selected_worker, own=own)
        elif what == "streaming-volume":
            self.describe(
                step, f"is receiving {data.volume or 'a volume'} from {data.source_worker}", data.source_worker
            )
        elif what == "waiting-for-streamed-volume":
            self.describe(step, f"waits while another step copies {data.volume or 'a volume'}")
        elif verb == "start" and own and kind != "get":  # A get says that it starts before it has a worker.
            self.start(step)
        elif verb in ("finish", "error"):
            self.end(step, data, own=own, errored=verb == "error")

    def record(self, step: Step, what: str, data: wire.EventData) -> None:
        message = data.selected_worker or scrubbed(data.message) or data.volume
        if what.startswith("finish-"):
            message = f"Exit status {data.exit_status}"
        if not step.finished:
            name = step.leaf.name + ("" if data.origin.id == step.id else " (image)")
            step.events.append(TaskEvent(self.time, name, what, message))

    def write(self, step: Step, text: str, *, own: bool) -> None:
        placed = step.placement and step.placement.own
        if LOCKED in text and own and not placed and step.leaf.kind == "get" and step.id not in self.locked:
            self.end_placement(step, Outcome.SUCCEEDED)  # Its image has been fetched.
            step.locked_since = self.queue_changed_at = self.time
            self.locked[step.id] = step
        if self.keep_logs and not step.finished:
            step.log += text.encode()
            del step.log[:-LOG_TAIL_BYTES]

    def wait(self, step: Step, part: str) -> None:
        if step.placement and (step.placement.started_at is None or part == step.id):
            self.end_placement(step, Outcome.LOST if step.placement.own else Outcome.SUCCEEDED)
        if step.waiting_since is None:
            step.waiting_since = self.time
            self.waiting[step.id] = step
        step.waiting_part, self.queue_changed_at = part, self.time

    def stop_waiting(self, step: Step) -> None:
        if self.waiting.pop(step.id, None):
            self.queue_changed_at = self.time
        if self.locked.pop(step.id, None):
            self.queue_changed_at = self.time
        step.waiting_since = step.locked_since = None

    def place(self, step: Step, worker: str, *, own: bool) -> None:
        wanted_at = step.waiting_since or self.time
        self.stop_waiting(step)
        # After a restart of the web node every step repeats its events, though nothing runs twice.
        if step.finished or not worker:
            return
        if step.placement and step.placement.own:
            if not own or step.placement.worker == worker:
                return
            self.end_placement(step, Outcome.LOST)
        if step.placement is None:
            step.placements += 1
            key = self.key_of(step) + (f"~{step.placements}" if step.placements > 1 else "")
            step.placement = self.placed[key] = Placement(step, key, worker, wanted_at, self.time, self.time)
        elif step.placement.worker != worker:
            step.placement.worker, step.placement.moved_at = worker, self.time
        step.placement.own = own
        self.workers.add(worker)
        self.describe(step, "is being set up" if own else "is fetching its image")
        if own and step.leaf.kind == "get":
            self.start(step)

    def describe(self, step: Step, doing: str, source: str = "") -> None:
        if step.placement and step.placement.started_at is None:
            step.placement.doing, step.placement.source = doing, source
            self.moved[step.placement.key] = step.placement

    def start(self, step: Step) -> None:
        if step.placement and step.placement.started_at is None:
            step.placement.started_at = self.time
            self.moved[step.placement.key] = step.placement

    def end(self, step: Step, data: wire.EventData, *, own: bool, errored: bool) -> None:
        self.stop_waiting(step)
        interrupted = data.message == "interrupted"
        failed = not interrupted and (errored or data.exit_status != 0 or not data.succeeded)
        if not own:
            if failed:
                step.image_error = scrubbed(data.message) or "its image could not be fetched"
            return
        if failed and not step.finished and not self.echoes_child(step, errored=errored):
            self.fail(step, data.exit_status or None, scrubbed(data.message))
        self.end_placement(step, Outcome.CANCELLED if interrupted else Outcome.FAILED if failed else Outcome.SUCCEEDED)
        step.finished |= not errored  # A step that errored can be run again.
        step.log, step.image_error = bytearray(), ""

    def echoes_child(self, step: Step, *, errored: bool) -> bool:
        """Returns whether a failure only repeats a child's. An `across` step repeats how its children ended."""
        children = (other for other in self.steps.values() if other.id.startswith(step.id + "/"))
        return step.has_children and (not errored or any(child.failed for child in children))

    def fail(self, step: Step, exit_code: int | None, message: str) -> None:
        if step.failed:
            return
        step.failed = self.any_failure = True
        if step.image_error not in message:
            message = f"{message} ({step.image_error})" if message else step.image_error
        key, worker = (step.placement.key, step.placement.worker) if step.placement else (self.key_of(step), "")
        self.failures.append(
            StepFailure(step, key, self.time, worker, exit_code, message, step.log.decode(errors="ignore"))
        )

    def end_placement(self, step: Step, outcome: Outcome) -> None:
        if placement := step.placement:
            placement.ended_at, placement.outcome = self.time, outcome
            self.moved[placement.key] = self.placed.pop(placement.key)
            step.placement = None

    def close(self, status: str, time: float) -> None:
        self.status, self.time = status, time
        for step in self.steps.values():
            self.stop_waiting(step)
            if step.image_error and not step.finished:
                self.fail(step, None, "")
            self.end_placement(step, Outcome.CANCELLED if status == "aborted" else Outcome.GONE)
