"""The nodes with what stands on them, and one diagnosis for each need that waits."""

import time
from collections.abc import Hashable, Iterator

from msgspec.structs import replace

from dashboard import facts
from dashboard.explain.diagnose import diagnose
from dashboard.explain.fit import Machine, Obstacle, Tenant

REDO_EVERY = 1.0
BLAME_SCHEDULER_AFTER = 5.0  # Room is nearly always taken a moment after it is freed.
EACH_NODE = "*"  # As a need's node: it runs on whatever nodes there are, and so is no reason to add one.


class Case:
    """A need that waits."""

    def __init__(self) -> None:
        self.users: set[Hashable] = set()
        self.diagnosis: facts.Diagnosis | None = None
        self.lasting: dict[str, list[Obstacle]] = {}
        self.generation = -1
        self.vacancies: dict[tuple[str, int], float] = {}  # (node, its placements so far): since when it has fitted
        self.overlooked = False  # A node has had room for a while, and was not used.


class Cluster:
    def __init__(self) -> None:
        self.machines: dict[str, Machine] = {}
        self.cases: dict[facts.Need, Case] = {}
        self.unsent: list[facts.Diagnosis] = []
        self.strays: dict[str, dict[str, Tenant]] = {}  # Allocations on nodes not yet described.
        self.placements: dict[str, int] = {}
        self.generation = self.reviewed = 0
        self.redo_at = self.rest_until = 0.0

    def set_node(self, node: facts.Node) -> bool:
        """Returns whether that is news."""
        machine = self.machines.get(node.key)
        if machine and replace(machine.node, time=node.time) == node:
            return False
        if node.state == facts.GONE:
            self.machines.pop(node.key, None)
            self.placements.pop(node.key, None)
        elif machine:
            machine.node = node
        else:
            self.machines[node.key] = machine = Machine(node)
            machine.tenants = self.strays.pop(node.key, {})
        for case in self.cases.values():
            case.lasting.pop(node.key, None)
        self.generation += 1
        return True

    def house(self, node: str, key: str, tenant: Tenant) -> None:
        if machine := self.machines.get(node):
            self.placements[node] = self.placements.get(node, 0) + (key not in machine.tenants)
            machine.house(key, tenant)
        else:
            self.strays.setdefault(node, {})[key] = tenant
        self.generation += 1

    def vacate(self, node: str, key: str) -> None:
        if machine := self.machines.get(node):
            machine.vacate(key)
        elif self.strays.get(node, {}).pop(key, None) and not self.strays[node]:
            del self.strays[node]
        self.generation += 1

    def case_of(self, need: facts.Need, user: Hashable, now: float) -> Case:
        case = self.cases.get(need)
        if case is None:
            case = self.cases[need] = Case()
            self.examine(need, case, now)
        case.users.add(user)
        return case

    def leave(self, need: facts.Need, user: Hashable) -> None:
        self.cases[need].users.discard(user)
        if not self.cases[need].users:
            del self.cases[need]

    @property
    def review_owed(self) -> bool:
        return bool(self.cases) and self.reviewed != self.generation

    def review(self, now: float, *, final: bool = False) -> Iterator[Hashable]:
        """Redoes the diagnoses whose nodes have changed, and yields the users of those with a new reason."""
        began = time.monotonic()
        if not final and (now < self.redo_at or began < self.rest_until):
            return
        self.redo_at, self.reviewed = now + REDO_EVERY, self.generation
        for need, case in self.cases.items():
            if case.generation != self.generation or (case.vacancies and not case.overlooked):
                before = standing(case)
                self.examine(need, case, now, final=final)
                if standing(case) != before:
                    yield from case.users
        # On a very large cluster, diagnosing gets at most a fifth of the time.
        if (spent := time.monotonic() - began) > 0.05:
            self.rest_until = began + spent * 5

    def examine(self, need: facts.Need, case: Case, now: float, *, final: bool = False) -> None:
        machines = [self.machines[need.node]] if need.node in self.machines else self.machines.values()
        diagnosis, fitting = diagnose(need, machines, now, case.lasting)
        if need.node == EACH_NODE:
            diagnosis = replace(diagnosis, need=replace(need, node=""))
        case.generation = self.generation
        vacancies = ((machine.node.key, self.placements.get(machine.node.key, 0)) for machine in fitting)
        case.vacancies = {vacancy: case.vacancies.get(vacancy, now) for vacancy in vacancies}
        case.overlooked = now - min(case.vacancies.values(), default=now) >= BLAME_SCHEDULER_AFTER
        if fitting and case.diagnosis and not (case.overlooked or final):
            return
        if case.diagnosis is None or replace(case.diagnosis, time=now) != diagnosis:
            case.diagnosis = diagnosis
            self.unsent.append(diagnosis)


def standing(case: Case) -> tuple[object, bool]:
    words = case.diagnosis.explanation if case.diagnosis else None
    return words and (words.reason, words.verdict), case.overlooked
