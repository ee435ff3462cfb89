"""Simulates a scheduler that writes Nomad's objects, so that the code that explains Nomad also explains the demo."""

import heapq
import math
import random
import uuid
from collections.abc import Callable, Collection
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from itertools import count
from typing import NamedTuple

from msgspec.structs import replace

from dashboard.explain import fit
from dashboard.facts import Fact, LogTail, Need, WorkKey
from dashboard.sources.demo import sample_cluster
from dashboard.sources.demo.sample_cluster import SampleBuild
from dashboard.sources.nomad import wire
from dashboard.sources.nomad.dialect import NOMAD_DIALECT
from dashboard.sources.nomad.needs import need_of
from dashboard.sources.nomad.region import RegionState

WAVE_PERIOD = 900
DRAIN_EVERY, DRAIN_FOR = 5400, 300
RETRY_AFTER = 1200
RELEASES = 4
PIECES = 4
BURST, BURST_AFTER = 40, 360  # By then the batch job has taken over the pool from the builds ahead of it.


@dataclass
class UnplacedJob:
    spec: wire.Job
    need: Need
    evaluation: wire.Evaluation
    left: int
    build: SampleBuild | None


class GatedAllocation(NamedTuple):
    work: WorkKey
    resume: Callable[[], None]


class Simulation:
    def __init__(self, now: float) -> None:
        self.region = RegionState(complete_view=True)
        self.random = random.Random(now)
        self.serial = count(1)
        self.scheduled: list[tuple[float, int, Callable[[], None]]] = []
        self.now = self.region.now = now
        self.unplaced: dict[str, UnplacedJob] = {}
        self.starting: dict[str, int] = {}
        self.gated = False
        self.at_gate: dict[str, GatedAllocation] = {}
        self.tails: list[Fact] = []
        self.reschedules: dict[str, list[wire.Reschedule]] = {}
        self.nodes = sample_cluster.nodes()
        for node in self.nodes:
            self.region.set_node(node)
        self.after(0, self.dispatch)
        self.after(DRAIN_EVERY, partial(self.drain, True))

    def after(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self.scheduled, (self.now + seconds, next(self.serial), action))

    def run_until(self, time: float) -> list[Fact]:
        facts: list[Fact] = []
        while self.scheduled and self.scheduled[0][0] <= time:
            self.now, _, action = heapq.heappop(self.scheduled)
            self.region.now = self.now
            action()
            facts += [*self.region.flush_facts(), *self.tails]
            self.tails.clear()
        self.now = self.region.now = time
        return facts + self.region.flush_facts()

    @property
    def nanos(self) -> int:
        return int(self.now * 1e9)

    def new_id(self) -> str:
        return str(uuid.UUID(int=self.random.getrandbits(128)))

    def deploy(self, spec: wire.Job) -> None:
        self.submit(spec, sample_cluster.CRASH if sample_cluster.CRASH.job == spec.ID else None)
        if sample_cluster.CANARY.JobID == spec.ID:
            self.region.set_deployment(replace(sample_cluster.CANARY, CreateTime=self.nanos))

    def dispatch(self) -> None:
        """Submits a build and schedules the next. Builds come in waves, and more slowly while many are waiting."""
        self.submit_build()
        wave = math.sin(2 * math.pi * self.now / WAVE_PERIOD)
        self.after(self.random.expovariate(1 / (11 - 6 * wave + len(self.unplaced) / 4)), self.dispatch)

    def submit_build(self, build: SampleBuild | None = None) -> None:
        build = build or self.random.choice(sample_cluster.BUILDS)
        self.submit(sample_cluster.dispatched(build, f"{int(self.now)}-{self.new_id()[:8]}"), build)

    def cause_incident(self) -> None:
        """Fills the build pool with a batch job, and then dispatches a burst of tests into it."""
        self.submit(sample_cluster.reindex(self.nanos), sample_cluster.REINDEX)
        for number in range(BURST):
            self.after(BURST_AFTER + number / 2, partial(self.submit_build, sample_cluster.BUILDS[0]))

    def use_gate(self) -> None:
        """Makes later builds wait at the gate. It works only in real time, so the past is simulated without it."""
        self.gated = True
        for _ in range(RELEASES):
            self.submit_build(sample_cluster.RELEASE)

    def admit(self, allocation: str) -> None:
        self.after(0, self.at_gate.pop(allocation).resume)

    def submit(self, spec: wire.Job, build: SampleBuild | None) -> None:
        job = self.region.job(spec.Namespace, spec.ID)
        job.set_spec(spec)
        job.set_evaluation(
            evaluation := wire.Evaluation(self.new_id(), spec.ID, Status="blocked", CreateTime=self.nanos)
        )
        group = (spec.TaskGroups or [])[0]
        self.unplaced[spec.ID] = waiting = UnplacedJob(spec, need_of(spec, group), evaluation, group.Count, build)
        self.place_copies(waiting, self.region.cluster.table.machines.values())
        self.report(waiting)

    def schedule(self, node: str) -> None:
        """Offers a node's free resources to the waiting jobs, oldest first."""
        table = self.region.cluster.table
        machines, refused = [table.machines[table.rows[node]]], set()
        for waiting in list(self.unplaced.values()):
            if waiting.need not in refused and self.place_copies(waiting, machines):
                self.report(waiting)
            if waiting.left:
                refused.add(waiting.need)

    def place_copies(self, waiting: UnplacedJob, machines: Collection[fit.Machine]) -> bool:
        """Places as many copies as fit on these nodes, and returns whether it placed any."""
        before = waiting.left
        while waiting.left and (
            fitting := [m for m in machines if not fit.obstacles(waiting.need, m, {}, NOMAD_DIALECT)]
        ):
            waiting.left -= 1
            self.place(waiting, self.random.choice(fitting).node.key)
        return waiting.left < before

    def report(self, waiting: UnplacedJob) -> None:
        job = self.region.job(waiting.spec.Namespace, waiting.spec.ID)
        job.set_queued("main", waiting.left, next(self.serial))
        if not waiting.left:
            job.set_evaluation(replace(waiting.evaluation, Status="complete"))
            del self.unplaced[waiting.spec.ID]

    def place(self, waiting: UnplacedJob, node: str) -> None:
        spec, need, index = waiting.spec, waiting.need, next(self.serial)
        allocated = wire.AllocatedTaskResources(
            wire.CpuResources(need.room.cpu), wire.MemoryResources(need.room.memory)
        )
        ports = [wire.StaticPort(port.number, f"{node}.invalid") for port in need.ports]
        allocation = wire.NomadAllocation(
            *(self.new_id(), spec.ID, "main", node),
            Name=f"{spec.ID}.main[{waiting.left}]",
            NodeName=node,
            EvalID=waiting.evaluation.ID,
            AllocatedResources=wire.AllocationResources({"main": allocated}, None, wire.DiskResources(300, ports)),
            CreateTime=self.nanos,
            CreateIndex=index,
            ModifyIndex=index,
        )
        self.region.set_allocation(allocation)
        download = partial(self.download, spec, allocation, waiting.build)
        if missing := sample_cluster.BLOCKED_TEMPLATES.get(spec.ID):
            self.after(1, partial(self.add_pending_event, allocation, "Template", missing))
        elif self.gated and spec.ParentID:
            self.at_gate[allocation.ID] = GatedAllocation(WorkKey(spec.Namespace, spec.ID, "main"), download)
        else:
            download()

    def download(self, spec: wire.Job, allocation: wire.NomadAllocation, build: SampleBuild | None) -> None:
        node = allocation.NodeID
        allocation = self.add_task_event(allocation, "pending", "Driver", "Downloading image")
        self.starting[node] = self.starting.get(node, 0) + 1
        self.transfer(node, self.random.uniform(5, 9) / PIECES, PIECES, partial(self.start, spec, allocation, build))

    def transfer(self, node: str, seconds_alone: float, pieces: int, then: Callable[[], None]) -> None:
        """Downloads on one node share its link, so each piece is slowed by the others that are then under way."""
        rest = partial(self.transfer, node, seconds_alone, pieces - 1, then) if pieces > 1 else then
        self.after(seconds_alone * self.starting[node] ** 1.2, rest)

    def add_pending_event(self, allocation: wire.NomadAllocation, kind: str, message: str) -> None:
        self.add_task_event(allocation, "pending", kind, message)

    def add_task_event(
        self, old: wire.NomadAllocation, status: str, kind: str, message: str, code: int = 0
    ) -> wire.NomadAllocation:
        details = wire.EventDetails("true" if code == 137 else "false")
        event = wire.NomadTaskEvent(kind, self.nanos, message, ExitCode=code, Details=details)
        events = [*((old.TaskStates["main"].Events or ()) if old.TaskStates else ()), event]
        state = wire.TaskState(
            status if status in ("pending", "running") else "dead", status == "failed", Events=events
        )
        allocation = replace(
            old, ClientStatus=status, TaskStates={"main": state}, ModifyTime=self.nanos, ModifyIndex=next(self.serial)
        )
        self.region.set_allocation(allocation)
        return allocation

    def start(self, spec: wire.Job, allocation: wire.NomadAllocation, build: SampleBuild | None) -> None:
        self.starting[allocation.NodeID] -= 1
        allocation = self.add_task_event(allocation, "running", "Started", "Task started by client")
        if build:
            self.after(build.runs_for * self.random.uniform(0.6, 1.5), partial(self.end, spec, allocation, build))

    def end(self, spec: wire.Job, allocation: wire.NomadAllocation, build: SampleBuild) -> None:
        code = (137 if "Killed" in build.log else 1) if self.random.random() < build.failure_rate else 0
        job = self.region.job(spec.Namespace, spec.ID)
        if spec.Type == "service":
            due = datetime.fromtimestamp(self.now + RETRY_AFTER, UTC)
            timer = wire.Evaluation(self.new_id(), spec.ID, Status="pending", WaitUntil=due, CreateTime=self.nanos)
            job.set_evaluation(timer)
            earlier = self.reschedules.get(spec.ID, [])
            allocation = replace(allocation, FollowupEvalID=timer.ID, RescheduleTracker=wire.Reschedules(earlier))
            self.after(RETRY_AFTER, partial(self.retry, spec, timer, build))
        else:
            job.set_spec(replace(spec, Status="dead"))
        self.add_task_event(allocation, "failed" if code else "complete", "Terminated", f"Exit Code: {code}", code)
        if code:
            self.tails.append(LogTail(allocation.ID, "main", "stderr", build.log))
        if build is sample_cluster.RELEASE and self.gated:
            self.after(5, partial(self.submit_build, build))
        self.after(0.2, partial(self.schedule, allocation.NodeID))

    def retry(self, spec: wire.Job, timer: wire.Evaluation, build: SampleBuild) -> None:
        job = self.region.job(spec.Namespace, spec.ID)
        job.set_evaluation(replace(timer, Status="complete"))
        job.group("main").retries.clear()
        move = wire.Reschedule(self.nanos, RETRY_AFTER * 10**9)
        self.reschedules[spec.ID] = [*self.reschedules.get(spec.ID, [])[-4:], move]  # Nomad keeps the last five.
        self.submit(spec, build)

    def drain(self, on: bool) -> None:
        self.region.set_node(replace(self.nodes[3], DrainStrategy=on))
        self.after(DRAIN_FOR if on else DRAIN_EVERY, partial(self.drain, not on))
        self.schedule(self.nodes[3].ID)
