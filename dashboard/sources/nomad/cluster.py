"""The nodes with what stands on them, and one diagnosis for each need that waits."""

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

REVIEW_EVERY = 1.0
REWORDINGS = 100  # The figures of this many diagnoses are brought up to date each second. A new reason never waits.
REWORDING_EFFORT = 6  # Making a diagnosis's words takes about this many times as long as finding its reason.
FEW_ROWS = 300
BLAME_SCHEDULER_AFTER = 5.0  # Room is nearly always taken a moment after it is freed.
EACH_NODE = "*"  # A need with this as its node runs on whatever nodes there are, and so is no reason to add one.


class Vacancies:
    """Remembers since when nodes have had room for a need with nothing being placed on them."""

    def __init__(self) -> None:
        self.spells: list[tuple[float, int]] = []  # Each is a time, and a bit for each row that has fitted ever since.

    def update(self, fitting: int, placed_on: int, now: float) -> None:
        spells: list[tuple[float, int]] = []
        for since, rows in [*((since, rows & fitting & ~placed_on) for since, rows in self.spells), (now, fitting)]:
            if rows and now - since >= BLAME_SCHEDULER_AFTER:
                spells = [(since, rows)]  # A later spell has all the rows of an earlier one.
            elif rows and not (spells and spells[-1][1] == rows):
                spells.append((since, rows))
        self.spells = spells

    def overlooked(self, now: float) -> bool:
        return bool(self.spells) and now - self.spells[0][0] >= BLAME_SCHEDULER_AFTER


def bits_of(mask: Mask) -> int:
    return int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little")


class WaitingNeed:
    diagnosis: facts.Diagnosis

    def __init__(self, need: facts.Need) -> None:
        self.need = need
        self.users: set[Hashable] = set()
        self.matcher: Matcher | None = None  # A need that is bound to one node keeps none.
        self.outcome: tuple[ObstacleKind, bool] | None = None  # This decides the diagnosis's reason and verdict.
        # These are the table's versions when its reason was last found, and when its words were last made.
        self.assessed = self.worded = -1
        self.vacancies = Vacancies()
        self.overlooked = False  # A node has had room for a while, and was not used.


