"""Tracks a region's nodes and their allocations, and keeps one diagnosis up to date for each waiting need.

A review goes through the needs after the nodes change. Finding a need's reason is cheap and is always done.
Rewording its diagnosis with fresh figures costs more, so that is rationed.
"""

import math
from collections.abc import Hashable, Iterator

import numpy as np
from msgspec.structs import replace

from dashboard import facts
from dashboard.explain.assessment import Assessment
from dashboard.explain.checks import Matcher
from dashboard.explain.diagnose import describe
from dashboard.explain.fit import ObstacleKind, PlacedAllocation
from dashboard.explain.occupancy import FREE, Occupancy
from dashboard.explain.table import Mask, NodeTable
from dashboard.sources.nomad.needs import has_old_accounting

REVIEW_EVERY = 1.0
REWORDINGS = 100  # This many diagnoses get fresh figures each second. A new reason is never held back.
REWORDING_EFFORT = 6  # Wording a diagnosis takes about this many times as long as finding its reason.
FEW_ROWS = 300  # If more nodes than this have changed, every need is assessed in full.
BLAME_SCHEDULER_AFTER = 5.0  # Room is nearly always taken a moment after it is freed.
EACH_NODE = "*"  # A need with this as its node runs on whatever nodes exist, so it is no reason to add one.


class Vacancies:
    """Tracks how long nodes have had room for a need without anything being placed on them."""

    def __init__(self) -> None:
        # Each is a start time and a bit mask of the rows that have had room ever since.
        self.periods: list[tuple[float, int]] = []

    def update(self, fitting: int, placed_on: int, now: float) -> None:
        periods: list[tuple[float, int]] = []
        for since, rows in [*((since, rows & fitting & ~placed_on) for since, rows in self.periods), (now, fitting)]:
            if rows and now - since >= BLAME_SCHEDULER_AFTER:
                periods = [(since, rows)]  # A later period includes all the rows of an earlier one.
            elif rows and not (periods and periods[-1][1] == rows):
                periods.append((since, rows))
        self.periods = periods

    def left_unused(self, now: float) -> bool:
        return bool(self.periods) and now - self.periods[0][0] >= BLAME_SCHEDULER_AFTER


def bits_of(mask: Mask) -> int:
    return int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little")


class WaitingNeed:
    """Holds the diagnosis of one need, which all the jobs that wait with that need share."""

    diagnosis: facts.Diagnosis

    def __init__(self, need: facts.Need) -> None:
        self.need = need
        self.subscribers: set[Hashable] = set()
        self.matcher: Matcher | None = None  # A need that is bound to one node keeps none.
        # The kind of obstacle, and whether its holder is stopping, decide the diagnosis's reason and verdict.
        self.outcome: tuple[ObstacleKind, bool] | None = None
        # These are the table's versions when the reason was last found and when the diagnosis was last worded.
        self.assessed_version = self.worded_version = -1
        self.vacancies = Vacancies()
        self.left_unused = False  # A node has had room for a while, and the scheduler has not used it.


