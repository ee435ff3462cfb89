"""Tracks the open evaluations, unfinished allocations and current deployment of one job."""

import shlex
from collections import deque
from collections.abc import Iterable
from typing import cast

from dashboard import facts
from dashboard.sources.nomad import wire
from dashboard.sources.nomad.failures import SeenEvents
from dashboard.sources.nomad.needs import need_of
from dashboard.sources.nomad.placement_failures import PlacementFailure
from dashboard.sources.nomad.wire import NANO

OPEN = ("pending", "blocked")
PER_NODE = ("system", "sysbatch")


class AllocationState:
    """Holds what is known of one unfinished allocation."""

    __slots__ = (
        "claim",
        "group",
        "job",
        "latest",
        "passing",
        "passing_at",
        "reported",
        "seen",
        "unreachable",
        "wanted_at",
    )

    def __init__(
        self, job: "JobState", group: "GroupState", latest: wire.NomadAllocation, wanted_at: float | None
    ) -> None:
        self.job, self.group, self.latest, self.wanted_at = job, group, latest, wanted_at
        self.claim = facts.Claim()
        self.seen: SeenEvents | None = None
        # The last fact sent had this explanation, start time, outcome and claim.
        self.reported: tuple[object, ...] | None = None
        self.unreachable = False
        self.passing = False  # Its checks all passed when they were last read.
        self.passing_at = 0.0  # They last ceased to at this time.

    @property
    def waiting(self) -> facts.Explanation | None:
        """Returns the explanation in the last fact that was sent."""
        return cast(facts.Explanation | None, self.reported[0]) if self.reported else None

    @property
    def start_reported(self) -> bool:
        return self.reported is not None and self.reported[1] is not None

    @property
    def family(self) -> tuple[str, str, str]:
        namespace, job, name = self.group.work
        return namespace, self.job.parent or job, name


class GroupState:
    """Tracks the placed and the waiting copies of one task group."""

    def __init__(self, work: facts.WorkKey) -> None:
        self.work = work
        self.spec: wire.Group | None = None
        self.need: facts.Need | None = None
        self.wanted: dict[str, wire.NomadAllocation] = {}  # These unfinished allocations are meant to run.
        self.finished: dict[str, str] = {}  # This maps each copy that ended by itself to its final status.
        # A service's copies that failed or were lost, and have not been replaced, have the same keys as in `finished`.
        self.spent: dict[str, wire.NomadAllocation] = {}
        self.disconnected: set[str] = set()  # These allocations may still run, on nodes that Nomad cannot reach.
        # Each allocation whose wait is not known to clear maps to its explanation.
        self.stuck: dict[str, facts.Explanation] = {}
        # An evaluation is due to replace these failed or lost allocations.
        self.retries: dict[str, wire.NomadAllocation] = {}
        # An evaluation sets Nomad's count of unplaced copies, and each later placement lowers it by one.
        self.queued = 0
        self.queued_index = self.placed_index = 0
        self.last_failure_at = 0.0  # A copy last failed or was lost at this time.
        self.placement_failure: PlacementFailure | None = None
        # Each pair is a time and the number of waiting copies requested then, oldest first.
        self.since: deque[tuple[float, int]] = deque()
        self.reported: tuple[facts.Wait, ...] = ()
        self.work_reported = False

    def take_oldest(self) -> float | None:
        """Removes the copy that has waited longest, and returns when it was requested."""
        if not self.since:
            return None
        time, count = self.since.popleft()
        if count > 1:
            self.since.appendleft((time, count - 1))
        return time

    def set_waiting_count(self, total: int, time: float) -> None:
        """Adjusts `since` to this many copies. New ones date from `time`, and the newest are removed first."""
        surplus = sum(count for _, count in self.since) - total
        while surplus > 0:
            time, count = self.since.pop()
            surplus -= count
        if surplus:
            self.since.append((time, -surplus))


def version_of(spec: wire.Job, old: wire.Job | None) -> facts.JobVersion | None:
    """Describes a job's new version. A dispatch or launch has none worth recording, and neither has a stop."""
    if spec.ParentID or spec.Stop or not spec.SubmitTime:
        return None
    before = {group.Name: group.Count for group in old.TaskGroups or ()} if old and not old.Stop else {}
    counts = ((group.Name, before.get(group.Name, group.Count), group.Count) for group in spec.TaskGroups or ())
    return facts.JobVersion(spec.Version, spec.SubmitTime * NANO, tuple(each for each in counts if each[1] != each[2]))