class Cluster:
    def __init__(self) -> None:
        self.table = NodeTable()
        self.needs: dict[facts.Need, WaitingNeed] = {}
        self.unsent: list[facts.Diagnosis] = []
        self.strays: dict[str, dict[str, PlacedAllocation]] = {}  # These are on nodes that are not yet described.
        self.reviewed = 0  # This is the table's version at the last review.
        self.unfinished = False  # The last review left figures out of date, or vacancies that may yet be overlooked.
        self.reviewed_at = 0.0
        self.node_review_every = REVIEW_EVERY  # A change to a node, unlike one to an allocation, waits only this long.
        self.rewordings = REWORDINGS
        self.effort = 0  # This counts the work of all reviews, in needs assessed.

    def set_node(self, node: facts.Node) -> bool:
        """Returns whether that is news."""
        machine = self.table.get(node.key)
        if machine and replace(machine.node, time=node.time) == node:
            return False
        if node.state == facts.GONE:
            self.table.remove_node(node.key)
        else:
            self.table.set_node(node)
            for key, allocation in self.strays.pop(node.key, {}).items():
                self.table.add(node.key, key, allocation)
        return True

    def add(self, node: str, key: str, allocation: PlacedAllocation) -> None:
        if node in self.table.rows:
            self.table.add(node, key, allocation)
        else:
            self.strays.setdefault(node, {})[key] = allocation

    def remove(self, node: str, key: str) -> None:
        self.table.remove(key)
        if self.strays.get(node, {}).pop(key, None) and not self.strays[node]:
            del self.strays[node]

    def join(self, need: facts.Need, user: Hashable, now: float) -> WaitingNeed:
        waiting = self.needs.get(need)
        if waiting is None:
            waiting = self.needs[need] = WaitingNeed(need)
            self.examine(waiting, now, reword=True)
        waiting.users.add(user)
        return waiting

    def leave(self, need: facts.Need, user: Hashable) -> None:
        self.needs[need].users.discard(user)
        if not self.needs[need].users:
            del self.needs[need]

    @property
    def next_review(self) -> float:
        if not self.needs or (self.reviewed == self.table.version and not self.unfinished):
            return math.inf
        return self.reviewed_at + (self.node_review_every if self.table.node_version > self.reviewed else REVIEW_EVERY)

    def review(self, now: float, *, final: bool = False) -> Iterator[Hashable]:
        """Finds the reason of every need whose nodes have changed, and yields the users of those with a new one."""
        rewordings = math.inf if final else self.rewordings * min(now - self.reviewed_at, 1)
        changed = self.changed_room()
        self.reviewed_at, self.reviewed, self.unfinished = now, self.table.version, False
        self.effort += len(self.needs) // 20
        for waiting in sorted(self.needs.values(), key=lambda waiting: waiting.worded):
            version = self.version_for(waiting)
            reword = waiting.worded < version and rewordings >= 1
            if changed is not None and self.is_still_full(waiting, changed):
                waiting.assessed = version
            if reword or waiting.assessed < version or (waiting.vacancies.spells and not waiting.overlooked):
                before = waiting.outcome, waiting.overlooked
                reworded = self.examine(waiting, now, reword=reword, final=final)
                rewordings -= reworded
                self.effort += 1 + REWORDING_EFFORT * reworded
                if (waiting.outcome, waiting.overlooked) != before:
                    yield from waiting.users
            self.unfinished |= waiting.worded < version

    def changed_room(self) -> list[tuple[int, float, float]] | None:
        """Returns each row that changed since the last review with its free CPU and memory, or None if many did."""
        table, occupancy = self.table, Occupancy.of(self.table)
        rows = (table.changed_at > self.reviewed).nonzero()[0]
        if table.node_version > self.reviewed or len(rows) > FEW_ROWS:
            return None
        cpu, memory = (occupancy.column(FREE[name]).take(rows).tolist() for name in ("cpu", "memory"))
        return list(zip(rows.tolist(), cpu, memory, strict=True))

    def is_still_full(self, waiting: WaitingNeed, changed: list[tuple[int, float, float]]) -> bool:
        """Says whether a need's nodes were all too full and those that changed still are, as is usual under churn."""
        need = waiting.need
        if waiting.outcome != (ObstacleKind.ROOM, False) or waiting.vacancies.spells or waiting.matcher is None:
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
            return int(self.table.changed_at[row])
        if waiting.matcher and waiting.matcher.version == self.table.node_version:
            _, furthest = waiting.matcher.usable()
            if furthest is not ObstacleKind.NONE:
                return self.table.node_version
        return self.table.version

    def examine(self, waiting: WaitingNeed, now: float, *, reword: bool, final: bool = False) -> bool:
        """Finds a need's reason, and returns whether it also made the words, which it does for any new reason."""
        need, table = waiting.need, self.table
        if machine := table.get(need.node):
            found, rows = Assessment(Matcher(need, NodeTable([machine]))), [table.rows[need.node]]
        else:
            waiting.matcher = waiting.matcher or Matcher(need, table)
            found, rows = Assessment(waiting.matcher), None
        if found.fitting is None:
            waiting.vacancies.spells = []
        else:
            placed_at = table.placed_at[rows] if rows else table.placed_at
            waiting.vacancies.update(bits_of(found.fitting), bits_of(placed_at > waiting.assessed), now)
        waiting.assessed, waiting.overlooked = table.version, waiting.vacancies.overlooked(now)
        if found.fitting is not None and not (waiting.overlooked or final):
            self.unfinished = True
            if waiting.outcome:
                return False
        outcome, first = (found.kind, found.frees_itself), waiting.outcome is None
        if outcome == waiting.outcome and not reword:
            return False
        diagnosis = describe(found, now)
        if need.node == EACH_NODE:
            diagnosis = replace(diagnosis, need=replace(need, node=""))
        waiting.outcome, waiting.worded = outcome, table.version
        if first or replace(waiting.diagnosis, time=now) != diagnosis:
            waiting.diagnosis = diagnosis
            self.unsent.append(diagnosis)
        return True
