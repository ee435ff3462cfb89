"""All that is open about one job."""

from collections import deque
from collections.abc import Iterable

from dashboard import facts
from dashboard.sources.nomad import wire
from dashboard.sources.nomad.failures import Seen
from dashboard.sources.nomad.needs import need_of
from dashboard.sources.nomad.placement_failures import PlacementFailure
from dashboard.sources.nomad.wire import NANO

OPEN = ("pending", "blocked")
PER_NODE = ("system", "sysbatch")


class AllocationState:
    """An unfinished allocation."""

    __slots__ = ("claim", "group", "job", "latest", "seen", "stated", "unreachable", "wanted_at")

    def __init__(
        self, job: "JobState", group: "GroupState", latest: wire.NomadAllocation, wanted_at: float | None
    ) -> None:
        self.job, self.group, self.latest, self.wanted_at = job, group, latest, wanted_at
        self.claim = facts.Claim()
        self.seen: Seen | None = None
        self.stated: tuple[object, ...] | None = None
        self.unreachable = False


class GroupState:
    def __init__(self, work: facts.WorkKey) -> None:
        self.work = work
        self.spec: wire.Group | None = None
        self.need: facts.Need | None = None
        self.wanted: dict[str, wire.NomadAllocation] = {}  # Unfinished allocations that are meant to run.
        self.settled: dict[str, str] = {}  # Names of copies that ended by themselves, and how.
        self.retries: dict[str, wire.NomadAllocation] = {}  # Failed or lost ones that an evaluation is to replace.
        # Nomad's count of unplaced copies: set by an evaluation, and one less for each later placement.
        self.queued = 0
        self.queued_index = self.placed_index = 0
        self.lost_one_at = 0.0  # When a copy last failed or was lost.
        self.refusal: PlacementFailure | None = None
        self.since: deque[tuple[float, int]] = deque()  # When the waiting copies became wanted, oldest first.
        self.stated: tuple[facts.Wait, ...] = ()
        self.announced = False

    def take_oldest(self) -> float | None:
        if not self.since:
            return None
        time, count = self.since.popleft()
        if count > 1:
            self.since.appendleft((time, count - 1))
        return time

    def expect(self, total: int, time: float) -> None:
        """Brings `since` to this many copies. New ones date from `time`, and the newest are withdrawn first."""
        surplus = sum(count for _, count in self.since) - total
        while surplus > 0:
            time, count = self.since.pop()
            surplus -= count
        if surplus:
            self.since.append((time, -surplus))