class Cluster:
    def __init__(self) -> None:
        self.table = NodeTable()
        self.needs: dict[facts.Need, WaitingNeed] = {}
        self.unsent: list[facts.Diagnosis] = []
        # These allocations are on nodes that are not yet known, and are grouped by the node's key.
        self.awaiting_node: dict[str, dict[str, PlacedAllocation]] = {}
        self.reviewed_version = 0  # The table had this version at the last review.
        # The last review left figures out of date, or found room that the scheduler may yet leave unused.
        self.review_again = False
        self.reviewed_at = 0.0
        self.node_review_every = REVIEW_EVERY  # A change to a node itself is reviewed within this time.
        self.rewordings = REWORDINGS
        self.effort = 0  # This counts the work of all reviews, in needs assessed.
        self.old_accounting = False  # The servers add up a group's tasks in the old way that `needs.peak` describes.
        self.new_version_seen = False

    def note_version(self, version: str) -> None:
        """Takes note of a server's or a client's version. Servers are upgraded first, so any new version settles it."""
        if version and not self.new_version_seen:
            self.old_accounting = has_old_accounting(version)
            self.new_version_seen = not self.old_accounting

    def set_node(self, node: facts.Node) -> bool:
        """Adds, updates or removes a node, and returns whether anything changed."""
        machine = self.table.get(node.key)
        if machine and replace(machine.node, time=node.time) == node:
            return False
        if node.state == facts.GONE:
            self.table.remove_node(node.key)
        else:
            self.table.set_node(node)
            for key, allocation in self.awaiting_node.pop(node.key, {}).items():
                self.table.add(node.key, key, allocation)
        return True

    def add(self, node: str, key: str, allocation: PlacedAllocation) -> None:
        if node in self.table.rows:
            self.table.add(node, key, allocation)
        else:
            self.awaiting_node.setdefault(node, {})[key] = allocation

    def note_waiting(self, key: str, waiting: facts.Explanation | None) -> None:
        """Records whether an allocation is stuck, in which case it cannot be expected to give up its room."""
        if (row := self.table.allocation_rows.get(key)) is not None:
            allocation = self.table.machines[row].allocations[key]
            stuck = (waiting.reason, waiting.verdict) if waiting and waiting.verdict != facts.Verdict.CLEARS else None
            if stuck != allocation.stuck:
                self.table.add(self.table.keys[row], key, allocation._replace(stuck=stuck))

    def remove(self, node: str, key: str) -> None:
        self.table.remove(key)
        if self.awaiting_node.get(node, {}).pop(key, None) and not self.awaiting_node[node]:
            del self.awaiting_node[node]

    def subscribe(self, need: facts.Need, subscriber: Hashable, now: float) -> WaitingNeed:
        """Records that a job waits with this need, and diagnoses the need if it is new."""
        waiting = self.needs.get(need)
        if waiting is None:
            waiting = self.needs[need] = WaitingNeed(need)
            self.assess(waiting, now, reword=True)
        waiting.subscribers.add(subscriber)
        return waiting

    def unsubscribe(self, need: facts.Need, subscriber: Hashable) -> None:
        self.needs[need].subscribers.discard(subscriber)
        if not self.needs[need].subscribers:
            del self.needs[need]

    @property
    def next_review(self) -> float:
        if not self.needs or (self.reviewed_version == self.table.version and not self.review_again):
            return math.inf
        return self.reviewed_at + (
            self.node_review_every if self.table.node_version > self.reviewed_version else REVIEW_EVERY
        )

    def review(self, now: float, *, final: bool = False) -> Iterator[Hashable]:
        """Finds the reason for every need whose nodes have changed, and yields the subscribers of any that differs."""
        rewordings = math.inf if final else self.rewordings * min(now - self.reviewed_at, 1)
        changed = self.changed_room()
        self.reviewed_at, self.reviewed_version, self.review_again = now, self.table.version, False
        self.effort += len(self.needs) // 20
        for waiting in sorted(self.needs.values(), key=lambda waiting: waiting.worded_version):
            version = self.version_for(waiting)
            reword = waiting.worded_version < version and rewordings >= 1
            if changed is not None and self.is_still_full(waiting, changed):
                waiting.assessed_version = version
            if reword or waiting.assessed_version < version or (waiting.vacancies.periods and not waiting.left_unused):
                before = waiting.outcome, waiting.left_unused
                reworded = self.assess(waiting, now, reword=reword, final=final)
                rewordings -= reworded
                self.effort += 1 + REWORDING_EFFORT * reworded
                if (waiting.outcome, waiting.left_unused) != before:
                    yield from waiting.subscribers
            self.review_again |= waiting.worded_version < version

    def changed_room(self) -> list[tuple[int, float, float]] | None:
        """Returns each row that changed since the last review with its free CPU and memory, or None if many did."""
        table, occupancy = self.table, Occupancy.of(self.table)
        rows = (table.row_versions > self.reviewed_version).nonzero()[0]
        if table.node_version > self.reviewed_version or len(rows) > FEW_ROWS:
            return None
        cpu, memory = (occupancy.column(FREE[name]).take(rows).tolist() for name in ("cpu", "memory"))
        return list(zip(rows.tolist(), cpu, memory, strict=True))

    def is_still_full(self, waiting: WaitingNeed, changed: list[tuple[int, float, float]]) -> bool:
        """Says whether a need's nodes were all too full and those that changed still are, as is usual under churn."""
        need = waiting.need
        if waiting.outcome != (ObstacleKind.ROOM, False) or waiting.vacancies.periods or waiting.matcher is None:
            return False
        if need.ports or need.distinct or need.replaces or need.node:
            return False
        cpu, memory, (usable, _) = need.room.cpu, need.room.memory, waiting.matcher.usable()
        return not any(
            usable[row] for row, free_cpu, free_memory in changed if free_memory >= memory and free_cpu >= cpu
        )

    def version_for(self, waiting: WaitingNeed) -> int:
        """Returns the version of the last change that can matter to a need."""
        if (row := self.table.rows.get(waiting.need.node)) is not None:
            return int(self.table.row_versions[row])
        if waiting.matcher and waiting.matcher.version == self.table.node_version:
            _, furthest = waiting.matcher.usable()
            if furthest is not ObstacleKind.NONE:
                return self.table.node_version
        return self.table.version

    def assess(self, waiting: WaitingNeed, now: float, *, reword: bool, final: bool = False) -> bool:
        """Finds a need's reason, and returns whether it also reworded the diagnosis, as it does for a new reason."""
        need, table = waiting.need, self.table
        if machine := table.get(need.node):
            assessment, rows = Assessment(Matcher(need, NodeTable([machine]))), [table.rows[need.node]]
        else:
            waiting.matcher = waiting.matcher or Matcher(need, table)
            assessment, rows = Assessment(waiting.matcher), None
        if assessment.fitting is None:
            waiting.vacancies.periods = []
        else:
            placement_versions = table.placement_versions[rows] if rows else table.placement_versions
            waiting.vacancies.update(
                bits_of(assessment.fitting), bits_of(placement_versions > waiting.assessed_version), now
            )
        waiting.assessed_version, waiting.left_unused = table.version, waiting.vacancies.left_unused(now)
        if assessment.fitting is not None and not (waiting.left_unused or final):
            self.review_again = True
            if waiting.outcome:
                return False
        outcome, first = (assessment.kind, assessment.blocker_is_stopping), waiting.outcome is None
        if outcome == waiting.outcome and not reword:
            return False
        diagnosis = describe(assessment, now)
        if need.node == EACH_NODE:
            diagnosis = replace(diagnosis, need=replace(need, node=""))
        waiting.outcome, waiting.worded_version = outcome, table.version
        if first or replace(waiting.diagnosis, time=now) != diagnosis:
            waiting.diagnosis = diagnosis
            self.unsent.append(diagnosis)
        return True
