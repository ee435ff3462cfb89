"""Tracks a source's nodes and their allocations, and keeps one diagnosis up to date for each waiting need.

A review goes through the needs after the nodes change. Finding a need's reason is cheap and is always done.
Rewording its diagnosis with fresh figures costs more, so that is rationed.
"""

import math
from collections import deque
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from dashboard import facts
from dashboard.explain import peers
from dashboard.explain.assessment import Assessment
from dashboard.explain.checks import Matcher
from dashboard.explain.diagnose import OUTLINED, describe, outline
from dashboard.explain.dialect import Dialect
from dashboard.explain.fit import Lifetime, ObstacleKind, PlacedAllocation
from dashboard.explain.occupancy import FREE, Occupancy
from dashboard.explain.rivals import Doubt, Overtaking, contested_needs
from dashboard.explain.table import Mask, NodeTable

REVIEW_EVERY = 1.0
REWORDINGS = 50  # This many diagnoses get fresh figures each second. A new reason is never held back.
REWORDING_EFFORT = 9  # Wording a diagnosis takes about this many times as long as finding its reason.
FEW_ROWS = 300  # If more nodes than this have changed, every need is assessed in full.
FEW_MOVED = 100  # The same holds after this many changes to allocations, for needs that peer rules can select.
BLAME_SCHEDULER_AFTER = 5.0  # Room is nearly always taken a moment after it is freed.
PLACEMENTS_SEEN = 10  # A review looks at this many of the latest placements for work that overtakes a need.
CONTESTS = 100  # This many needs a second are checked for services that compete for the same room.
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


def rows_deciding(nodes: Mask, need: facts.Need) -> frozenset[int]:
    """Returns enough of the nodes on which a need will fit to take all its copies."""
    return frozenset(nodes.nonzero()[0][: need.service_copies or 1].tolist())


class ChangedRow(NamedTuple):
    row: int
    cpu: float
    memory: float
    # These would be free if only the node's services were left.
    most_cpu: float
    most_memory: float


class WaitingNeed:
    """Holds the diagnosis of one need, which all the jobs that wait with that need share."""

    diagnosis: facts.Diagnosis

    def __init__(self, need: facts.Need, since: float, dialect: Dialect) -> None:
        self.need = need
        self.subscribers: set[Hashable] = set()
        self.matcher: Matcher | None = None  # A need that is bound to one node keeps none.
        # The kind of obstacle, its holders' lifetime and any doubt decide the diagnosis's reason and verdict.
        self.outcome: tuple[ObstacleKind, Lifetime | None, Doubt | None] | None = None
        self.decisive_rows: frozenset[int] = frozenset()  # These nodes alone are enough to give it that outlook.
        self.overtaking = Overtaking(since, dialect)
        self.contested = False
        # These are the table's versions when the reason was last found and when the diagnosis was last worded.
        self.assessed_version = self.worded_version = -1
        self.outlined = False  # The diagnosis has no particulars yet.
        self.vacancies = Vacancies()
        self.left_unused = False  # A node has had room for a while, and the scheduler has not used it.

    @property
    def standing(self) -> Hashable:
        """Returns a value that changes whenever the subscribers' waits must be stored again."""
        return self.outcome, self.left_unused, self.outlined