class JobState:
    def __init__(self, namespace: str, name: str) -> None:
        self.key = namespace, name
        self.spec: wire.Job | None = None
        self.parent = ""
        self.stopped = False
        self.dead = False
        self.groups: dict[str, GroupState] = {}
        self.evaluations: dict[str, wire.Evaluation] = {}  # The open ones.
        self.origins: dict[str, float] = {}  # For a blocked evaluation, when the first in its succession was made.
        self.deployment: wire.Deployment | None = None
        self.abandoned = False  # The lists showed what a failed deployment of this version leaves when collected.
        self.unfinished: dict[str, None] = {}  # Its allocations, in order of placing.
        self.asked_at = 0.0  # When the latest finished evaluation was made.
        self.needs: set[facts.Need] = set()

    def group(self, name: str) -> GroupState:
        if name not in self.groups:
            self.groups[name] = GroupState(facts.WorkKey(*self.key, name))
        return self.groups[name]

    def need(self, group: GroupState) -> facts.Need | None:
        if group.need is None and self.spec and group.spec:
            group.need = need_of(self.spec, group.spec)
        return group.need

    def rollout(self, group: GroupState) -> wire.GroupRollout | None:
        """The group's part in the deployment of the job as it now is."""
        deployment, spec = self.deployment, self.spec
        if (
            deployment
            and spec
            and (deployment.JobVersion, deployment.JobCreateIndex) == (spec.Version, spec.CreateIndex)
        ):
            return (deployment.TaskGroups or {}).get(group.work.name)
        return None

    def canaries(self, group: GroupState) -> int:
        """Until they are promoted, they run beside the old copies."""
        rollout = self.rollout(group)
        return rollout.DesiredCanaries if rollout and not rollout.Promoted else 0

    def outdated(self, group: GroupState) -> list[wire.NomadAllocation]:
        """The copies of earlier versions."""
        assert self.spec
        spec, deployment = self.spec, self.deployment if self.rollout(group) else None

        def is_outdated(allocation: wire.NomadAllocation) -> bool:
            if allocation.JobVersion is not None:
                return allocation.JobVersion != spec.Version
            if deployment:
                return allocation.DeploymentID != deployment.ID
            return allocation.CreateIndex < spec.JobModifyIndex

        return list(filter(is_outdated, group.wanted.values()))

    def making_way(self, group: GroupState) -> str:
        """An update tries the lowest-numbered old copy first, and stops it only if the new one then fits."""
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
        self.spec, self.parent = spec, spec.ParentID
        # `dead` also shows for an instant before a reschedule, so it only ever lets an idle job be forgotten.
        self.stopped, self.dead = spec.Stop or removed, spec.Status == "dead"
        if old and (old.JobModifyIndex, old.CreateIndex) == (spec.JobModifyIndex, spec.CreateIndex):
            return
        self.abandoned = False
        for group in self.groups.values():
            group.spec = group.need = None
            if old:
                group.settled.clear()
        if not launches_others(spec):
            for described in spec.TaskGroups or ():
                self.group(described.Name).spec = described

    def set_evaluation(self, evaluation: wire.Evaluation, *, echo: bool = False) -> None:
        """`echo` is a blocked evaluation repeated beside a plan, with its old counts."""
        known = self.evaluations.get(evaluation.ID)
        if known and evaluation.ModifyIndex < known.ModifyIndex:
            return
        if evaluation.Status in OPEN:
            self.evaluations[evaluation.ID] = evaluation
        else:
            self.evaluations.pop(evaluation.ID, None)
            self.origins.pop(evaluation.ID, None)
        if echo or evaluation.Status in ("pending", "canceled"):
            return
        self.set_refusals(evaluation)
        if evaluation.Status == "blocked":
            return
        self.asked_at = evaluation.CreateTime * NANO
        for name, count in (evaluation.QueuedAllocations or {}).items():
            self.set_queued(name, count, evaluation.ModifyIndex)

    def set_refusals(self, evaluation: wire.Evaluation) -> None:
        time = evaluation.ModifyTime * NANO
        for name, metric in (evaluation.FailedTGAllocs or {}).items():
            group = self.group(name)
            if group.refusal is None or time >= group.refusal.time:
                # Only the blocked evaluation names the quota, and its trigger is written just after it.
                quotas = (e.QuotaLimitReached for e in (evaluation, *self.with_status("blocked")))
                group.refusal = PlacementFailure(metric, time, next(filter(None, quotas), ""))

    def set_queued(self, name: str, count: int, index: int) -> None:
        group = self.group(name)
        if index >= max(group.queued_index, group.placed_index):
            group.queued, group.queued_index = max(count, 0), index

    def origin(self, evaluation: wire.Evaluation) -> float:
        """When the copies that it is to place became wanted."""
        return self.origins.get(evaluation.ID) or evaluation.CreateTime * NANO

    def with_status(self, status: str) -> Iterable[wire.Evaluation]:
        return (evaluation for evaluation in self.evaluations.values() if evaluation.Status == status)

    @property
    def forgettable(self) -> bool:
        if self.unfinished or any(group.stated for group in self.groups.values()):
            return False
        deploying = self.deployment is not None and self.deployment.Status == "running"
        return not self.evaluations and (self.spec is None or self.stopped or (self.dead and not deploying))


def launches_others(spec: wire.Job) -> bool:
    return bool(spec.Periodic) or (spec.ParameterizedJob is not None and not spec.Dispatched)