class JobState:
    def __init__(self, namespace: str, name: str) -> None:
        self.key = namespace, name
        self.spec: wire.Job | None = None
        self.version: facts.JobVersion | None = None
        self.parent = ""
        self.type = ""
        self.priority: int | None = None
        self.stopped = False
        self.dead = False
        self.groups: dict[str, GroupState] = {}
        self.evaluations: dict[str, wire.Evaluation] = {}  # Only pending and blocked evaluations are kept.
        # Each blocked evaluation maps to the creation time of the first in the chain that it continues.
        self.origins: dict[str, float] = {}
        self.deployment: wire.Deployment | None = None
        self.abandoned = False  # The lists suggest that this version's deployment failed and was garbage-collected.
        self.unattended = False  # The lists showed this service short of copies, and no evaluation has come since.
        self.failed_evaluations: dict[str, wire.Evaluation] = {}  # These failed after the last one that completed.
        self.completed_index = 0
        self.judged_by: tuple[object, ...] = ()  # Its copies' health was last judged by this deployment and version.
        self.unfinished: dict[str, None] = {}  # These are its allocations' ids, in the order of their placement.
        self.evaluated_at = 0.0  # The latest finished evaluation was created at this time.
        self.needs: set[facts.Need] = set()

    @property
    def namespace_flag(self) -> str:
        return "" if self.key[0] == "default" else f" -namespace {shlex.quote(self.key[0])}"

    def command(self, verb: str) -> str:
        return f"nomad job {verb}{self.namespace_flag} {shlex.quote(self.key[1])}"

    def group(self, name: str) -> GroupState:
        if name not in self.groups:
            self.groups[name] = GroupState(facts.WorkKey(*self.key, name))
        return self.groups[name]

    def need(self, group: GroupState, old_accounting: bool) -> facts.Need | None:
        if group.need is None and self.spec and group.spec:
            group.need = need_of(self.spec, group.spec, old_accounting)
        return group.need

    def rollout(self, group: GroupState) -> wire.GroupDeployment | None:
        """Returns the group's part in the deployment of the job's current version, if there is one."""
        deployment, spec = self.deployment, self.spec
        if (
            deployment
            and spec
            and (deployment.JobVersion, deployment.JobCreateIndex) == (spec.Version, spec.CreateIndex)
        ):
            return (deployment.TaskGroups or {}).get(group.work.name)
        return None

    def canaries(self, group: GroupState) -> int:
        """Returns the number of canaries, which run beside the old copies until they are promoted."""
        rollout = self.rollout(group)
        return rollout.DesiredCanaries if rollout and not rollout.Promoted else 0

    def outdated(self, group: GroupState) -> list[wire.NomadAllocation]:
        """Returns the group's allocations that belong to earlier versions of the job."""
        return [allocation for allocation in group.wanted.values() if self.is_outdated(group, allocation)]

    def is_outdated(self, group: GroupState, allocation: wire.NomadAllocation) -> bool:
        assert self.spec
        if allocation.JobVersion is not None:
            return allocation.JobVersion != self.spec.Version
        if self.deployment and self.rollout(group):
            return allocation.DeploymentID != self.deployment.ID
        return allocation.CreateIndex < self.spec.JobModifyIndex

    def next_to_replace(self, group: GroupState) -> str:
        """Returns the id of the old allocation that an update replaces next, or "" if there is none.

        Nomad tries the lowest-numbered old copy first, and stops it only if the new one then fits.
        """
        if not group.spec or len(group.wanted) + group.queued <= group.spec.Count or self.canaries(group):
            return ""
        first = min(self.outdated(group), key=lambda allocation: (len(allocation.Name), allocation.Name), default=None)
        return first.ID if first else ""

    @property
    def per_node(self) -> bool:
        return self.spec is not None and self.spec.Type in PER_NODE

    def set_spec(self, spec: wire.Job, *, removed: bool = False) -> None:
        old = self.spec
        if old and spec.ModifyIndex < old.ModifyIndex:
            return
        self.spec, self.parent, self.type, self.priority = spec, spec.ParentID, spec.Type, spec.Priority
        # A job is also `dead` for an instant before a reschedule, so that status never ends a wait. It only allows an
        # idle job to be forgotten.
        self.stopped, self.dead = spec.Stop or removed, spec.Status == "dead"
        if old and (old.JobModifyIndex, old.CreateIndex) == (spec.JobModifyIndex, spec.CreateIndex):
            return
        self.abandoned = self.unattended = False
        self.failed_evaluations.clear()
        version, self.version = self.version, version_of(spec, old)
        for group in self.groups.values():
            group.spec = group.need = None
            if old:
                group.finished.clear()
                group.work_reported &= old.Priority == spec.Priority and version == self.version
        if not launches_others(spec):
            for described in spec.TaskGroups or ():
                self.group(described.Name).spec = described

    def set_evaluation(self, evaluation: wire.Evaluation, *, repeated: bool = False) -> None:
        """Applies an evaluation. `repeated` marks a blocked one that a plan result sends again with its old counts."""
        known = self.evaluations.get(evaluation.ID)
        if known and evaluation.ModifyIndex < known.ModifyIndex:
            return
        if self.spec is None and evaluation.Type:
            self.type, self.priority = evaluation.Type, evaluation.Priority
        if evaluation.Status in OPEN:
            self.evaluations[evaluation.ID] = evaluation
            self.unattended = False
        else:
            self.evaluations.pop(evaluation.ID, None)
            self.origins.pop(evaluation.ID, None)
        if repeated or evaluation.Status in ("pending", "canceled"):
            return
        self.set_placement_failures(evaluation)
        if evaluation.Status == "blocked":
            return
        self.count_failure(evaluation)
        self.evaluated_at = evaluation.CreateTime * NANO
        for name, count in (evaluation.QueuedAllocations or {}).items():
            self.set_queued(name, count, evaluation.ModifyIndex)

    def count_failure(self, evaluation: wire.Evaluation) -> None:
        """Takes a finished evaluation. The lists repeat old ones, which must not count again."""
        if evaluation.ModifyIndex <= self.completed_index:
            return
        if evaluation.Status == "complete":
            self.completed_index = evaluation.ModifyIndex
            self.failed_evaluations.clear()
        elif evaluation.Status == "failed" and not (self.spec and evaluation.CreateIndex < self.spec.JobModifyIndex):
            self.failed_evaluations[evaluation.ID] = evaluation

    def set_placement_failures(self, evaluation: wire.Evaluation) -> None:
        time = evaluation.ModifyTime * NANO
        for name, metric in (evaluation.FailedTGAllocs or {}).items():
            group = self.group(name)
            if group.placement_failure is None or time >= group.placement_failure.time:
                # Only the blocked evaluation names the quota, and the one that caused it is written just after it.
                quotas = (e.QuotaLimitReached for e in (evaluation, *self.with_status("blocked")))
                group.placement_failure = PlacementFailure(metric, time, next(filter(None, quotas), ""))

    def set_queued(self, name: str, count: int, index: int) -> None:
        group = self.group(name)
        if index >= max(group.queued_index, group.placed_index):
            group.queued, group.queued_index = max(count, 0), index

    def origin(self, evaluation: wire.Evaluation) -> float:
        """Returns the time at which the copies that this evaluation is to place were first requested."""
        return self.origins.get(evaluation.ID) or evaluation.CreateTime * NANO

    def with_status(self, status: str) -> Iterable[wire.Evaluation]:
        return (evaluation for evaluation in self.evaluations.values() if evaluation.Status == status)

    @property
    def may_wait(self) -> bool:
        """Says whether the job could have waiting copies. It is cheap, and false for most."""
        if self.evaluations or self.deployment or self.abandoned or self.unattended or self.needs or self.per_node:
            return True
        return any(group.reported or group.spent for group in self.groups.values())

    @property
    def forgettable(self) -> bool:
        if self.unfinished or any(group.reported for group in self.groups.values()):
            return False
        deploying = self.deployment is not None and self.deployment.Status == "running"
        return not self.evaluations and (self.spec is None or self.stopped or (self.dead and not deploying))


def launches_others(spec: wire.Job) -> bool:
    """Says whether a job is a periodic or parameterized parent, which has no allocations of its own."""
    return bool(spec.Periodic) or (spec.ParameterizedJob is not None and not spec.Dispatched)
