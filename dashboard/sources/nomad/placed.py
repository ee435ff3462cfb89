"""Works out why an allocation that has been placed is not running, or is not healthy."""

from dashboard.facts import Explanation, Reason
from dashboard.sources.durations import RecentDurations
from dashboard.sources.nomad import health, predecessors, tasks, wire
from dashboard.sources.nomad.allocations import OUTCOMES
from dashboard.sources.nomad.cluster import Cluster
from dashboard.sources.nomad.jobs import AllocationState
from dashboard.sources.nomad.lookups import Lookups, TimerKey
from dashboard.sources.nomad.wire import NANO
from dashboard.sources.timers import Timers

# A finding is an explanation if the allocation waits, the time from which it applies, and when to check again.
Finding = tuple[Explanation | None, float, float | None]


class PlacedWaits:
    """Keeps what it takes to explain a placed allocation, beyond what its own tasks say."""

    def __init__(
        self, placed: dict[str, AllocationState], cluster: Cluster, timers: Timers[TimerKey], lookups: Lookups
    ) -> None:
        self.placed, self.cluster, self.timers, self.lookups = placed, cluster, timers, lookups
        self.predecessors: dict[str, set[str]] = {}  # Each allocation maps to the stopping ones that it waits for.
        # Each allocation that has yet to fetch its ephemeral disk maps to the one that has the disk.
        self.migrations: dict[str, wire.NomadAllocation] = {}
        self.start_times = RecentDurations()

    def note_successor(self, old: AllocationState, successor: str) -> None:
        if old.latest.ClientStatus not in OUTCOMES:
            self.predecessors.setdefault(successor, set()).add(old.latest.ID)
        spec = old.group.spec
        if spec and spec.EphemeralDisk and spec.EphemeralDisk.Migrate and successor == old.latest.NextAllocation:
            self.migrations[successor] = old.latest

    def forget(self, key: str) -> None:
        self.predecessors.pop(key, None)
        self.migrations.pop(key, None)
        self.timers.cancel(key)
        if self.lookups.asked:
            self.lookups.set(key, ())

    def explain(
        self, placed: AllocationState, mains: dict[str, wire.TaskState], now: float
    ) -> tuple[Explanation | None, float]:
        """Returns why an unfinished allocation waits, or None if it does not, and since when."""
        key, before = placed.latest.ID, placed.waiting
        waiting, time, recheck_at = self.why_not_running(placed, mains, now)
        if waiting is None and key in placed.group.wanted and (deployment := health.awaited_by(placed)):
            self.lookups.set(key, asked := health.check_lookups(placed))
            results = self.lookups.answers.get(asked[0]) if asked else None
            waiting, since, recheck_at = health.explain_health(placed, deployment, results, now)
            time = since if waiting else time
        elif self.lookups.asked:
            self.lookups.set(key, ())
        if waiting is None and before and before.reason is Reason.UNHEALTHY:
            time = now  # No task event dates a return to health.
        self.timers.set(key, recheck_at)
        return waiting, time

    def why_not_running(self, placed: AllocationState, mains: dict[str, wire.TaskState], now: float) -> Finding:
        allocation = placed.latest
        written_at = allocation.ModifyTime * NANO
        if allocation.DesiredStatus != "run" or (allocation.ClientStatus == "unknown" and allocation.NextAllocation):
            return None, written_at, None
        if allocation.ClientStatus == "unknown":
            return tasks.explain_unreachable(allocation.NodeName, placed.group.spec), written_at, None
        replaces = allocation.ID in self.predecessors or allocation.ID in self.migrations
        if replaces and tasks.setup_not_begun(allocation):
            if found := self.behind_predecessor(allocation, now):
                return found[0], allocation.CreateTime * NANO, found[1]
            written_at = now
        elif replaces:
            self.migrations.pop(allocation.ID, None)
        waiting, time, recheck_at = tasks.why_not_running(allocation, mains, now, self.start_times.longest(placed))
        return waiting, max(time, written_at) if replaces else time, recheck_at

    def behind_predecessor(self, new: wire.NomadAllocation, now: float) -> tuple[Explanation, float | None] | None:
        for key in sorted(self.predecessors.get(new.ID, ())):
            if (old := self.placed.get(key)) and old.latest.ClientStatus in ("pending", "running"):
                return predecessors.explain_stopping(new, old, now)
        if (source := self.migrations.get(new.ID)) and source.NodeID != new.NodeID:
            machine = self.cluster.table.get(source.NodeID)
            return predecessors.explain_migration(new, source, machine.node if machine else None, now)
        return None