class NeedTracker:
    def __init__(self, dialect: Dialect) -> None:
        self.table = NodeTable(dialect)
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
        # A review words this many new reasons in full. The rest are outlined, and are the first to be reworded.
        self.worded_at_once = math.inf
        self.effort = 0  # This counts the work of all reviews, in needs assessed.
        self.some_unseen = False  # The nodes may also have allocations of namespaces that are not followed.
        self.placements: deque[str] = deque(maxlen=PLACEMENTS_SEEN)
        # These allocations came, went or changed since the last review. A full list stands for any number.
        self.moved: list[PlacedAllocation] = []
        self.service_needs = 0
        self.contest_due = False  # The needs or the nodes have changed since contests were last looked for.
        self.next_contest = 0.0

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
            if self.needs and key not in self.table.allocation_rows:
                self.placements.append(key)
            self.note_moved(key, allocation)
            self.table.add(node, key, allocation)
        else:
            self.awaiting_node.setdefault(node, {})[key] = allocation

    def note_waiting(self, key: str, waiting: facts.Explanation | None, claim: facts.Claim) -> None:
        """Records whether an allocation is stuck or overdue, and so cannot be expected to give up its room."""
        if (row := self.table.allocation_rows.get(key)) is not None:
            allocation = self.table.machines[row].allocations[key]
            stuck = (waiting.reason, waiting.verdict) if waiting and waiting.verdict != facts.Verdict.CLEARS else None
            if (stuck, claim) != (allocation.stuck, allocation.claim):
                self.add(self.table.keys[row], key, allocation._replace(stuck=stuck, claim=claim))

    def remove(self, node: str, key: str) -> None:
        self.note_moved(key)
        self.table.remove(key)
        if self.awaiting_node.get(node, {}).pop(key, None) and not self.awaiting_node[node]:
            del self.awaiting_node[node]

    def note_moved(self, key: str, *new: PlacedAllocation) -> None:
        if len(self.moved) < FEW_MOVED:
            row = self.table.allocation_rows.get(key)
            old = () if row is None else (self.table.machines[row].allocations[key],)
            self.moved += (*old, *new)

    def peers_moved(self, need: facts.Need) -> bool:
        """Says whether an allocation that a peer rule relates to this need may have changed since the last review."""
        if len(self.moved) >= FEW_MOVED:
            return bool(need.namespace)
        candidates = self.moved if need.peers else (each for each in self.moved if each.claim.repels)
        return bool(need.namespace) and any(peers.are_related(need, a.work.namespace, a.claim) for a in candidates)

    def subscribe(self, need: facts.Need, subscriber: Hashable, now: float, since: float | None = None) -> WaitingNeed:
        """Records that a job waits with this need, and diagnoses the need if it is new."""
        waiting = self.needs.get(need)
        if waiting is None:
            waiting = self.needs[need] = WaitingNeed(need, since or now, self.table.dialect)
            self.service_needs += need.service_copies > 0
            self.assess(waiting, now, reword=True)
        self.contest_due |= self.service_needs > 0 and subscriber not in waiting.subscribers
        waiting.subscribers.add(subscriber)
        return waiting

    def unsubscribe(self, need: facts.Need, subscriber: Hashable) -> None:
        self.contest_due |= self.service_needs > 0
        self.needs[need].subscribers.discard(subscriber)
        if not self.needs[need].subscribers:
            del self.needs[need]
            self.service_needs -= need.service_copies > 0

    @property
    def next_review(self) -> float:
        if not self.needs:
            return math.inf
        if self.reviewed_version == self.table.version and not self.review_again:
            return max(self.next_contest, self.reviewed_at + REVIEW_EVERY) if self.contest_due else math.inf
        return self.reviewed_at + (
            self.node_review_every if self.table.node_version > self.reviewed_version else REVIEW_EVERY
        )

    def review(self, now: float, *, final: bool = False) -> Iterator[Hashable]:
        """Finds the reason for every need whose nodes have changed, and yields the subscribers of any that differs."""
        rewordings = math.inf if final else self.rewordings * min(now - self.reviewed_at, 1)
        changed, new_reasons = self.changed_room(), 0
        self.contest_due |= self.service_needs > 0 and self.reviewed_version != self.table.version
        self.reviewed_at, self.reviewed_version, self.review_again = now, self.table.version, False
        self.effort += len(self.needs) // 20
        self.note_overtaking(now)
        if self.contest_due and (final or now >= self.next_contest):
            self.note_contests(now)
        for waiting in sorted(self.needs.values(), key=lambda waiting: waiting.worded_version):
            version = self.version_for(waiting)
            reword = waiting.worded_version < version and rewordings >= 1
            if self.reason_stands(waiting, changed):
                waiting.assessed_version = version
            if reword or waiting.assessed_version < version or (waiting.vacancies.periods and not waiting.left_unused):
                before, brief = waiting.standing, new_reasons >= self.worded_at_once and not reword
                reworded = self.assess(waiting, now, reword=reword, final=final, brief=brief)
                rewordings -= reworded
                self.effort += 1 + REWORDING_EFFORT * reworded
                if waiting.standing != before:
                    new_reasons += 1
                    yield from waiting.subscribers
            self.review_again |= waiting.worded_version < version
        self.moved.clear()

    def doubt_of(self, waiting: WaitingNeed) -> Doubt | None:
        if waiting.overtaking.last_at:
            return Doubt.OVERTAKEN
        return Doubt.CONTESTED if waiting.contested else Doubt.UNSEEN if self.some_unseen else None

    def note_overtaking(self, now: float) -> None:
        table = self.table
        rows = {key: table.allocation_rows[key] for key in self.placements if key in table.allocation_rows}
        placed = [(row, (table.machines[row], table.machines[row].allocations[key])) for key, row in rows.items()]
        self.placements.clear()
        for waiting in self.needs.values():
            full = waiting.outcome and waiting.outcome[:2] == (ObstacleKind.ROOM, Lifetime.ENDS)
            if full and waiting.matcher and (placed or waiting.overtaking.last_at):
                (usable, _), before = waiting.matcher.usable(), self.doubt_of(waiting)
                waiting.overtaking.update(waiting.need, [placement for row, placement in placed if usable[row]], now)
                if self.doubt_of(waiting) is not before:
                    waiting.assessed_version = -1

    def note_contests(self, now: float) -> None:
        queue = [(waiting.matcher, len(waiting.subscribers)) for waiting in self.needs.values() if waiting.matcher]
        contested = contested_needs(queue)
        self.contest_due, self.next_contest = False, now + len(queue) / CONTESTS
        self.effort += len(queue)
        for need, waiting in self.needs.items():
            if waiting.contested != (need in contested):
                waiting.contested, waiting.assessed_version = not waiting.contested, -1

    def changed_room(self) -> list[ChangedRow] | None:
        """Returns the rows that changed since the last review, or None if many did or a node itself did."""
        table, occupancy = self.table, Occupancy.of(self.table)
        rows = (table.row_versions > self.reviewed_version).nonzero()[0]
        if table.node_version > self.reviewed_version or len(rows) > FEW_ROWS:
            return None
        longest = max((lifetime for lifetime in +table.lifetimes if lifetime < Lifetime.STAYS), default=Lifetime.ENDS)
        views = occupancy, occupancy.after(longest)
        names = table.dialect.scale.cpu, table.dialect.scale.memory
        free = (view.column(FREE[name]).take(rows).tolist() for view in views for name in names)
        return list(map(ChangedRow._make, zip(rows.tolist(), *free, strict=True)))

    def reason_stands(self, waiting: WaitingNeed, changed: list[ChangedRow] | None) -> bool:
        """Says whether the changed rows leave a need's reason and verdict as they were, as is usual under churn."""
        need = waiting.need
        if changed is None or waiting.matcher is None or waiting.outcome is None or waiting.assessed_version < 0:
            return False
        (kind, lifetime, _), (usable, furthest) = waiting.outcome, waiting.matcher.usable()
        if kind is furthest is ObstacleKind.SIZE:
            return True
        if kind is not ObstacleKind.ROOM or waiting.vacancies.periods:
            return False
        if need.ports or need.distinct or need.replaces or need.node:
            return False
        if (need.peers and need.service_copies > 1) or self.peers_moved(need):
            return False
        scale = self.table.dialect.scale
        cpu, memory = getattr(need.room, scale.cpu), getattr(need.room, scale.memory)
        decisive, may_improve = waiting.decisive_rows, bool(lifetime)
        return not any(
            row in decisive
            or (most_memory >= memory and most_cpu >= cpu and usable[row] and may_improve)
            or (free_memory >= memory and free_cpu >= cpu and usable[row])
            for row, free_cpu, free_memory, most_cpu, most_memory in changed
        )

    def version_for(self, waiting: WaitingNeed) -> int:
        """Returns the version of the last change that can matter to a need's reason or wording."""
        if (row := self.table.rows.get(waiting.need.node)) is not None:
            return int(self.table.row_versions[row])
        if waiting.matcher and waiting.matcher.version == self.table.node_version:
            _, furthest = waiting.matcher.usable()
            # The advice to a need that is too large gives the room that is free now.
            if furthest not in (ObstacleKind.NONE, ObstacleKind.SIZE):
                return self.table.node_version
        return self.table.version

    def assess(
        self, waiting: WaitingNeed, now: float, *, reword: bool, final: bool = False, brief: bool = False
    ) -> bool:
        """Finds a need's reason, and returns whether it also reworded the diagnosis, as it does for a new reason."""
        need, table = waiting.need, self.table
        if machine := table.get(need.node):
            assessment, rows = Assessment(Matcher(need, NodeTable(table.dialect, [machine]))), [table.rows[need.node]]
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
        outlook, first = assessment.outlook if assessment.held_up else None, waiting.outcome is None
        if outlook and outlook.nodes is not None:
            waiting.decisive_rows = rows_deciding(outlook.nodes, need)
        doubt = self.doubt_of(waiting) if outlook and outlook.lifetime is Lifetime.ENDS else None
        outcome = assessment.kind, outlook.lifetime if outlook else None, doubt
        if outcome == waiting.outcome and not reword:
            return False
        waiting.outlined = brief and assessment.kind in OUTLINED and not (need.node or need.blockers)
        diagnosis = outline(assessment, now, doubt) if waiting.outlined else describe(assessment, now, doubt)
        if need.node == EACH_NODE:
            diagnosis = replace(diagnosis, need=replace(need, node=""))
        waiting.outcome, waiting.worded_version = outcome, -1 if waiting.outlined else table.version
        if first or replace(waiting.diagnosis, time=now) != diagnosis:
            waiting.diagnosis = diagnosis
            self.unsent.append(diagnosis)
        return True
